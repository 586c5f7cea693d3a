"""The simplest workflow: one reply to a prompt."""

from collections.abc import Sequence

import numpy as np

from ..config import Config
from ..data import Experience, Problem
from ..model.source import ModelSource
from .engine import Completion, Engine, Request, generate
from .sampler import sample_seed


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
        _experience(source, request, completion, *owner)
        for request, completion, owner in zip(requests, generate(engine, requests), owners, strict=True)
    ]


def _experience(
    source: ModelSource, request: Request, completion: Completion, problem: Problem, sample: int
) -> Experience:
    size = len(request.prompt)
    # A stop token is trained but not shown, also if the tokenizer does not count it as special.
    shown = completion.tokens[:-1] if completion.finish_reason == "stop" else completion.tokens
    return Experience(
        tokens=np.array([*request.prompt, *completion.tokens]),
        action_mask=np.arange(size + len(completion.tokens)) >= size,
        logprobs=np.array([0.0] * size + completion.logprobs),
        versions=np.array([-1] * size + completion.versions),
        temperature=request.temperature or 1.0,
        group=f"{problem.draw}/{problem.index}",
        episode=sample,
        finish_reason=completion.finish_reason,
        problem=problem,
        completion=source.tokenizer.decode(shown, skip_special_tokens=True),
    )
