"""The simplest workflow: one reply to a prompt."""

from collections.abc import Sequence
from dataclasses import replace

from ding_llm.config import Config
from ding_llm.data import Experience, Problem
from ding_llm.model.source import ModelSource
from ding_llm.rollout.engine import Engine
from ding_llm.rollout.options import Sampling
from ding_llm.rollout.sampler import sample_seed
from ding_llm.rollout.steering import generate

from .rows import to_row


def single_turn(
    cfg: Config, source: ModelSource, engine: Engine, problems: Sequence[Problem], sampling: Sampling
) -> list[Experience]:
    """Unscored replies to each problem, with the members of a group side by side."""
    encoder = source.encoder(cfg)
    requests, owners = [], []
    for problem in problems:
        prompt = encoder.encode(problem)
        stop_ids = encoder.stop_ids(problem, source.stop_ids)
        request = sampling.request(
            source, prompt, problem.prompt, stop_ids, encoder.image_spans(prompt, problem.prompt)
        )
        for sample in range(sampling.samples_per_prompt):
            seed = sample_seed(sampling.seed, problem.index, problem.draw or 0, sample)
            requests.append(replace(request, seed=seed))
            owners.append((problem, sample))
    return [
        to_row(source.tokenizer, *owner, [(request, completion)])
        for request, completion, owner in zip(requests, generate(engine, requests), owners, strict=True)
    ]
