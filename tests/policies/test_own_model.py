"""A policy that is given its model or its tokenizer."""

from copy import deepcopy
from pathlib import Path

import peft
import pytest
import tiny
import tiny_vision
import torch
from tiny import assert_close, own_logprobs
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

from ding_llm import InputError
from ding_llm import middleware as mw
from ding_llm.data import Problem, collate
from ding_llm.evaluation import evaluate
from ding_llm.framework import OfflineRLContext, OnlineRLContext, task
from ding_llm.policies import LLMPolicy
from ding_llm.rollout.vllm.weights import why_not_vllm
from ding_llm.runs.tokenizer import find_tokenizer
from ding_llm.storage import load_state, save_state

KL = "algorithm.kl_coef=0.1", "train.lr=1e-2"
NEW = len(tiny.VOCAB)


def fresh(seed, architecture="llama", **config):
    """A model that never was on disk."""
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny.model_config(architecture, **config))


def with_frozen_layer(seed):
    model = fresh(seed, attention_dropout=0.5)
    model.model.layers[0].requires_grad_(False)
    return model


def with_adapter(seed):
    settings = {"target_modules": ["q_proj", "v_proj"], "modules_to_save": ["lm_head"], "init_lora_weights": False}
    return peft.get_peft_model(in_bf16(seed, tie_word_embeddings=True), peft.LoraConfig(r=2, **settings))


def in_bf16(seed, **config):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny.model_config("llama", **config), dtype=torch.bfloat16)


def with_new_token():
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["1+1=?"])
    return tokenizer


def scored(seed):
    rows = tiny.experiences(seed=seed)
    for number, row in enumerate(rows):
        row.reward, row.advantages = float(number % 3), None
    return collate(rows)


def reference_of(policy, row):
    return torch.tensor(policy.reference_logprobs([row])[0][row.action_mask])


slow = pytest.mark.slow
KINDS = [
    pytest.param(with_frozen_layer, (), id="frozen layer"),
    pytest.param(with_adapter, ("model.frozen_dtype=bfloat16",), id="peft"),
    pytest.param(in_bf16, (), id="bf16", marks=slow),
    pytest.param(with_adapter, (), id="peft, widened", marks=slow),
    pytest.param(in_bf16, ("lora.rank=2", "model.frozen_dtype=bfloat16"), id="new adapter", marks=slow),
]


@pytest.mark.parametrize(("make", "settings"), KINDS)
def test_it_trains_in_place_against_itself_as_given_and_resumes_and_saves(make, settings):
    def policy_of(model):
        cfg = tiny.config(None, *KL, "algorithm.name=ppo", "critic.lr=1e-2", *settings)
        return LLMPolicy(cfg, model=model, tokenizer=tiny.make_tokenizer())

    model, row = make(0), tiny.experiences()[3]
    as_given = deepcopy(model).float().eval()
    frozen = {weight: weight.detach().clone() for weight in model.parameters() if not weight.requires_grad}
    policy = policy_of(model)
    assert policy.forward(scored(0))["kl"] == pytest.approx(0, abs=1e-9)
    assert policy.models.policy.shares_prefixes or make is with_adapter  # That one's head is no plain layer.
    assert all(torch.equal(weight, before.to(weight.dtype)) for weight, before in frozen.items())
    assert (own_logprobs(model, row) - own_logprobs(as_given, row)).abs().max() > 1e-3
    assert_close(reference_of(policy, row), own_logprobs(as_given, row), 1e-5)

    save_state(policy.state_dict(), "state")
    resumed = policy_of(make(1))  # As when a script that seeds nothing is run again.
    resumed.load_state_dict(load_state("state"))
    assert resumed.forward(scored(1)) == policy.forward(scored(1))
    assert all(map(torch.equal, resumed.model.parameters(), policy.model.parameters()))

    policy.save_model("saved")
    assert not Path("saved/adapter_config.json").exists()
    assert_close(own_logprobs(AutoModelForCausalLM.from_pretrained("saved"), row), own_logprobs(model, row), 1e-5)


def test_the_reference_is_the_edited_model_and_not_that_of_the_path(make_cfg, model_dir):
    model, row = AutoModelForCausalLM.from_pretrained(model_dir()), tiny.experiences()[3]
    with torch.no_grad():
        model.lm_head.weight *= 3
    expected = own_logprobs(model, row)
    policy = LLMPolicy(make_cfg("train.lr=1e-2"), model=model)
    policy.forward(collate(tiny.experiences()))
    assert policy.model is model and why_not_vllm(policy.cfg, policy.models.source)
    assert_close(reference_of(policy, row), expected, 1e-5)
    with pytest.raises(InputError, match="differ in the model"):
        LLMPolicy(make_cfg()).load_state_dict(policy.state_dict())


def test_a_model_goes_from_one_policy_to_the_next_with_its_cap_on_scores(model_dir):
    path, row = model_dir("gemma2"), tiny.experiences()[3]
    expected = own_logprobs(AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager"), row)
    model = AutoModelForCausalLM.from_pretrained(path)
    for _ in range(2):
        policy = LLMPolicy(tiny.config(None), model=model)
        assert policy.models.policy.shares_prefixes
        assert_close(reference_of(policy, row), expected, 1e-5)
        assert_close(own_logprobs(model, row), expected, 1e-5)


def test_a_chain_samples_filters_scores_and_saves_with_the_given_tokenizer_and_resumes():
    def run(out, steps, seed):
        settings = *KL, f"out={out}", "resume=true", "data.max_prompt_tokens=5", "rollout.prompts_per_step=1"
        cfg = tiny.config(None, *settings)
        model, tokenizer = fresh(seed), with_new_token()
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        policy = LLMPolicy(cfg, model=model, tokenizer=tokenizer, optimizer=torch.optim.Adam(model.parameters(), 1e-2))
        buffer = mw.experience_buffer(cfg)
        with task.start(ctx=OnlineRLContext()):
            task.use(mw.problem_fetcher(cfg, [{"prompt": "1+1=?"}, {"prompt": "1+2=?"}]))
            task.use(mw.rollout_collector(cfg, policy))
            task.use(mw.reward_mapper(cfg, lambda completions: [len(text) for text in completions]))
            task.use(lambda ctx: seen.extend(ctx.trajectories))
            task.use(mw.advantage_estimator(cfg))
            task.use(mw.data_pusher(cfg, buffer))
            task.use(mw.offpolicy_data_fetcher(cfg, buffer))
            task.use(mw.trainer(cfg, policy))
            task.use(mw.CkptSaver(policy, cfg.out))
            task.run(max_step=steps)
        return model

    seen = []
    whole = run("whole", 3, seed=0)
    assert {row.tokens[2] for row in seen} == {NEW} and any("1+1=?" in row.completion for row in seen)
    run("parts", 2, seed=0)
    assert all(map(torch.equal, run("parts", 3, seed=1).parameters(), whole.parameters()))
    assert AutoTokenizer.from_pretrained("parts/model").convert_tokens_to_ids("1+1=?") == NEW
    assert AutoModelForCausalLM.from_pretrained("parts/model").config.vocab_size == NEW + 1
    Path("parts/model/tokenizer.json").unlink()  # As while the run is under way.
    assert find_tokenizer(Path("parts"), None).id_to_token(NEW) == "1+1=?"


def test_examples_get_the_given_tokenizer_and_those_that_have_met_another_are_refused(make_cfg):
    cfg, rows = make_cfg("algorithm.name=sft"), [{"prompt": "1", "completion": "2"}]
    too_early = mw.offline_dataset(cfg, rows)
    tokenizer = tiny.make_tokenizer(tiny.TEMPLATE.replace("{{ bos_token }}", "abc"))
    policy = LLMPolicy(cfg, tokenizer=tokenizer)
    dataset = mw.offline_dataset(cfg, rows)
    assert policy.tokenizer is tokenizer and dataset[0][0].tokens[:3].tolist() == tiny.ids("abc")

    def train(examples):
        with task.start(ctx=OfflineRLContext()):
            task.use(mw.offline_data_fetcher(cfg, examples))
            task.use(mw.trainer(cfg, policy))
            task.run(max_step=1)

    with pytest.raises(InputError, match="offline_data_fetcher were read with another tokenizer"):
        train(too_early)
    with pytest.raises(InputError, match="offline_evaluator were read with another tokenizer"):
        mw.offline_evaluator(cfg.replace({}), policy, rows)
    train(dataset)
    assert policy.version == 1
    plain = LLMPolicy(cfg)
    assert plain.tokenizer is not tokenizer and mw.offline_dataset(cfg, rows)[0][0].tokens[0] == tiny.BOS
    with pytest.raises(InputError, match="differ in the tokenizer"):
        plain.load_state_dict(policy.state_dict())


def test_an_evaluation_does_not_take_model_path_for_the_reference_of_a_given_model(make_cfg):
    pairs = tiny.write_jsonl("pairs.jsonl", [{"prompt": "1", "chosen": "2", "rejected": "3"}])
    cfg = make_cfg("algorithm.name=dpo", f"data.path={pairs}")
    policy = LLMPolicy(cfg, model=fresh(1))
    with task.start(ctx=OfflineRLContext()):
        task.use(mw.offline_data_fetcher(cfg, mw.offline_dataset(cfg)))
        task.use(mw.trainer(cfg, policy))
        task.use(mw.CkptSaver(policy, cfg.out))
        task.run(max_step=1)
    with pytest.raises(InputError, match="may not hold the reference"):
        evaluate(cfg.replace({"model.path": "run/model", "out": "scored"}), run=cfg)


def test_the_saved_model_stops_at_the_given_tokenizers_end_token(make_cfg):
    tokenizer = tiny.make_tokenizer(None)
    tokenizer.eos_token = "<system>"
    LLMPolicy(make_cfg(), tokenizer=tokenizer).save_model("saved")
    assert tokenizer.eos_token_id in AutoModelForCausalLM.from_pretrained("saved").generation_config.eos_token_id


@pytest.mark.slow
def test_a_vision_model_finds_its_image_processor_where_it_was_loaded_from():
    path = tiny_vision.save_model(Path("vision"))
    content = [{"type": "image", "image": tiny_vision.image()}, {"type": "text", "text": "1?"}]
    problem = Problem([{"role": "user", "content": content}], draw=0)
    policy = LLMPolicy(tiny.config(None), model=tiny_vision.load_model(path))
    given, named = policy.rollout([problem]), LLMPolicy(tiny.config(path)).rollout([problem])
    assert given[0].images and [row.tokens.tolist() for row in given] == [row.tokens.tolist() for row in named]
    policy.save_model("saved")
    assert LLMPolicy(tiny.config("saved")).rollout([problem])[0].tokens.tolist() == given[0].tokens.tolist()


def test_what_would_use_another_model_is_refused_at_once(make_cfg):
    model, tokenizer = fresh(0), tiny.make_tokenizer()
    cases = [
        ("rollout.engine=vllm", {"model": model}, "vLLM would load"),
        ("distributed.collectors=1", {"model": model}, "Collectors"),
        ("distributed.evaluator=true", {"tokenizer": tokenizer}, "Collectors"),
        ("distributed.learners=2", {"model": model}, "ranks would load"),
        ("distributed.learners=2", {"optimizer": torch.optim.SGD}, "ranks cannot share"),
        ("model.frozen_dtype=nf4", {"model": model}, "cannot be quantized"),
        ("model.path=null", {"model": model}, "Pass tokenizer="),
        ("model.path=null", {"tokenizer": tokenizer}, "No model is named"),
        ("lora.rank=8", {"model": with_adapter(0)}, "adapter of rank 2"),
        ("seed=0", {"model": "gpt2"}, "not a str"),
        ("seed=0", {"tokenizer": "gpt2"}, "not a str"),
        ("seed=0", {"model": AutoModel.from_config(model.config)}, "no causal LM"),
        ("seed=0", {"model": with_adapter(0).get_base_model()}, "Pass the PeftModel"),
        ("seed=0", {"model": fresh(0).requires_grad_(False)}, "are frozen"),
    ]
    for setting, parts, message in cases:
        with pytest.raises(InputError, match=message):
            LLMPolicy(make_cfg(setting), **parts)
