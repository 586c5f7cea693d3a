"""One rank's part of one model. Every rank gets the same calls in the same order."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from ding_llm._core.log_files import sync
from ding_llm.config import Config
from ding_llm.config.schema import TrainConfig
from ding_llm.errors import InputError
from ding_llm.model.architecture import tower_names
from ding_llm.model.language_model import LanguageModel, PerToken
from ding_llm.model.probe import trial_tokens
from ding_llm.model.rows import Row
from ding_llm.policies.learner.critic import ValueModel
from ding_llm.policies.learner.models import Models, Role
from ding_llm.policies.learner.optimizer import Optimizer

from . import group

# A parameter's name, or its number in the optimizer and the name of a moment.
Key: TypeAlias = str | tuple[int, str]


class Layout(NamedTuple):
    """What rank 0 knows of a sharded model."""

    config: Any
    precision: torch.dtype
    shares_prefixes: bool
    gpu_parts: dict[str, str]
    balance_coef: float | None
    adapted: bool
    towers: list[str]
    shapes: dict[str, torch.Size]
    """The shape of each parameter. A tied one goes by the first of its names."""
    trained: list[str]
    state: dict[str, str | Tensor]
    """The weights of a checkpoint: for each name, the first name of a parameter, or rank 0's buffer."""


class Shard:
    def __init__(self, cfg: Config, role: Role, device: torch.device, mesh: DeviceMesh) -> None:
        # Through the CPU, as the whole model need not fit the GPU. FSDP moves it a layer at a time.
        model, adapter = Models(cfg, device).load(role, onto=torch.device("cpu"))
        self._model = model
        self._module = model.parts if isinstance(model, ValueModel) else model.module
        tokens = trial_tokens(model)
        self._filler = [Row(tokens, np.array([len(tokens) - 1]))]
        self._root = _apply_fsdp(self._module, model, mesh)
        self._parameters: dict[str, Any] = dict(self._module.named_parameters())
        trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self._optimizer = _ShardOptimizer(cfg.train, list(trained.values())) if trained else None
        self._start = {name: _local(weight).clone() for name, weight in trained.items()} if adapter else {}
        self._traced: tuple[Tensor, ...] | None = None

        names = {id(parameter): name for name, parameter in self._parameters.items()}
        state = trained if adapter or role == "critic" else self._module.state_dict(keep_vars=True)
        self.layout = Layout(
            model.config,
            model.precision,
            model.shares_prefixes,
            model.gpu_parts,
            model.balance_coef,
            adapter is not None,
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
        self._stepper.zero_grad()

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
        """Load the optimizer's state. Only rank 0 is given the moments themselves."""
        self._stepper.load_state_dict(state)

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Load parameters and buffers. Only rank 0 is given the values of parameters."""
        self._end_open_pass()
        for name, values in weights.items():
            if name in self._parameters:
                rows, shape = self._rows(name)
                rows.copy_(group.scatter(values, shape, rows))
            else:
                self._module.get_buffer(name).copy_(values)

    @torch.no_grad()
    def gather(self, keys: Sequence[Key], dtype: torch.dtype | None) -> list[Tensor | None]:
        """On rank 0, the whole tensors."""
        return [group.gather(rows.to(dtype), shape) for rows, shape in map(self._rows, keys)]

    def write(self, file: Path, keys: Mapping[str, Key]) -> None:
        if not file.parent.is_dir():
            raise InputError(
                f"Rank {dist.get_rank()} cannot see {file.parent}. Put `out` in a folder that all machines share."
            )
        save_file({name: self._rows(key)[0] for name, key in keys.items()}, file)
        sync(file)

    def free(self) -> None:
        """Free the weights now. FSDP's objects refer to each other, and would wait for the garbage collector."""
        for parameter in self._parameters.values():
            parameter.grad = None
            _local(parameter).untyped_storage().resize_(0)

    @property
    def _stepper(self) -> "_ShardOptimizer":
        assert self._optimizer is not None
        return self._optimizer

    def _rows(self, key: Key) -> tuple[Tensor, torch.Size]:
        """This rank's rows of a tensor, and the shape of the whole."""
        if isinstance(key, str):
            return _local(self._parameters[key]), self._parameters[key].shape
        return self._stepper.moment(*key), self._stepper.shape(key[0])

    def _end_open_pass(self) -> None:
        """End a pass whose loss raised or was interrupted, with no gradient. FSDP is then ready for the next."""
        if self._traced is not None:
            self.backward([])

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        weights = {name: _local(self._parameters[name]) for name in self._start}
        current = {name: weight.clone() for name, weight in weights.items()}
        for name, weight in weights.items():
            weight.copy_(self._start[name])
        yield
        for name, weight in weights.items():
            weight.copy_(current[name])


class _ShardOptimizer(Optimizer):
    """AdamW and SGD work number by number, so they step a rank's rows as plain tensors. Only the norm needs all."""

    def __init__(self, cfg: TrainConfig, parameters: list[DTensor]) -> None:
        self._whole: dict[Tensor, DTensor] = {nn.Parameter(_local(whole)): whole for whole in parameters}
        super().__init__(cfg, self._whole)  # type: ignore[arg-type]
        self.max_grad_norm = cfg.max_grad_norm
        """Sent along with each step, as the user may change it between steps."""

    def zero_grad(self) -> None:
        for rows, whole in self._whole.items():
            rows.grad = whole.grad = None

    def step(self, lr: float) -> dict[str, float]:
        for rows, whole in self._whole.items():
            rows.grad = torch.zeros_like(rows) if whole.grad is None else _local(whole.grad)
        metrics = super().step(lr)
        self.zero_grad()  # The sampler can use the memory.
        return metrics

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

    def _restore_moment(self, moment: Tensor, parameter: Tensor) -> Tensor:
        return group.scatter(moment, self._whole[parameter].shape, parameter.detach())


class _Root(nn.Module):
    """The fast paths call a model's body and head apart. Inside this module's call, FSDP keeps both whole."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return tuple(output.clone() for output in call())  # FSDP warns of views.


def _apply_fsdp(module: nn.Module, model: LanguageModel, mesh: DeviceMesh) -> Any:
    """Shard the module layer by layer. Returns the root through which it is called."""
    for name, parameter in module.named_parameters():
        if not parameter.ndim:
            raise InputError(
                f"FSDP cannot shard the scalar parameter {name} of this model. Set distributed.learners=1."
            )
        parameter.data = parameter.data.contiguous()
    uses = Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))
    # A layer that shares weights with another stays with the root, as embeddings do.
    layers = [layer for layer in model.layers() if all(uses[id(weight)] == 1 for weight in layer.parameters())]
    # Gathered in bf16. Autocast's own copies of fp32 weights would stay whole until the backward pass.
    precision = MixedPrecisionPolicy(model.compute_dtype, torch.float32, cast_forward_inputs=False)
    root = _Root(module)
    for part in [*reversed(layers), root]:
        unit: Any = fully_shard(part, mesh=mesh, mp_policy=precision)
        # The loss has its denominators already, so the ranks' gradients add up.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # Such as an expert that only some ranks' tokens chose.
            unit.set_reduce_scatter_unused_params(True, recurse=False)
    return root


def _local(tensor: Any) -> Tensor:
    with torch.no_grad():
        rows: Tensor = tensor.to_local().detach()
    return rows
