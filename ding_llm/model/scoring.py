"""The log-probs of rows' action tokens, from a model's hidden states or from its own logits.

A token that has a kept set is scored within it, by every model: the policy, the reference and the teacher. So their
log-probs stay comparable, and the entropy is that of what was sampled from.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .head import log_softmax, logprobs_of_logits, rows_per_chunk
from .kept_sets import KeptSets, logprobs_in_sets, restricted
from .rows import Row
from .upload import upload

if TYPE_CHECKING:
    from .language_model import LanguageModel


def logprobs(model: "LanguageModel", rows: Sequence[Row]) -> tuple[Tensor, Tensor]:
    """The log-prob and the entropy of every action token, row after row."""
    targets = np.concatenate([row.tokens[row.actions] for row in rows]).astype(np.int64)
    distinct_temperatures, row_temperature_ids = np.unique([row.temperature for row in rows], return_inverse=True)
    temperature_ids = np.repeat(row_temperature_ids, [len(row.actions) for row in rows])
    temperatures = upload(distinct_temperatures[:, None], model.device, torch.float32)
    sets = _kept_sets(rows)
    with model.autocast():
        if model.head is None:
            logits = restricted(model.own_logits(rows), sets)
            return logprobs_of_logits(logits, model.tensor(targets), temperatures[model.tensor(temperature_ids)])
        hidden, indices = model.hidden(rows)
        has_set = sets.counts > 0
        results = []
        order = np.empty(len(targets), np.int64)  # For each token, its place in the results.
        if not has_set.all():
            # Replies that begin alike ask for the same log-probs, which are computed once.
            asked = np.stack([indices, targets, temperature_ids])[:, ~has_set]
            distinct, inverse = np.unique(asked, axis=1, return_inverse=True)
            state_index, target, temperature_id = model.tensor(distinct)
            results.append(model.head.logprobs(hidden[state_index], target, temperatures[temperature_id]))
            order[~has_set] = inverse.ravel()
        if has_set.any():
            order[has_set] = sum(len(logprob) for logprob, _ in results) + np.arange(has_set.sum())
            states = hidden[model.tensor(indices[has_set])]
            temperature = temperatures[model.tensor(temperature_ids[has_set])]
            results.append(logprobs_in_sets(model.head, states, sets.where(has_set), targets[has_set], temperature))
    index = model.tensor(order)
    logprob, entropy = (torch.cat(parts)[index] for parts in zip(*results, strict=True))
    return logprob, entropy


def over_vocabulary(model: "LanguageModel", rows: Sequence[Row], fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`fn` of the log-probs [n, vocabulary] at every action token, taken a chunk of tokens at a time."""
    per_token = np.repeat([row.temperature for row in rows], [len(row.actions) for row in rows])
    temperatures = upload(per_token[:, None], model.device, torch.float32)
    sets = _kept_sets(rows)
    with model.autocast():
        if model.head is None:
            return fn(log_softmax(restricted(model.own_logits(rows), sets), temperatures))
        hidden, indices = model.hidden(rows)
        size = rows_per_chunk(model.head.linear.weight)
        chunks = zip(hidden[model.tensor(indices)].split(size), sets.split(size), temperatures.split(size), strict=True)
        results = []
        for states, chunk_sets, temperature in chunks:
            results.append(fn(log_softmax(restricted(model.head.logits(states), chunk_sets), temperature)))
        return torch.cat(results)


def _kept_sets(rows: Sequence[Row]) -> KeptSets:
    """Those of all action tokens, row after row."""
    no_ids = np.zeros(0, np.int32)
    return KeptSets.join([row.kept or KeptSets(np.zeros(len(row.actions), np.int32), no_ids) for row in rows])
