"""Tiny random models of real architectures, and data for them."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from ding_llm import middleware as mw
from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.framework import OnlineRLContext, task
from ding_llm.model.families import SHARING_TYPES
from ding_llm.policies.learner.optimizer import Optimizer

SPECIAL = ["<pad>", "<s>", "</s>", "<unk>", "<user>", "<assistant>", "<system>"]
VOCAB = [*SPECIAL, *"0123456789abcdefgh +=?\n"]
PAD, BOS, EOS = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SIZES = {
    "vocab_size": len(VOCAB),
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": PAD,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
_MOE = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "n_group": 1, "topk_group": 1}
# Values are narrower than keys.
_LATENT = {"kv_lora_rank": 12, "q_lora_rank": 12, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "v_head_dim": 8}
# Full layers have wider heads, and fewer of keys. The last two layers reuse the keys and values of the first two.
_GEMMA4 = {
    **{"num_hidden_layers": 4, "layer_types": 2 * _MIXED["layer_types"], "sliding_window": 5},
    **{"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True},
    **{"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "final_logit_softcapping": 2.0},
    "initializer_range": 0.05,  # Its scores are not scaled down, so larger weights would magnify rounding.
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 4}
# What each architecture needs on top of SIZES, or what makes it differ from Llama. None leaves a size out.
EXTRAS = {
    "mistral": {"sliding_window": 5},
    "mixtral": {"num_local_experts": 4, "sliding_window": 5},
    "qwen2": {"use_sliding_window": True, **_MIXED},
    "qwen3": {"use_sliding_window": True, "tie_word_embeddings": True, **_MIXED},
    "qwen2_moe": {"shared_expert_intermediate_size": 16, **_MOE},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 5, **_MOE},
    "smollm3": {"no_rope_layers": [1, 0], "use_sliding_window": True, **_MIXED},
    "phi3": {"sliding_window": 5},
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.2},
    "gemma2": {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "query_pre_attn_scalar": 8, **_MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 4, "final_logit_softcapping": 2.0, **_MIXED},
    "gemma4_text": {
        **{"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": len(VOCAB), **_GEMMA4},
        **{"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    },
    "gemma4_unified_text": _GEMMA4,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN, **_MIXED},
    "llama4_text": {
        **{"no_rope_layers": [1, 0], "attention_chunk_size": 5, "floor_scale": 3, "attn_scale": 0.5},
        **{"num_local_experts": 4, "moe_layers": [1], "intermediate_size_mlp": 48},
    },
    "glm4_moe": {"use_qk_norm": True, **_ROUTED},
    "glm4_moe_lite": _LATENT | _ROUTED,
    "deepseek_v3": {"first_k_dense_replace": 1, **_LATENT, **_ROUTED},
    "olmo3": _MIXED,
    "ministral": _MIXED,
    "ministral3": {"sliding_window": 5, "rope_parameters": {"llama_4_scaling_beta": 0.5, **_YARN}},
    "cohere2": _MIXED,
    "exaone4": _MIXED,
    "ernie4_5_moe": {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "granitemoe": {"num_local_experts": 4, "logits_scaling": 2.0, "attention_multiplier": 0.2},
    "minimax_m2": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True, "num_key_value_heads": None},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "mamba": {"state_size": 4, "max_position_embeddings": None},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1, **_MOE},
    "qwen3_next": {"shared_expert_intermediate_size": 16, **_LINEAR, **_MOE},
    "qwen3_5_text": _LINEAR,
    "qwen3_5_moe_text": {"shared_expert_intermediate_size": 16, "intermediate_size": None, **_LINEAR, **_MOE},
    "olmo_hybrid": _LINEAR,
    "bert": {"is_decoder": True},
}
# One family for each thing that the fast paths do differently. The others attend as one of these does.
DISTINCT_FAMILIES = [
    *("llama", "gpt2", "qwen3", "mixtral", "gemma2", "gemma4_text", "gpt_oss", "llama4_text", "glm4_moe_lite"),
    *("qwen3_5_text", "lfm2"),
]


def extended_but(names, kept):
    """The cases of a slow test. Those that are not `kept` are left to `make test-extended`."""
    assert set(kept) <= set(names)
    return [name if name in kept else pytest.param(name, marks=pytest.mark.extended) for name in names]


FAMILIES = extended_but(sorted(SHARING_TYPES), DISTINCT_FAMILIES)


def make_tokenizer(template=TEMPLATE, wrapping="<s> $A"):
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(VOCAB)}, [], unk_token="<unk>"))
    backend.decoder = decoders.Fuse()
    backend.post_processor = processors.TemplateProcessing(wrapping, special_tokens=[("<s>", BOS), ("</s>", EOS)])
    names = dict(zip(["pad_token", "bos_token", "eos_token", "unk_token"], SPECIAL, strict=False))
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=template, extra_special_tokens=SPECIAL[4:], **names
    )


def model_config(architecture, **config):
    settings = deepcopy(SIZES | EXTRAS.get(architecture, {}) | config)
    if "kv_lora_rank" in settings:  # There, `head_dim` means the rotary part alone, and every head has its own keys.
        settings |= {"head_dim": None, "num_key_value_heads": settings["num_attention_heads"]}
    return AutoConfig.for_model(architecture, **{key: value for key, value in settings.items() if value is not None})


def save_model(folder, architecture="llama", dtype=torch.float32, generation=None, seed=0, **config):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(model_config(architecture, **config))
    for name, weight in model.named_parameters():
        if name.endswith(".sinks"):  # They start out too alike to tell the heads apart.
            torch.nn.init.normal_(weight)
    model.to(dtype).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    if generation:
        Path(folder, "generation_config.json").write_text(json.dumps(generation))
    return str(folder)


@torch.no_grad()
def save_adapter(folder, base, save_embedding_layers=False, **settings):
    """Save a LoRA adapter that peft has made with these settings and that has trained, and return its model."""
    import peft

    config = peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"], **settings})
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)
    for weight in model.parameters():
        if weight.requires_grad:
            weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, save_embedding_layers=save_embedding_layers)
    return model


def config(path, *overrides):
    base = {"rollout": {"prompts_per_step": 2, "samples_per_prompt": 4, "max_new_tokens": 6}, "out": "run"}
    return load_config({"model": {"path": path, "device": "cpu"}, **base}, overrides)


def ids(text):
    return [VOCAB.index(character) for character in text]


def rows(count=8):
    return [{"prompt": f"{index % 7}+{index // 7}=?", "answer": index % 7 + index // 7} for index in range(count)]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def share_of_a(completions, **kwargs):
    """A reward that a random model can learn in a few steps."""
    return [text.count("a") / 6 for text in completions]


def experiences(reply_lengths=(3, 9, 1, 14, 6, 6), seed=0, group_size=3):
    """Made-up groups under one preamble, with holes in the masks, replies that begin alike, and random advantages."""
    rng = np.random.default_rng(seed)

    def draw(size):
        return rng.integers(3, len(VOCAB), size).tolist()

    preamble, made = draw(7), []
    for index, length in enumerate(reply_lengths):
        if index % group_size == 0:
            prompt, opening = preamble + draw(rng.integers(1, 5)), draw(2)
        reply = (opening + draw(length))[:length]
        mask = np.array(
            [0] * len(prompt) + [place not in (3, 4) or place == length - 1 for place in range(length)], bool
        )
        advantages = mask * rng.normal()
        made.append(Experience(prompt + reply, mask, group=index // group_size, reward=0.0, advantages=advantages))
    return made


def own_logprobs(model, experience, temperature=1.0):
    """The action tokens' log-probs by nothing but transformers' forward."""
    tokens = torch.tensor(experience.tokens, dtype=torch.int64, device=model.device)
    logprobs = (model(input_ids=tokens[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return logprobs.gather(-1, tokens[1:, None])[:, 0][torch.tensor(experience.action_mask[1:])]


def gradient_of(policy, batch):
    """The gradient of a training step as one vector, and the step's metrics. The weights stay as they are."""
    seen = []

    class Recorder(Optimizer):
        def step(self, lr):
            seen.append(torch.cat([weight.grad.flatten() for weight in self._parameters]).cpu())
            return super().step(0.0)

    policy.models.optimizer = Recorder(policy.cfg.train, policy.model.parameters())
    version = policy.version
    metrics = policy.forward(collate(batch) if isinstance(batch, list) else batch)
    policy.counters.set_version(version)
    return seen[0], metrics


def assert_close(actual, expected, tolerance=1e-4):
    """Relative to the size of the whole tensor, which must not be 0."""
    assert expected.norm() > 0
    assert (actual - expected).norm() <= tolerance * expected.norm()


def run_loop(cfg, policy, reward=share_of_a, steps=1, dataset=None, extra=(), **start):
    """Run the standard chain, and return each step's metrics."""
    history, buffer = [], mw.experience_buffer(cfg)
    with task.start(ctx=OnlineRLContext(), **start):
        task.use(mw.problem_fetcher(cfg, dataset or rows()))
        task.use(mw.rollout_collector(cfg, policy))
        task.use(mw.reward_mapper(cfg, reward))
        task.use(mw.advantage_estimator(cfg))
        task.use(mw.data_pusher(cfg, buffer))
        task.use(mw.offpolicy_data_fetcher(cfg, buffer))
        task.use(mw.multistep_trainer(policy))
        for middleware in extra:
            task.use(middleware)

        def record(ctx):
            yield
            history.append(mw.metrics.step_metrics(ctx))

        task.use(record)
        task.run(max_step=steps)
    return history
