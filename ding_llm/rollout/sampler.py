"""Picks the next tokens."""

import numpy as np
import torch
from torch import Tensor

_STRIP = 128


def sample_seed(*parts: int) -> int:
    """One seed from several numbers, so that each sample has a random stream of its own."""
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(1))


def sample(logits: Tensor, temperatures: Tensor, uniforms: Tensor, any_greedy: bool) -> tuple[Tensor, Tensor]:
    """A token and its log-prob for each row, by inverting the row's CDF at its uniform number.

    `temperatures`, 0 for the likeliest token, and `uniforms` are [N, 1]. A logit of NaN or +inf gives NaN.
    """
    rows, width = logits.shape
    probs = (logits / torch.where(temperatures > 0, temperatures, 1)).softmax(-1)
    # First a strip of the vocabulary, then a token in it: a running sum over all of it would take several times longer.
    padded = torch.nn.functional.pad(probs, (0, -width % _STRIP)) if width % _STRIP else probs
    strips = padded.view(rows, -1, _STRIP)
    strip, remainder = _invert_cdf(strips.sum(-1), uniforms)
    strip_probs = strips.gather(1, strip[..., None].expand(-1, -1, _STRIP))[:, 0]
    offset, _ = _invert_cdf(strip_probs, remainder)
    tokens = (strip * _STRIP + offset).clamp_(max=width - 1)
    if any_greedy:
        tokens = torch.where(temperatures > 0, tokens, logits.argmax(-1, keepdim=True))
    return tokens[:, 0], probs.gather(-1, tokens)[:, 0].log()


def keep_likeliest(logits: Tensor, temperatures: Tensor, cuts: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """The logits with -inf for the tokens that are cut off, and the kept ids [N, width], which are padded with -1.

    `cuts` [N, 3] has each row's min-p, top-k and top-p, which apply in that order, as in vLLM. A top-k is at most
    `width`; at 0 its row stays whole, and has no ids. Nothing here waits for the device.
    """
    min_p, top_k, top_p = cuts.split(1, 1)
    values, ids = logits.topk(min(width, logits.shape[1]))
    ranks = torch.arange(ids.shape[1], device=ids.device)
    odds = ((values - values[:, :1]).double() / torch.where(temperatures > 0, temperatures, 1)).exp()
    odds = torch.where((odds >= min_p) & (ranks < top_k), odds, 0)
    in_nucleus = (odds.cumsum(1) - odds < top_p * odds.sum(1, keepdim=True)) | (top_p == 1)
    # The first is always kept, so that a logit of NaN or +inf still shows in the log-prob.
    is_kept = ((odds > 0) & in_nucleus) | (ranks == 0)
    is_cut = top_k > 0
    kept_logits = logits.masked_fill(is_cut, -torch.inf)
    kept_logits.scatter_(1, ids, values.masked_fill(is_cut & ~is_kept, -torch.inf))
    return kept_logits, ids.masked_fill(~(is_cut & is_kept), -1)


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """The index that each uniform number falls into, and how far into it, as a new uniform number."""
    # In fp32, the running sum would stop noticing rare tokens.
    cdf = probs.cumsum(-1, dtype=torch.float64).contiguous()
    point = uniforms.clamp(0, 1 - 1e-15) * cdf[:, -1:]
    index = torch.searchsorted(cdf, point, right=True).clamp_(max=probs.shape[1] - 1)
    return index, 1 - (cdf.gather(-1, index) - point) / probs.gather(-1, index)
