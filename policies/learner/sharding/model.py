"""A sharded model and its optimizer, as the policy's process sees them."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ding_llm._core.log import logger
from ding_llm._core.shipping import pack
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.language_model import PerToken, Row
from ding_llm.policies.learner.models import Role
from ding_llm.policies.learner.sizes import Sizes
from ding_llm.storage.state import ShardedTensor

from .shard import Key, Layout
from .team import team_for

_FIX = "Use the `model`, `lora` and `critic` keys of its run."


class ShardedModel:
    """A `Runner`, and the owner of its `ShardedTensor`s. Its shards are freed with it."""

    def __init__(self, cfg: Config, role: Role, device: torch.device, sizes: Sizes) -> None:
        self.team, self.device, self.ranks = team_for(cfg, device), device, cfg.distributed.learners
        self._number, self._at_start = self.team.add(), False
        self.release = weakref.finalize(self, self.team.drop, self._number)
        self.release.atexit = False
        self.revision = 0
        """Counts the changes to its weights."""
        needed = cfg.model_dump(include={"model", "lora", "train", "critic", "seed"})
        needed["algorithm"] = {"teacher_path": cfg.algorithm.teacher_path}
        needed["train"]["activation_checkpointing"] = sizes.activation_checkpointing
        needed["distributed"] = {"learners": self.ranks}
        parcel = pack(Config(**needed), "The config", "Keep it to plain data.")  # With the folder that paths start in.
        try:
            self.layout: Layout = self.team.call(None, "load", self._number, role, parcel, alone=True)[0]
        except BaseException:
            self.release()
            raise
        self.config, self.precision = self.layout.config, self.layout.precision
        self.shares_prefixes, self.gpu_parts = self.layout.shares_prefixes, self.layout.gpu_parts
        self.microbatch_tokens = sizes.tokens_per_microbatch
        logger.info("The %s is sharded over %d ranks.", role, self.ranks)

    def call(self, method: str, *common: Any, each: Sequence[Any] | None = None, alone: bool = False) -> list[Any]:
        if not self.release.alive:
            raise InputError("This state belongs to a policy that has been closed. Save it before close().")
        return self.team.call(self._number, method, *common, each=each, alone=alone)

    def run(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> tuple[Tensor, ...]:
        return self._forward(fn, shares, traces=False)

    @contextmanager
    def tracing(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> Iterator[tuple[Tensor, ...]]:
        values = tuple(each.requires_grad_() for each in self._forward(fn, shares, traces=True))
        yield values
        ends = np.cumsum([sum(len(row.actions) for row in rows) for rows in self._filled(shares)])[:-1]
        slopes = [
            [None] * self.ranks if each.grad is None else np.split(each.grad.cpu().numpy(), ends) for each in values
        ]
        self.call("backward", each=list(zip(*slopes, strict=True)))

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """`run` uses the adapter as it was loaded."""
        self._at_start = True
        try:
            yield
        finally:
            self._at_start = False

    def state_dict(self) -> dict[str, Any]:
        shapes = self.layout.shapes
        return {
            name: ShardedTensor(self, each, shapes[each]) if isinstance(each, str) else each
            for name, each in self.layout.state.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        own = self.state_dict()
        if _shapes(state) != _shapes(own):
            raise InputError(f"The checkpoint holds other weights than this model. {_FIX}")
        self.load_weights({getattr(own[name], "key", name): each for name, each in state.items()})

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Any parameters or buffers, by their first names."""
        shapes = self.layout.shapes
        known = _shapes(self.state_dict()) | shapes
        for name, shape in _shapes(weights).items():
            if known.get(name) != shape:
                raise InputError(f"This model has no weight {name} of shape {list(shape)}. {_FIX}")
        outline = {name: None if name in shapes else each.cpu() for name, each in weights.items()}
        self.revision += 1
        self.call("load_weights", each=self._first(weights, outline))

    def gather(self, keys: Sequence[Key], into: Sequence[Tensor] | None = None) -> list[Tensor]:
        whole: list[Tensor] = self.call("gather", keys, each=self._first(into, None))[0]
        return whole

    def write(self, prefix: Path, keys: Mapping[str, Key]) -> list[Path]:
        files = [prefix.with_name(f"{prefix.name}-rank{rank}.safetensors") for rank in range(self.ranks)]
        self.call("write", keys, each=files, alone=True)
        return files

    def load_optimizer(self, state: Mapping[str, Any]) -> None:
        shapes, outline = self.call("moment_shapes")[0], {}
        for index, moments in state["moments"].items():
            given = set(_shapes({key: each for key, each in moments.items() if key != "step"}).values())
            if index >= len(shapes) or given != {shapes[index]}:
                raise InputError(f"The checkpoint's optimizer trained other weights than this model does. {_FIX}")
            outline[index] = {key: each.cpu() if key == "step" else None for key, each in moments.items()}
        self.call("load_optimizer", each=self._first(state, {**state, "moments": outline}))

    def _forward(self, fn: PerToken, shares: Sequence[Sequence[Row]], traces: bool) -> tuple[Tensor, ...]:
        results = self.call("forward", fn, traces, self._at_start, each=self._filled(shares))
        return tuple(torch.as_tensor(np.concatenate(each), device=self.device) for each in zip(*results, strict=True))

    def _filled(self, shares: Sequence[Sequence[Row]]) -> list[Sequence[Row]]:
        """If there are too few, rank 0 goes without: it has the least memory to spare."""
        idle: list[Sequence[Row]] = [[]] * (self.ranks - len(shares))
        return [*idle, *shares]

    def _first(self, own: Any, others: Any) -> list[Any]:
        return [own] + [others] * (self.ranks - 1)


class ShardedOptimizer:
    """A `Stepper` for whichever model `model` gives."""

    def __init__(self, cfg: Config, model: Callable[[], ShardedModel]) -> None:
        self._cfg, self._model = cfg, model
        self.has_state = False

    def zero_grad(self) -> None:
        self._model().call("zero_grad")

    def step(self, lr: float) -> dict[str, float]:
        model, self.has_state = self._model(), True
        model.revision += 1
        metrics: dict[str, float] = model.call("step", lr, self._cfg.train.max_grad_norm)[0]
        return metrics

    def state_dict(self) -> dict[str, Any]:
        model = self._model()
        state: dict[str, Any] = model.call("optimizer_state")[0]
        for index, moments in state["moments"].items():
            moments |= {key: ShardedTensor(model, (index, key), each) for key, each in moments.items() if key != "step"}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model().load_optimizer(state)
        self.has_state = bool(state["moments"])


def _shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Size]:
    # Earlier checkpoints hold the critic's bias as a scalar.
    return {name: each.shape or torch.Size([1]) for name, each in tensors.items()}
