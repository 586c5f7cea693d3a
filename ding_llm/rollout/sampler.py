"""Picks the next tokens."""

import math

import numpy as np
import torch
from torch import Tensor

_STRIP = 128


def sample_seed(*parts: int) -> int:
    """One seed from several numbers, so that each sample has a random stream of its own."""
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(1))


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, by inverting the row's CDF at its uniform number.

    `temperatures`, 0 for the likeliest token, and `uniforms` are [N, 1]. Logits that are not finite give NaN.
    """
    rows, width = logits.shape
    # On a CPU, powers of 2 that are left unnormalised take half as long as a softmax.
    scale = math.log2(math.e) / torch.where(temperatures > 0, temperatures, 1)
    odds = (logits - logits.amax(-1, keepdim=True)).mul_(scale).exp2_()
    # First a strip of the vocabulary, then a token in it: a running sum over all of it would take several times longer.
    strips = (torch.nn.functional.pad(odds, (0, -width % _STRIP)) if width % _STRIP else odds).view(rows, -1, _STRIP)
    strip, rest = _invert(sums := strips.sum(-1), uniforms)
    within = strips.gather(1, strip[..., None].expand(-1, -1, _STRIP))[:, 0]
    tokens = (strip * _STRIP + _invert(within, rest)[0]).clamp_(max=width - 1)
    if any_greedy:
        tokens = torch.where(temperatures > 0, tokens, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], (odds.gather(-1, tokens)[:, 0] / sums.sum(-1)).log()


def _invert(odds: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The place that each uniform number falls into, and how far into it, as a new uniform number."""
    # In fp32, the running sum would stop noticing rare tokens.
    ends = odds.cumsum(-1, dtype=torch.float64).contiguous()
    point = uniforms.clamp(0, 1 - 1e-15) * ends[:, -1:]
    place = torch.searchsorted(ends, point, right=True).clamp_(max=odds.shape[1] - 1)
    return place, 1 - (ends.gather(-1, place) - point) / odds.gather(-1, place)
