"""The plain decoder, which asks nothing of a model but its own forward."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.model.image_marks import has_images
from ding_llm.model.language_model import LanguageModel
from ding_llm.model.layers import text_model
from ding_llm.model.probe import agree, trial_tokens


@dataclass
class _Cohort:
    """Rows of one length. Not every model can decode after padding, so other lengths never join."""

    request_ids: list[int]
    cache: Any = None


class PlainDecoder:
    """A `Decoder` that uses the model's own cache, or none if that fails its trial."""

    keeps_sessions = False
    runs_in_c = False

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

    def keep(self, request_id: int, tokens: list[int], session: int) -> None:
        pass

    def release(self, session: int) -> None:
        pass

    def advance(self, sequences: Mapping[int, list[int]]) -> tuple[list[int], Tensor]:
        known = set(self._request_ids())
        new_by_length = defaultdict(list)
        for request_id, tokens in sequences.items():
            if request_id not in known:
                new_by_length[len(tokens)].append(request_id)
        cohorts = [self._without_finished(cohort, sequences) for cohort in self._cohorts]
        self._cohorts = [cohort for cohort in cohorts if cohort.request_ids]
        self._cohorts += [_Cohort(request_ids) for request_ids in new_by_length.values()]
        logits = [self._run(cohort, sequences) for cohort in self._cohorts]
        return self._request_ids(), torch.cat(logits)

    def _request_ids(self) -> list[int]:
        return [request_id for cohort in self._cohorts for request_id in cohort.request_ids]

    def _without_finished(self, cohort: _Cohort, sequences: Mapping[int, list[int]]) -> _Cohort:
        staying = [row for row, request_id in enumerate(cohort.request_ids) if request_id in sequences]
        if cohort.cache is not None and 0 < len(staying) < len(cohort.request_ids):
            cohort.cache.reorder_cache(self._model.tensor(staying))
        return replace(cohort, request_ids=[cohort.request_ids[row] for row in staying])

    def _run(self, cohort: _Cohort, sequences: Mapping[int, list[int]]) -> Tensor:
        """Reads the tokens that the cohort's cache lacks, and returns the logits after the last."""
        rows = [sequences[request_id] for request_id in cohort.request_ids]
        if cohort.cache is not None:
            rows = [tokens[-1:] for tokens in rows]
        if self._model.vision or any(min(tokens) < 0 for tokens in rows):
            return self._run_text_model(cohort, sequences)
        name = self._cache_name
        caching = {"use_cache": True, name: cohort.cache} if name else {"use_cache": False}
        output = self._model.module(input_ids=self._model.tensor(rows), **caching, **self._options)
        cohort.cache = output.get(name)
        logits: Tensor = output.logits[:, -1].float()
        return logits

    def _run_text_model(self, cohort: _Cohort, sequences: Mapping[int, list[int]]) -> Tensor:
        """What `_run` does, for a model that takes images."""
        model = self._model
        ids = np.array([sequences[request_id] for request_id in cohort.request_ids])
        use_cache = self._cache_name is not None
        if cohort.cache is None and has_images(ids):
            output = model.require_vision().forward(ids, model.device, use_cache=use_cache)
        elif cohort.cache is None:
            output = text_model(model.module)(input_ids=model.tensor(ids), use_cache=use_cache)
        else:
            output = text_model(model.module)(
                input_ids=model.tensor(ids[:, -1:]),
                position_ids=model.tensor([[model.next_position(sequence[:-1])] for sequence in ids]),
                past_key_values=cohort.cache,
                use_cache=True,
            )
        cohort.cache = output.get("past_key_values") if use_cache else None
        return model.logits_of(output[0][:, -1])

    @torch.no_grad()
    def _cache_is_exact(self) -> bool:
        """Decodes two tokens with the cache, while another row leaves, and compares with a whole forward pass."""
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
