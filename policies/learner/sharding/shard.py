"""One rank's part of one model. Every rank gets the same calls in the same order."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from ding_llm._core.log_files import sync
from ding_llm.config import Config
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError
from ding_llm.model.architecture import tower_names
from ding_llm.model.language_model import PerToken
from ding_llm.model.probe import trial_tokens
from ding_llm.model.rows import Row
from ding_llm.model.tensor_files import write_tensors
from ding_llm.policies.learner.models import Role, has_frozen_weights
from ding_llm.policies.learner.optimizer import Optimizer
from ding_llm.policies.learner.sizes import Sizes
from ding_llm.storage.stored_tensor import StoredTensor

from . import group
from .group import local
from .loading import load_sharded

# A parameter's name, or its number in the optimizer and the name of a moment.
Key: TypeAlias = str | tuple[int, str]
_SHARE = "Put `out` in a folder that all machines share."


class Layout(NamedTuple):
    """What rank 0 knows of a sharded model."""

    config: Any
    precision: torch.dtype
    shares_prefixes: bool
    gpu_parts: dict[str, str]
    balance_coef: float | None
    has_frozen_weights: bool
    towers: list[str]
    shapes: dict[str, torch.Size]
    """The shape of each parameter. A tied one goes by the first of its names."""
    trained: list[str]
    state: dict[str, str | Tensor]
    """The weights of a checkpoint: for each name, the first name of a parameter, or rank 0's buffer."""


class Shard:
    def __init__(self, cfg: Config, sizes: Sizes, role: Role, device: torch.device, mesh: DeviceMesh) -> None:
        self._root: Any
        model, self._root, adapter = load_sharded(cfg, sizes, role, device, mesh)
        self._model = model
        self._module: nn.Module = self._root.module
        tokens = trial_tokens(model)
        self._filler = [Row(tokens, np.array([len(tokens) - 1]))]
        self._hooks = ExitStack()
        if model.routers and model.routers.train:  # A compiled layer needs the same hooks when it is run again.
            self._hooks.enter_context(model.routers.hooked())
        self._parameters: dict[str, Any] = dict(self._module.named_parameters())
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self._optimizer = _ShardOptimizer(cfg.train, list(trained.values())) if trained else None
        self._start = {name: local(weight).clone() for name, weight in trained.items()} if adapter else {}
        self._traced: tuple[Tensor, ...] | None = None

        names = {id(parameter): name for name, parameter in self._parameters.items()}
        state = trained if adapter or role == "critic" else self._module.state_dict(keep_vars=True)
        self.layout = Layout(
            model.config,
            model.precision,
            model.shares_prefixes,
            model.gpu_parts,
            model.balance_coef,
            has_frozen_weights(model),
            [] if role == "critic" else tower_names(model.module),
            {name: parameter.shape for name, parameter in self._parameters.items()},
            list(trained),
            {name: names.get(id(tensor), tensor) for name, tensor in state.items()},
        )

    def forward(self, rows: Sequence[Row], fn: PerToken, traces: bool, at_start: bool) -> list[np.ndarray]:
        """`fn` of the rows. A rank without any runs a filler, as the others need its weights layer by layer."""
        self._end_open_pass()
        rows = [row._replace(tokens=row.tokens.copy()) for row in rows]  # Ray's are read-only, of which torch warns.
        with torch.set_grad_enabled(traces), self._as_at_start() if at_start else nullcontext():
            values = self._root(lambda: fn(self._model, rows or self._filler))
            if not rows:
                values = tuple(value[:0] for value in values)
        if traces:
            self._traced = values
        else:
            self._root.reshard()  # FSDP keeps these weights whole for a backward pass, and they would go stale.
        return [value.detach().float().cpu().numpy() for value in values]

    def backward(self, gradients: Sequence[np.ndarray | None]) -> None:
        """Add the sum of all ranks' gradients to the shards."""
        assert self._traced is not None
        values = self._traced
        self._traced = None
        pairs = [
            (value, value.new_tensor(gradient))
            for value, gradient in zip(values, gradients, strict=False)
            if gradient is not None
        ]
        if not pairs:  # FSDP still needs its backward pass.
            pairs = [(values[0], torch.zeros_like(values[0]))]
        outputs, grads = zip(*pairs, strict=True)
        torch.autograd.backward(outputs, grads)

    def zero_grad(self) -> None:
        self._end_open_pass()
        if self._optimizer:
            self._optimizer.zero_grad()

    def step(self, lr: float, max_grad_norm: float | None) -> dict[str, float]:
        self._stepper.max_grad_norm = max_grad_norm
        return self._stepper.step(lr)

    def optimizer_state(self) -> dict[str, Any] | None:
        """On rank 0, the optimizer's state, with the shape of each whole moment in its place."""
        if dist.get_rank():
            return None
        state = self._stepper.state_dict()
        moments = {
            index: {key: value.cpu() if key == "step" else self._stepper.shape(index) for key, value in saved.items()}
            for index, saved in state["moments"].items()
        }
        return state | {"moments": moments}

    def moment_shapes(self) -> list[torch.Size]:
        return [self._stepper.shape(index) for index in range(len(self.layout.trained))]

    def load_optimizer(self, state: dict[str, Any]) -> None:
        """Load the optimizer's state, but for the values of its moments. `read` or `scatter` brings those."""
        self._stepper.load_state_dict(state)

    def read(self, tensors: Mapping[Key, StoredTensor]) -> None:
        """Read this rank's rows of parameters and moments from a checkpoint."""
        self._end_open_pass()
        for key, tensor in tensors.items():
            rows, shape = self._rows(key)
            try:
                tensor.read_into(rows, group.own_rows(shape).start)
            except FileNotFoundError as error:
                raise InputError(f"Rank {dist.get_rank()} cannot see {error.filename}. {_SHARE}") from None

    def scatter(self, tensors: Mapping[Key, Tensor | None]) -> None:
        """Load parameters and moments, whose values only rank 0 is given."""
        self._end_open_pass()
        for key, whole in tensors.items():
            rows, shape = self._rows(key)
            rows.copy_(group.scatter(whole, shape, rows))

    def load_buffer(self, name: str, values: Tensor) -> None:
        self._module.get_buffer(name).copy_(values)

    def set_checkpointing(self, is_on: bool) -> None:
        self._end_open_pass()
        self._model.mode.checkpointed = False
        if is_on and self._optimizer and self._model.layers():
            self._model.checkpoint_layers()

    @torch.no_grad()
    def gather(self, keys: Sequence[Key], dtype: torch.dtype | None) -> list[Tensor | None]:
        """On rank 0, the whole tensors."""
        return [group.gather(rows.to(dtype), shape) for rows, shape in map(self._rows, keys)]

    def write(self, file: Path, keys: Mapping[str, Key]) -> None:
        if not file.parent.is_dir():
            raise InputError(f"Rank {dist.get_rank()} cannot see {file.parent}. {_SHARE}")
        tensors = {name: self._rows(key)[0] for name, key in keys.items()}
        write_tensors(tensors, tensors.items(), file)
        sync(file)

    def free(self) -> None:
        """Free the weights and moments now. Objects that refer to each other would wait for the garbage collector."""
        if self._optimizer:
            self._optimizer.free()
        for parameter in self._parameters.values():
            parameter.grad = None
            local(parameter).untyped_storage().resize_(0)

    @property
    def _stepper(self) -> "_ShardOptimizer":
        assert self._optimizer is not None
        return self._optimizer

    def _rows(self, key: Key) -> tuple[Tensor, torch.Size]:
        """This rank's rows of a tensor, and the shape of the whole."""
        if isinstance(key, str):
            return local(self._parameters[key]), self._parameters[key].shape
        return self._stepper.moment(*key), self._stepper.shape(key[0])

    def _end_open_pass(self) -> None:
        """End a pass whose loss raised or was interrupted, with no gradient. FSDP is then ready for the next."""
        if self._traced is not None:
            self.backward([])

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        weights = {name: local(self._parameters[name]) for name in self._start}
        current = {name: weight.clone() for name, weight in weights.items()}
        for name, weight in weights.items():
            weight.copy_(self._start[name])
        yield
        for name, weight in weights.items():
            weight.copy_(current[name])


class _ShardOptimizer(Optimizer):
    """AdamW and SGD work number by number, so they step a rank's rows as plain tensors. Only the norm needs all."""

    def __init__(self, cfg: TrainConfig, parameters: list[DTensor]) -> None:
        self._whole: dict[Tensor, DTensor] = {nn.Parameter(local(whole)): whole for whole in parameters}
        super().__init__(cfg, self._whole)  # type: ignore[arg-type]
        self.max_grad_norm = cfg.max_grad_norm
        """Sent along with each step, as the user may change it between steps."""

    def zero_grad(self) -> None:
        for rows, whole in self._whole.items():
            rows.grad = whole.grad = None

    def step(self, lr: float) -> dict[str, float]:
        for rows, whole in self._whole.items():
            rows.grad = torch.zeros_like(rows) if whole.grad is None else local(whole.grad)
        metrics = super().step(lr)
        self.zero_grad()  # The sampler can use the memory.
        return metrics

    def free(self) -> None:
        self._optimizers[0].state.clear()

    def shape(self, index: int) -> torch.Size:
        return self._whole_shape(self._state_order[index])

    def moment(self, index: int, name: str) -> Tensor:
        moment: Tensor = self._optimizers[0].state[self._state_order[index]][name]
        return moment

    def _norm(self) -> Tensor:
        total = super()._norm().double().square()
        dist.all_reduce(total)
        return total.sqrt().float()

    def _max_grad_norm(self) -> float | None:
        return self.max_grad_norm

    def _whole_shape(self, parameter: Tensor) -> torch.Size:
        return self._whole[parameter].shape

    def _restore_moment(self, name: str, moment: Tensor, parameter: Tensor) -> Tensor:
        """Room for the moment. One that exists stays as it is, as the state to be loaded may refer to it."""
        own: dict[str, Tensor] = self._optimizers[0].state.get(parameter, {})
        return own[name] if name in own else torch.zeros_like(parameter)
