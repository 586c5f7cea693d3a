"""The plain decoder, which asks nothing of a model but its own forward."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.probe import agree, trial_tokens


@dataclass
class _Cohort:
    """Rows of one length. Not every model can decode after padding, so other lengths never join."""

    keys: list[int]
    cache: Any = None


class PlainDecoder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        accepted = inspect.signature(model.module.forward).parameters
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        self._cache_name = next((name for name in ("cache_params", "past_key_values") if name in accepted), None)
        self.reset()
        if not self._cache_is_exact():
            self._cache_name = None
            logger.warning("%s has no usable cache, so sampling rereads each sequence.", type(model.module).__name__)

    def reset(self) -> None:
        self._cohorts: list[_Cohort] = []

    def advance(self, sequences: Mapping[int, list[int]]) -> tuple[list[int], Tensor]:
        """Next-token logits, with the id of each row. A known sequence has grown by one token since the last call."""
        known = {key for cohort in self._cohorts for key in cohort.keys}
        by_length = defaultdict(list)
        for key, tokens in sequences.items():
            if key not in known:
                by_length[len(tokens)].append(key)
        cohorts = [self._without_finished(cohort, sequences) for cohort in self._cohorts]
        self._cohorts = [cohort for cohort in cohorts if cohort.keys] + [_Cohort(keys) for keys in by_length.values()]
        logits = [self._run(cohort, [sequences[key] for key in cohort.keys]) for cohort in self._cohorts]
        return [key for cohort in self._cohorts for key in cohort.keys], torch.cat(logits)

    def _without_finished(self, cohort: _Cohort, sequences: Mapping[int, list[int]]) -> _Cohort:
        staying = [row for row, key in enumerate(cohort.keys) if key in sequences]
        if cohort.cache is not None and 0 < len(staying) < len(cohort.keys):
            cohort.cache.reorder_cache(self._model.tensor(staying))
        return replace(cohort, keys=[cohort.keys[row] for row in staying])

    def _run(self, cohort: _Cohort, tokens: list[list[int]]) -> Tensor:
        ids = self._model.tensor(tokens if cohort.cache is None else [each[-1:] for each in tokens])
        name = self._cache_name
        caching = {"use_cache": True, name: cohort.cache} if name else {"use_cache": False}
        output = self._model.module(input_ids=ids, **caching, **self._options)
        cohort.cache = output.get(name)
        logits: Tensor = output.logits[:, -1].float()
        return logits

    @torch.no_grad()
    def _cache_is_exact(self) -> bool:
        tokens = trial_tokens(self._model).tolist()
        expected = self._model.module(input_ids=self._model.tensor([tokens]), use_cache=False).logits[:, -1]
        try:
            self.advance({0: tokens[2:], 1: tokens[:-2]})
            self.advance({1: tokens[:-1]})
            return agree(self.advance({1: tokens})[1], expected) and self._cohorts[0].cache is not None
        except Exception:  # Whatever a model's cache objects to, rereading works.
            return False
        finally:
            self.reset()
