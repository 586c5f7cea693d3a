"""Picks the next tokens."""

import numpy as np
import torch
from torch import Tensor


def sample_seed(*parts: int) -> int:
    """One seed from several numbers, so that each sample has a random stream of its own."""
    return int(np.random.SeedSequence(parts).generate_state(1, np.uint64)[0] >> np.uint64(1))


def sample(logits: Tensor, temperatures: list[float], uniforms: list[float]) -> tuple[list[int], list[float]]:
    """A token and its log-prob for each row, by inverting the row's CDF at its uniform number."""
    temperature = torch.tensor(temperatures, device=logits.device)[:, None]
    logprobs = (logits.float() / torch.where(temperature > 0, temperature, 1)).log_softmax(-1)
    # In fp32, the running sum would stop noticing rare tokens.
    cdf = logprobs.exp().cumsum(-1, dtype=torch.float64)
    point = torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None] * cdf[:, -1:]
    tokens = torch.searchsorted(cdf, point, right=True).clamp_(max=logits.shape[1] - 1)
    if 0 in temperatures:
        tokens = torch.where(temperature > 0, tokens, logits.argmax(-1, keepdim=True))
    chosen = logprobs.gather(-1, tokens)[:, 0].tolist()
    if not np.isfinite(chosen).all():
        raise FloatingPointError("The model's logits are not finite. If it has been trained, lower train.lr.")
    return tokens[:, 0].tolist(), chosen
