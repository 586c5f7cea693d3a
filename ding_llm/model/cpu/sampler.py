"""Picks the next tokens through sampler.c, which makes no copy of the logits."""

from collections.abc import Callable
from ctypes import c_long, c_void_p
from pathlib import Path
from typing import TypeAlias

import torch
from torch import Tensor

from ding_llm._core.log import logger

from .c_build import build, vector_lanes

# (logits, temperatures, uniforms, whether any row is greedy) -> (tokens, log-probs)
Sampler: TypeAlias = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]

_SOURCE = Path(__file__).with_suffix(".c")


def sampler_in_c(reference: Sampler) -> Sampler:
    """The C version of `reference`, or `reference` itself if that cannot be built or gives other results."""
    library = build(_SOURCE, LANES=vector_lanes()) if vector_lanes() else None
    if library is None:
        return reference

    def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        logits = (logits if logits.stride(1) == 1 else logits.contiguous()).float()
        tokens = logits.new_empty(rows, dtype=torch.int64)
        logprobs = logits.new_empty(rows)
        tensors = logits, temperatures.float().contiguous(), uniforms.double().contiguous(), tokens, logprobs
        sizes = rows, width, logits.stride(0), torch.get_num_threads()
        library.sample(*map(c_long, sizes), *(c_void_p(tensor.data_ptr()) for tensor in tensors))
        return tokens, logprobs

    if _passes_trial(sample, reference):
        return sample
    logger.warning("%s failed its trial, so sampling on this CPU is slower.", _SOURCE.name)
    return reference


def _passes_trial(sample: Sampler, reference: Sampler) -> bool:
    """Compares the two on a few rows, to guard against a compiler that we have not tried."""
    logits = torch.arange(1200.0, device="cpu").float().sin().view(4, -1)
    uniforms = torch.linspace(0, 0.9, 4, device="cpu", dtype=torch.float64)[:, None]
    temperatures = 2 * uniforms.float()
    tokens, logprobs = sample(logits, temperatures, uniforms, True)
    expected_tokens, expected_logprobs = reference(logits, temperatures, uniforms, True)
    return torch.equal(tokens, expected_tokens) and torch.allclose(logprobs, expected_logprobs, atol=1e-4)
