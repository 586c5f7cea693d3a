"""The log-probs of rows' action tokens, from a model's hidden states or from its own logits."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .head import log_softmax, logprobs_of_logits, rows_per_chunk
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
    with model.autocast():
        if model.head is None:
            logits = model.own_logits(rows)
            return logprobs_of_logits(logits, model.tensor(targets), temperatures[model.tensor(temperature_ids)])
        hidden, indices = model.hidden(rows)
        # Replies that begin alike ask for the same log-probs, which are computed once.
        distinct, inverse = np.unique([indices, targets, temperature_ids], axis=1, return_inverse=True)
        state_index, target, temperature_id = model.tensor(distinct)
        logprob, entropy = model.head.logprobs(hidden[state_index], target, temperatures[temperature_id])
    index = model.tensor(inverse.ravel())
    return logprob[index], entropy[index]


def over_vocabulary(model: "LanguageModel", rows: Sequence[Row], fn: Callable[[Tensor], Tensor]) -> Tensor:
    """`fn` of the log-probs [n, vocabulary] at every action token, taken a chunk of tokens at a time."""
    per_token = np.repeat([row.temperature for row in rows], [len(row.actions) for row in rows])
    temperatures = upload(per_token[:, None], model.device, torch.float32)
    with model.autocast():
        if model.head is None:
            return fn(log_softmax(model.own_logits(rows), temperatures))
        hidden, indices = model.hidden(rows)
        size = rows_per_chunk(model.head.linear.weight)
        chunks = zip(hidden[model.tensor(indices)].split(size), temperatures.split(size), strict=True)
        return torch.cat([fn(log_softmax(model.head.logits(states), temperature)) for states, temperature in chunks])
