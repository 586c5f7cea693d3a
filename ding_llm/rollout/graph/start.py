"""Starts the graph engine with those of its parts that agree with the model's own forward pass."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ding_llm.model.gpu import checks
from ding_llm.model.gpu.parts import try_part
from ding_llm.model.language_model import LanguageModel
from ding_llm.rollout.engine import Completion, Request
from ding_llm.rollout.steering import generate

from . import graphs
from .decoder import BURST_STEPS, Decoder
from .engine import GraphEngine

# On a CPU the kernels are interpreted, which is slow.
_CHECKED_TOKENS = {"cpu": 2, "cuda": BURST_STEPS + 4}
_TEMPERATURE = 0.8


def start_graph_engine(
    model: LanguageModel, context_tokens: int | None, max_rows: int, version: int
) -> GraphEngine | None:
    """Returns the engine, or None if its attention fails the check."""
    decoder = Decoder(model, max_rows)

    def check_attention() -> None:
        checks.check_paged_attention(model)
        _check_samples(decoder)

    def check_compilation() -> None:
        from ding_llm.model.gpu.compiled import raising_errors

        with raising_errors():
            _check_samples(decoder, warm_up=True)

    if not try_part(model, "paged attention", check_attention):
        return None
    if model.mode.compiled:
        decoder.mode.compiled = True
        decoder.mode.compiled = try_part(model, "compiled decoding", check_compilation)
    if graphs.can_capture(model.device):
        decoder.use_graphs(partial(graphs.CudaGraphs, model.device))
        if not try_part(model, "CUDA graphs", partial(_check_samples, decoder, warm_up=True)):
            decoder.use_graphs(None)
    return GraphEngine(decoder, context_tokens, version)


def _check_samples(decoder: Decoder, warm_up: bool = False) -> None:
    """Samples twice, on a new cache each time. Each token must be the one that its seed picks, with its log-prob."""
    model = decoder.learner
    if warm_up and model.device.type == "cuda":
        decoder.warm_up()
    count = _CHECKED_TOKENS[model.device.type]
    prompts = checks.branches(model)
    requests = [Request(prompt.tolist(), count - seed, _TEMPERATURE, seed) for seed, prompt in enumerate(prompts)]
    engine = GraphEngine(decoder, None)
    errors = []
    for chosen in (requests, requests[1:]):
        errors += [_errors(model, *pair) for pair in zip(chosen, generate(engine, chosen), strict=True)]
    logprob_error, choice_error, reference_error = torch.cat(errors, 1).mean(1).tolist()
    allowed = checks.tolerance(model, reference_error)
    if not logprob_error <= allowed:
        raise checks.Mismatch(
            f"its log-probs differ from the reference's by {logprob_error:.2g}, where {allowed:.2g} is allowed"
        )
    if not choice_error <= allowed:
        raise checks.Mismatch("it picks other tokens than the reference")


def _errors(model: LanguageModel, request: Request, completion: Completion) -> Tensor:
    """[3, tokens]: the log-prob's error, the uniform's distance from the token's share, and the reference's error."""
    sequence = [*request.prompt, *completion.tokens]
    tokens = model.tensor(completion.tokens)[:, None]

    def logprobs(model: LanguageModel) -> Tensor:
        with torch.no_grad(), model.autocast():
            logits = model.module(input_ids=model.tensor(sequence[:-1])[None], use_cache=False).logits
        result: Tensor = (logits[0, -len(tokens) :].float() / request.temperature).log_softmax(-1)
        return result

    exact = logprobs(replace(model, compute_dtype=torch.float32))
    rounded = exact if model.compute_dtype == torch.float32 else logprobs(model)
    expected = exact.gather(1, tokens)[:, 0]
    upper = exact.exp().cumsum(1).gather(1, tokens)[:, 0]
    uniforms = expected.new_tensor(np.random.default_rng(request.seed).random(len(tokens)))
    outside = torch.maximum(upper - expected.exp() - uniforms, uniforms - upper).clamp(min=0)
    own = expected.new_tensor(completion.logprobs)
    return torch.stack([(own - expected).abs(), outside, (rounded.gather(1, tokens)[:, 0] - expected).abs()])
