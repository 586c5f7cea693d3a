"""The simplest workflow: one reply to a prompt."""

from collections.abc import Sequence

from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Engine, Request, generate
from ding_llm.rollout.sampler import sample_seed

from .rows import to_row


def single_turn(
    cfg: Config,
    source: ModelSource,
    engine: Engine,
    problems: Sequence[Problem],
    samples: int,
    temperature: float,
    max_new_tokens: int,
) -> list[Experience]:
    """`samples` unscored replies to each problem, with the members of a group side by side."""
    encoder = source.encoder(cfg)
    requests, owners = [], []
    for problem in problems:
        prompt = encoder.encode(problem)
        for sample in range(samples):
            seed = sample_seed(cfg.seed, problem.index, problem.draw or 0, sample)
            requests.append(Request(prompt, max_new_tokens, temperature, seed, source.stop_ids))
            owners.append((problem, sample))
    return [
        to_row(source.tokenizer, *owner, [(request, completion)])
        for request, completion, owner in zip(requests, generate(engine, requests), owners, strict=True)
    ]
