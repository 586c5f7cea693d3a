"""The engine that samples with vLLM.

A kept set is read from the top log-probs, which are -inf outside it. vLLM's own `return_sampling_mask` needs its Triton
model runner, and makes it refuse every greedy request.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.lora import check_lora
from ding_llm.model.probe import pick_device
from ding_llm.model.source import ModelSource
from ding_llm.model.weight_stream import LazyWeights
from ding_llm.rollout.engine import Completion, Request, WeightsLost
from ding_llm.rollout.jobs import NOT_FINITE
from ding_llm.rollout.sampler import sample_seed

from .adapter import AdapterSender
from .images import ImageSender, expects_images, why_no_images
from .process import VllmError, VllmProcess
from .settings import engine_arguments, engine_devices, environment, sampling_fields, sleeps
from .weights import ModelSender

# vLLM refuses a higher one. It raises a lower one, which the learner would not.
_MIN_TEMPERATURE, _MAX_TEMPERATURE = 0.01, 2.0
# vLLM also keeps the tokens that tie with the last of the top k, which in bf16 is common.
_ROOM_FOR_TIES = 16
# vLLM holds a request's top log-probs as Python objects until it ends, so one with kept sets is sent in parts.
_LOGPROBS_PER_PART = 1 << 15
# Of a context that fills the cache. After a restart, vLLM may measure a smaller cache, and refuse the same context.
_RESTART_SHARE = 0.95


@dataclass
class _Job:
    request: Request
    completion: Completion
    max_tokens: int
    top_k: int
    top_logprobs: int
    """How many to ask for, to find the kept set among them; 0 if none is needed."""

    def remainder(self) -> tuple[list[int], list[tuple[str, int, int]], dict[str, Any]]:
        """The prompt, its images' digests and spans, and the sampling fields of what is left to do."""
        request = self.request
        done = self.completion.tokens
        # With the first seed, a continuation would draw the same noise again.
        seed = sample_seed(request.seed, len(done)) if done else request.seed
        count = self.max_tokens - len(done)
        if self.top_logprobs:
            count = min(count, math.ceil(_LOGPROBS_PER_PART / self.top_logprobs))
        spans = [(image.digest, int(start), int(stop)) for image, start, stop in request.images]
        fields = sampling_fields(request, count, seed, self.top_k, self.top_logprobs)
        return [*map(int, request.prompt), *done], spans, fields


class VllmEngine:
    """An `Engine` on vLLM. Requests are kept here, so vLLM can lose them: to new weights, to sleep, or to a restart.

    `weights` gives the current ones, or None while they are those of `source`. They are read in the next `step`.
    Unless the config speaks of images, vLLM starts without the vision tower, and starts again with it at the first one.
    """

    def __init__(
        self,
        cfg: Config,
        source: ModelSource,
        weights: Callable[[], Mapping[str, Tensor] | None],
        version: int = 0,
        gpus_of_ranks: Sequence[int] = (),
    ) -> None:
        check_lora(cfg.lora, source)
        self._cfg = cfg
        self._source = source
        self._current_weights = weights
        self._version = version
        self._devices = engine_devices(cfg, pick_device(cfg.model), gpus_of_ranks)
        self._has_tower = expects_images(cfg) and not why_no_images(cfg, source, self._devices[0])
        self._arguments = engine_arguments(cfg, source, self._devices[0], self._has_tower)
        self._given_weights: Mapping[str, Tensor] | None = None
        self._spent_weights: LazyWeights | None = None
        """The current weights, if they could be read only once and have been."""
        self._ids = itertools.count()
        self._jobs: dict[int, _Job] = {}
        self._sent: set[int] = set()
        """The requests that vLLM holds."""
        self._to_resend: set[int] = set()
        """Those of them whose remainder has to be sent anew."""
        self._vocabulary: int = source.config.get_text_config().vocab_size
        self._asleep = False
        self._stale = False
        """Whether vLLM lacks the current weights."""
        self._start()

    def submit(self, request: Request) -> int:
        if request.images and not self._has_tower:
            self._add_tower()
        max_tokens = self._max_tokens(request)
        vocabulary = self._vocabulary
        if not 0 <= min(request.prompt) <= max(request.prompt) < vocabulary:
            raise InputError(f"A prompt has ids beyond the model's {vocabulary}. Use the model's own tokenizer.")
        if request.temperature and not _MIN_TEMPERATURE <= request.temperature <= _MAX_TEMPERATURE:
            raise InputError(
                f"vLLM samples at temperatures from {_MIN_TEMPERATURE} to {_MAX_TEMPERATURE}, not at "
                f"{request.temperature}. Change rollout.temperature, or set rollout.engine=torch."
            )
        key = next(self._ids)
        top_k = request.most_kept(vocabulary)
        top_logprobs = min(top_k + _ROOM_FOR_TIES, vocabulary) if top_k and request.needs_kept else 0
        self._jobs[key] = _Job(request, Completion(key), max_tokens, top_k, top_logprobs)
        return key

    def step(self) -> list[Completion]:
        if not self._jobs:
            return []
        self._get_ready()
        with self._closing_on_error():
            going_on = (self._sent - self._to_resend) & self._jobs.keys()
            new = {key: job.remainder() for key, job in self._jobs.items() if key not in going_on}
            if images := [span.image for key in new for span in self._jobs[key].request.images]:
                self._images.send(images)
            pieces = self._process.call("step", new, list(self._sent - going_on))
            self._sent = set(self._jobs)
            self._to_resend.clear()
            finished = [self._extend(*piece) for piece in pieces]
            return [completion for completion in finished if completion]

    def abort(self, request_id: int) -> Completion | None:
        if (job := self._jobs.pop(request_id, None)) is None:
            return None
        job.completion.finish_reason = "abort"
        return job.completion

    def release(self, session: int) -> None:
        """Nothing is held for a session: its turns share vLLM's prefix cache, which makes room by itself."""

    def pending(self) -> int:
        return len(self._jobs)

    def update_weights(self, version: int, weights: Mapping[str, Tensor] | None = None) -> None:
        """Note the weights for the next `step`. They are not copied, and must not change until the next update.

        Those that can be read only once are sent now. If vLLM then has to start again, `step` raises `WeightsLost`.
        """
        self._version = version
        self._given_weights = weights
        current = self._weights()
        if self._are_spent(current):
            return
        self._stale = True
        if isinstance(current, LazyWeights) and current.once:
            self._get_ready()

    def sleep(self) -> None:
        """Give the GPU's memory back until there is a request to work on, unless `vllm.sleep` is off."""
        if not sleeps(self._cfg) or self._asleep or self._process.closed:
            return
        self._clear()
        # Level 1 moves the weights to the CPU, and level 2 drops them.
        level = 1
        if isinstance(self._sender, ModelSender) and self._spent_weights is None and not _has_alibi(self._source):
            level = 2
            self._sender.holds_checkpoint = False
            self._stale = True
        self._asleep = True
        self._process.call("sleep", level)

    def close(self) -> None:
        self._jobs.clear()
        self._process.close()

    def _max_tokens(self, request: Request) -> int:
        size = len(request.prompt)
        if size >= self._context:
            limit = "max_context_tokens" if self._context == self._cfg.vllm.max_context_tokens else "kv_cache_gb"
            fix = "" if self._context == self._source.context_tokens else f", or raise vllm.{limit}"
            raise InputError(
                f"A prompt of {size} tokens fills the engine's context of {self._context}. Shorten it{fix}."
            )
        return min(request.max_new_tokens, self._context - size)

    def _add_tower(self) -> None:
        """End vLLM, so that the next step starts it with the vision tower."""
        if obstacle := why_no_images(self._cfg, self._source, self._devices[0]):
            raise InputError(obstacle)
        self._arguments = engine_arguments(self._cfg, self._source, self._devices[0], with_tower=True)
        self._has_tower = True
        logger.info("vLLM needs its vision tower, so it starts again. With data.image_key set, it starts only once.")
        self._process.close()

    def _start(self) -> None:
        device = self._devices[0].type
        logger.info("Starting vLLM with %s on %s in %s.", self._source.path, device, self._arguments["dtype"])
        self._free_cached_memory()
        self._process = VllmProcess(environment(self._devices), self._cfg.vllm.timeout_s)
        self._images = ImageSender(self._cfg, self._source, self._process)
        self._sender = self._make_sender()
        self._asleep = False
        self._stale = True
        try:
            self._context: int = self._process.call("start", self._sender.arguments | self._arguments, device)
        except VllmError as error:
            raise InputError(
                f"vLLM cannot start: {str(error)[:1000]}\n"
                "Check the `vllm` keys, or set rollout.engine=torch. VLLM_LOGGING_LEVEL=INFO shows vLLM's log."
            ) from error
        if self._arguments["max_model_len"] == -1 and self._context < (self._source.context_tokens or 0):
            self._context = int(_RESTART_SHARE * self._context)
            logger.warning("vLLM's cache cuts the context to %d tokens. Raise vllm.kv_cache_gb.", self._context)
        self._arguments["max_model_len"] = self._context  # Requests count on it, also after a restart.
        for job in self._jobs.values():  # The tower takes memory, so it alone may shorten the context.
            job.max_tokens = self._max_tokens(job.request)

    def _make_sender(self) -> AdapterSender | ModelSender:
        if self._arguments["enable_lora"]:
            return AdapterSender(self._cfg, self._source, self._process)
        return ModelSender(self._source, self._process, self._devices[0], self._has_tower)

    @contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._process.close()  # It may be half updated; the next step starts another.
            raise

    def _get_ready(self) -> None:
        """Start, wake and update vLLM, as far as it needs that."""
        if self._process.closed:
            with self._closing_on_error():
                self._start()
        weights = self._weights() if self._stale else None
        if self._stale and self._are_spent(weights):
            raise WeightsLost(f"vLLM has started again, and needs the weights of version {self._version} anew.")
        with self._closing_on_error():
            if self._asleep:
                self._free_cached_memory()
                self._process.call("wake", "weights")
            elif self._stale:
                self._clear()
            if self._stale:
                self._spent_weights = weights if isinstance(weights, LazyWeights) and weights.once else None
                self._sender.send(weights)
                self._free_cached_memory()
            if self._asleep:  # Last, so that the update has had its room.
                self._process.call("wake", "kv_cache")
        self._asleep = self._stale = False

    def _are_spent(self, weights: Mapping[str, Tensor] | None) -> bool:
        """Whether these stand for the weights that were read once. Their owner may have dropped them."""
        return self._spent_weights is not None and (weights is None or weights is self._spent_weights)

    def _weights(self) -> Mapping[str, Tensor] | None:
        return self._current_weights() if self._given_weights is None else self._given_weights

    def _clear(self) -> None:
        """Drop vLLM's requests and cache, which the old weights computed. The next step sends the requests again."""
        self._sent.clear()
        self._process.call("clear")

    def _free_cached_memory(self) -> None:
        if self._devices[0].type == "cuda":
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def _extend(
        self, key: int, tokens: list[int], logprobs: list[float], kept: list[list[int]], reason: str | None
    ) -> Completion | None:
        """Add tokens to a request's completion, and return that if it is finished."""
        if key not in self._jobs or key in self._to_resend:  # vLLM has gone on past the point where it was cut.
            return None
        if not all(map(math.isfinite, logprobs)):
            raise FloatingPointError(NOT_FINITE)
        if reason not in (None, "stop", "length"):
            raise VllmError(f"vLLM ended a request with the reason {reason!r}. VLLM_LOGGING_LEVEL=INFO shows its log.")
        job = self._jobs[key]
        if job.top_logprobs and not self._are_whole(job, kept):
            # That does not depend on which token was drawn, so to draw it again adds no bias.
            job.top_logprobs = min(2 * job.top_logprobs, self._vocabulary)
            self._to_resend.add(key)
            return None
        completion = job.completion
        checked = len(completion.tokens)
        completion.tokens += tokens
        completion.logprobs += logprobs
        completion.versions += [self._version] * len(tokens)
        if job.top_logprobs:
            completion.kept_counts += map(len, kept)
            completion.kept_ids.extend(itertools.chain.from_iterable(kept))
        if job.request.may_end_early and (end := job.request.early_end(completion.tokens, checked)) is not None:
            completion.cut(end)
        elif reason == "length" and len(completion.tokens) < job.max_tokens:
            self._to_resend.add(key)
        else:
            completion.finish_reason = reason or ""
        return self._jobs.pop(key).completion if completion.finish_reason else None

    def _are_whole(self, job: _Job, kept: list[list[int]]) -> bool:
        """Whether the top log-probs have reached past the end of each set."""
        largest = max(map(len, kept), default=0)
        if job.top_k < largest == self._vocabulary:
            raise InputError(
                "This vLLM does not tell which tokens its sampler kept, and the learner has to score those. "
                "Unset rollout.top_p, rollout.top_k and rollout.min_p, or set rollout.engine=torch."
            )
        return largest < job.top_logprobs or largest == self._vocabulary


def _has_alibi(source: ModelSource) -> bool:
    """Its slopes are neither weights nor buffers, so vLLM 0.32 would lose them for good if it dropped its weights."""
    return source.config.model_type == "bloom" or bool(getattr(source.config, "alibi", False))
