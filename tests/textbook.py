"""Attention over a prefix tree by the textbook formula, in float64."""

import numpy as np
import torch


def sees(tree, mask):
    """[nodes, nodes]: whether the one sees the other, worked out for each sequence by itself."""
    visible = np.zeros((len(tree), len(tree)), bool)
    for path in tree.paths:
        tokens = tree.tokens[path]
        query, key = np.indices((len(path), len(path)))
        seen = key <= query
        if mask.whole_images:
            run = np.cumsum(np.diff(tokens, prepend=0) != 0)
            seen |= (tokens[query] < 0) & (run[query] == run[key])
        if mask.window:
            seen &= query - key < mask.window
        if mask.chunk:
            seen &= key // mask.chunk >= query // mask.chunk
        visible[np.ix_(path, path)] = seen
    return visible


def attention(tree, nodes, query, key, value, settings):
    """The output for `query`, which belongs to these nodes. Every node has a key and a value."""
    key, value = (states.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.double(), key) * (settings.scale or query.shape[2] ** -0.5)
    if settings.cap:
        scores = settings.cap * torch.tanh(scores / settings.cap)
    scores = scores.masked_fill(~torch.tensor(sees(tree, settings.mask)[nodes], device=query.device), -torch.inf)
    log_total = scores.logsumexp(-1, keepdim=True)
    if settings.sinks is not None:
        log_total = log_total.logaddexp(settings.sinks.double()[:, None, None])
    return torch.einsum("hqk,khd->qhd", (scores - log_total).exp(), value)
