"""Times a training step at three batch sizes, to show that its time grows no faster than its rows.

By default the model is only an embedding and a head, so that it hides nothing that the learner does around it.
"""

import argparse
import tempfile
import time
from itertools import pairwise
from statistics import mean

import numpy as np
import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from ding_llm.config import load_config
from ding_llm.data import Experience, collate
from ding_llm.policies import LLMPolicy
from ding_llm.policies.losses import log_ratio, masked_mean

PROMPT, REPLY, GROUP, VOCABULARY = 32, 224, 8, 32
# `turns` is GRPO on episodes of two rows, and `own` has the loss below.
CASES = {
    "grpo": {},
    "dpo": {"algorithm.name": "dpo"},
    "own": {},
    "ppo": {"algorithm.name": "ppo"},
    "gspo": {"algorithm.name": "gspo", "algorithm.kl_coef": 0.01, "algorithm.entropy_coef": 0.01},
    "mix": {"algorithm.name": "mix"},
    "sft": {"algorithm.name": "sft"},
    "turns": {},
}


def capped_weights(logprob, old_logprob, advantages, action_mask):
    weight = log_ratio(logprob.detach(), old_logprob, action_mask).exp().clamp(max=2)
    loss = masked_mean(-weight * advantages * logprob, action_mask)
    return loss, {"mean_weight": masked_mean(weight, action_mask).item()}


def save_model(folder: str, layers: int) -> None:
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": layers, "num_attention_heads": 1}
    # Weights this small give every token the same probability, as the rows' log-probs say.
    config = LlamaConfig(vocab_size=VOCABULARY, initializer_range=0.002, **sizes)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2").save_pretrained(folder)


def make_batch(case: str, rows: int):
    """Groups that share a prompt. Every row has an advantage, so none is skipped."""
    rng = np.random.default_rng(0)
    prompts = rng.integers(VOCABULARY, size=(rows // GROUP + 1, PROMPT))
    mask = np.arange(PROMPT + REPLY) >= PROMPT
    uniform = mask * -np.log(VOCABULARY)
    experiences = []
    for index in range(rows):
        tokens = np.concatenate([prompts[index // GROUP], rng.integers(VOCABULARY, size=REPLY)])
        row = Experience(tokens, mask, uniform, np.where(mask, 0, -1), group=index // GROUP, reward=rng.random())
        row.extras["ref_logprob"] = uniform
        if case != "ppo":  # Its advantages come from the critic.
            row.advantages = mask * rng.normal()
        if case == "mix":
            row.extras["expert_mask"] = row.group % 4 == 0
        if case == "turns":
            row.episode, row.continued = index // 2, index % 2 == 0
        experiences.append(row)
    return collate(experiences)


def time_steps(policy: LLMPolicy, case: str, sizes: list[int], clock) -> list[float]:
    """The mean seconds of a step at each size. Small steps are repeated, and run both before and after the largest."""
    batches = {rows: make_batch(case, rows) for rows in sizes}
    smaller = [rows for rows in sizes[:-1] for _ in range(max(sizes[-1] // rows // 20, 1))]
    seconds = {rows: [] for rows in sizes}
    policy.forward(batches[sizes[0]])
    for rows in [*smaller, sizes[-1], *smaller]:
        policy.version = 0  # The batch is on-policy.
        began = clock()
        policy.forward(batches[rows])
        seconds[rows].append(clock() - began)
    return [mean(times) for times in seconds.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["grpo", "dpo", "own", "ppo"])
    parser.add_argument("--rows", type=int, nargs="+", default=[164, 1638, 16384], help="even numbers, rising")
    parser.add_argument("--tokens-per-microbatch", type=int, default=4096)
    parser.add_argument("--layers", type=int, default=0)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, default=1, help="so small a model gains nothing from more")
    parser.add_argument("--cpu-time", action="store_true", help="in place of the wall clock, for a busy machine")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)

    steps = [f"{small:,} to {large:,}" for small, large in pairwise(args.rows)]
    columns = ["case", *(f"{rows:,} rows (s)" for rows in args.rows), *(f"growth, {step}" for step in steps)]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    with tempfile.TemporaryDirectory() as folder:
        save_model(folder, args.layers)
        for case in args.cases:
            settings = {"model.path": folder, "model.device": args.device, **CASES[case]}
            cfg = load_config(settings | {"train.tokens_per_microbatch": args.tokens_per_microbatch})
            policy = LLMPolicy(cfg, capped_weights if case == "own" else None)
            seconds = time_steps(policy, case, args.rows, time.process_time if args.cpu_time else time.perf_counter)
            growth = [f"{large / small:.1f}" for small, large in pairwise(seconds)]
            print(f"| {' | '.join([case, *(f'{value:.3g}' for value in seconds), *growth])} |", flush=True)


if __name__ == "__main__":
    main()
