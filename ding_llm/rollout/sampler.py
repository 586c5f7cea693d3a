"""Picks the next tokens."""

from collections.abc import Callable
from ctypes import c_long, c_void_p
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.cpu.c_build import build, vector_lanes

_STRIP = 128
_SOURCE = Path(__file__).with_suffix(".c")
_Sampler = Callable[[Tensor, Tensor, Tensor, bool], tuple[Tensor, Tensor]]


def sample_seed(*parts: int) -> int:
    """One seed from several numbers, so that each sample has a random stream of its own."""
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(1))


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, by inverting the row's CDF at its uniform number.

    `temperatures`, 0 for the likeliest token, and `uniforms` are [N, 1]. A logit of NaN or +inf gives NaN.
    """
    rows, width = logits.shape
    odds = (logits / torch.where(temperatures > 0, temperatures, 1)).softmax(-1)
    # First a strip of the vocabulary, then a token in it: a running sum over all of it would take several times longer.
    strips = (torch.nn.functional.pad(odds, (0, -width % _STRIP)) if width % _STRIP else odds).view(rows, -1, _STRIP)
    strip, rest = _invert(strips.sum(-1), uniforms)
    within = strips.gather(1, strip[..., None].expand(-1, -1, _STRIP))[:, 0]
    tokens = (strip * _STRIP + _invert(within, rest)[0]).clamp_(max=width - 1)
    if any_greedy:
        tokens = torch.where(temperatures > 0, tokens, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], odds.gather(-1, tokens)[:, 0].log()


def sampler_in_c() -> _Sampler:
    """The twin of `sample` for a CPU, or `sample` itself where that cannot be had."""
    if not vector_lanes() or not (library := build(_SOURCE, LANES=vector_lanes())):
        return sample

    def twin(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
        rows, width = logits.shape
        logits = (logits if logits.stride(1) == 1 else logits.contiguous()).float()
        tokens, logprobs = logits.new_empty(rows, dtype=torch.int64), logits.new_empty(rows)
        tensors = logits, temperatures.float().contiguous(), uniforms.double().contiguous(), tokens, logprobs
        sizes = rows, width, logits.stride(0), torch.get_num_threads()
        library.sample(*map(c_long, sizes), *(c_void_p(each.data_ptr()) for each in tensors))
        return tokens, logprobs

    # A guard against a compiler that we have not tried.
    points = torch.linspace(0, 0.9, 4, device="cpu", dtype=torch.float64)[:, None]
    trial = torch.arange(1200.0, device="cpu").float().sin().view(4, -1), 2 * points.float(), points, True
    if all(torch.allclose(own, plain, atol=1e-4) for own, plain in zip(twin(*trial), sample(*trial), strict=True)):
        return twin
    logger.warning("%s failed its trial, so sampling on this CPU is slower.", _SOURCE.name)
    return sample


def _invert(odds: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The place that each uniform number falls into, and how far into it, as a new uniform number."""
    # In fp32, the running sum would stop noticing rare tokens.
    ends = odds.cumsum(-1, dtype=torch.float64).contiguous()
    point = uniforms.clamp(0, 1 - 1e-15) * ends[:, -1:]
    place = torch.searchsorted(ends, point, right=True).clamp_(max=odds.shape[1] - 1)
    return place, 1 - (ends.gather(-1, place) - point) / odds.gather(-1, place)
