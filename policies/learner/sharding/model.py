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
from ding_llm._core.signals import commit
from ding_llm.config import Config
from ding_llm.errors import InputError
from ding_llm.model.architecture import is_within, with_wrapper_names
from ding_llm.model.language_model import PerToken
from ding_llm.model.rows import Row
from ding_llm.model.weight_stream import by_layer, shapes_of
from ding_llm.policies.learner.models import Role
from ding_llm.policies.learner.sizes import Sizes
from ding_llm.storage.codec import ShardedTensor, gathered
from ding_llm.storage.stored_tensor import StoredTensor

from .shard import Key, Layout
from .team import team_for

_FIX = "Use the `model`, `lora` and `critic` keys of its run."


class ShardedModel:
    """A `Runner`, and the owner of its `ShardedTensor`s. Its shards are freed with it."""

    def __init__(self, cfg: Config, role: Role, device: torch.device, sizes: Sizes) -> None:
        self.team = team_for(cfg, device)
        self.device = device
        self.ranks = cfg.distributed.learners
        self.number = self.team.add()
        self._at_start = False
        self.release = weakref.finalize(self, self.team.drop, self.number)
        self.release.atexit = False
        self.revision = 0
        """Counts the changes to its weights."""
        # A parcel carries the folder that relative paths start in.
        parcel = pack(_config_for_ranks(cfg), "The config", "Keep it to plain data.")
        try:
            self.layout: Layout = self.team.call(None, "load", self.number, role, parcel, sizes, alone=True)[0]
        except BaseException:
            self.release()
            raise
        self.config = self.layout.config
        self.precision = self.layout.precision
        self.shares_prefixes = self.layout.shares_prefixes
        self.gpu_parts = self.layout.gpu_parts
        self.balance_coef = self.layout.balance_coef
        self.microbatch_tokens = sizes.tokens_per_microbatch
        logger.info("The %s is sharded over %d ranks.", role, self.ranks)

    @property
    def is_lost(self) -> bool:
        """Whether its shards are gone, so that any call is refused."""
        return bool(self.team.ended) or not self.release.alive

    def call(self, method: str, *common: Any, per_rank: Sequence[Any] | None = None, alone: bool = False) -> list[Any]:
        """Call a method of each rank's `Shard`, as `Team.call` does."""
        if not self.release.alive:
            raise InputError("This state belongs to a policy that has been closed. Save it before close().")
        return self.team.call(self.number, method, *common, per_rank=per_rank, alone=alone)

    def run(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> tuple[Tensor, ...]:
        return self._forward(fn, shares, traces=False)

    @contextmanager
    def run_with_grad(self, fn: PerToken, shares: Sequence[Sequence[Row]]) -> Iterator[tuple[Tensor, ...]]:
        outputs = tuple(output.requires_grad_() for output in self._forward(fn, shares, traces=True))
        yield outputs
        ends = np.cumsum([sum(len(row.actions) for row in rows) for rows in self._rows_per_rank(shares)])[:-1]
        gradients = [
            [None] * self.ranks if output.grad is None else np.split(output.grad.cpu().numpy(), ends)
            for output in outputs
        ]
        self.call("backward", per_rank=list(zip(*gradients, strict=True)))

    @contextmanager
    def as_at_start(self) -> Iterator[None]:
        """In this block, `run` uses the adapter as it was loaded."""
        self._at_start = True
        try:
            yield
        finally:
            self._at_start = False

    def resize(self, sizes: Sizes) -> None:
        self.microbatch_tokens = sizes.tokens_per_microbatch
        self.call("set_checkpointing", sizes.activation_checkpointing)

    def state_dict(self) -> dict[str, Any]:
        shapes = self.layout.shapes
        return {
            name: ShardedTensor(self, entry, shapes[entry]) if isinstance(entry, str) else entry
            for name, entry in self.layout.state.items()
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        state = with_wrapper_names(state, self.layout.state)
        # A checkpoint of the text model alone leaves the towers as they are.
        towers = self.layout.towers
        own = {name: entry for name, entry in self.state_dict().items() if name in state or not is_within(name, towers)}
        if _shapes(state) != _shapes(own):
            raise InputError(f"The checkpoint holds other weights than this model. {_FIX}")
        self.revision += 1
        self._load(self._by_first_names(state))

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Load any parameters or buffers."""
        known = _shapes(self.state_dict()) | self.layout.shapes
        for name, shape in _shapes(weights).items():
            if known.get(name) != shape:
                raise InputError(f"This model has no weight {name} of shape {list(shape)}. {_FIX}")
        self.revision += 1
        for layer in by_layer(weights):
            self._load(self._by_first_names(layer))
            del layer

    def fetch(self, keys: Sequence[Key], dtype: torch.dtype | None = None) -> list[Tensor]:
        """Whole copies on rank 0's device. Each rank casts its rows before it sends them."""
        whole: list[Tensor] = self.call("gather", keys, dtype)[0]
        return whole

    def gather(self, keys: Sequence[Key]) -> list[Tensor]:
        return [tensor.cpu() for tensor in self.fetch(keys)]

    def write(self, prefix: Path, keys: Mapping[str, Key]) -> list[Path]:
        files = [prefix.with_name(f"{prefix.name}-rank{rank}.safetensors") for rank in range(self.ranks)]
        self.call("write", keys, per_rank=files, alone=True)
        return files

    def load_optimizer(self, state: Mapping[str, Any]) -> None:
        shapes = self.call("moment_shapes")[0]
        own = self.call("optimizer_state")[0]
        if state.get("name", "AdamW") != own["name"]:  # The ranks then begin without it.
            state = {**state, "moments": {}}
        elif state.get("shapes", own["shapes"]) != own["shapes"]:
            raise InputError(f"The checkpoint's optimizer trained other weights than this model does. {_FIX}")
        outline = {}
        values: dict[Key, Any] = {}
        for index, moments in state["moments"].items():
            given = set(_shapes({name: moment for name, moment in moments.items() if name != "step"}).values())
            if index >= len(shapes) or given != {shapes[index]}:
                raise InputError(f"The checkpoint's optimizer trained other weights than this model does. {_FIX}")
            outline[index] = {name: moment.cpu() if name == "step" else None for name, moment in moments.items()}
            values |= {(index, name): moment for name, moment in moments.items() if name != "step"}
        self.call("load_optimizer", gathered({**state, "moments": outline, "other_moments": []}))
        self._load(values)

    def _by_first_names(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """The ranks know a tied parameter only by the first of its names."""
        first_names = {name: entry for name, entry in self.layout.state.items() if isinstance(entry, str)}
        return {first_names.get(name, name): values for name, values in weights.items()}

    def _load(self, tensors: Mapping[Any, Any]) -> None:
        """Each rank reads its own rows of those that lie in files. Rank 0 hands out the others."""
        stored, in_memory = {}, {}
        for key, tensor in tensors.items():
            if isinstance(key, str) and key not in self.layout.shapes:
                self.call("load_buffer", key, gathered(tensor).cpu())
            elif isinstance(tensor, StoredTensor):
                stored[key] = tensor
            elif isinstance(tensor, ShardedTensor):
                self._scatter({key: tensor.whole()})
            else:
                in_memory[key] = tensor
        if in_memory:
            self._scatter(in_memory)
        if stored:
            self.call("read", stored, alone=True)

    def _scatter(self, tensors: Mapping[Key, Tensor]) -> None:
        self.call("scatter", per_rank=[tensors] + [dict.fromkeys(tensors)] * (self.ranks - 1))

    def _forward(self, fn: PerToken, shares: Sequence[Sequence[Row]], traces: bool) -> tuple[Tensor, ...]:
        results = self.call("forward", fn, traces, self._at_start, per_rank=self._rows_per_rank(shares))
        return tuple(torch.as_tensor(np.concatenate(parts), device=self.device) for parts in zip(*results, strict=True))

    def _rows_per_rank(self, shares: Sequence[Sequence[Row]]) -> list[Sequence[Row]]:
        """One share for each rank. If there are too few, rank 0 goes without: it has the least memory to spare."""
        idle: list[Sequence[Row]] = [[]] * (self.ranks - len(shares))
        return [*idle, *shares]


class ShardedOptimizer:
    """A `Stepper` for whichever model `model` gives."""

    def __init__(self, cfg: Config, model: Callable[[], ShardedModel]) -> None:
        self._cfg = cfg
        self._model = model
        self.has_state = False

    def zero_grad(self) -> None:
        self._model().call("zero_grad")

    def step(self, lr: float) -> dict[str, float]:
        commit()  # The step can no longer be undone. In one process, the optimizer's own step says so.
        model = self._model()
        self.has_state = True
        model.revision += 1
        metrics: dict[str, float] = model.call("step", lr, self._cfg.train.max_grad_norm)[0]
        return metrics

    def state_dict(self) -> dict[str, Any]:
        model = self._model()
        state: dict[str, Any] = model.call("optimizer_state")[0]
        for index, moments in state["moments"].items():
            for name in moments.keys() - {"step"}:
                moments[name] = ShardedTensor(model, (index, name), moments[name])
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._model().load_optimizer(state)
        self.has_state = bool(state["moments"])


def _config_for_ranks(cfg: Config) -> Config:
    """Only the keys that a rank needs. The others may name code that is registered only in this process."""
    keys = cfg.model_dump(include={"model", "lora", "train", "critic", "seed"})
    keys["algorithm"] = {"teacher_path": cfg.algorithm.teacher_path}
    keys["data"] = {"image_processor_kwargs": cfg.data.image_processor_kwargs}
    keys["distributed"] = {"learners": cfg.distributed.learners}
    return Config(**keys)


def _shapes(tensors: Mapping[str, Any]) -> dict[str, torch.Size]:
    # Earlier checkpoints hold the critic's bias as a scalar.
    return {name: shape or torch.Size([1]) for name, shape in shapes_of(tensors).items()}
