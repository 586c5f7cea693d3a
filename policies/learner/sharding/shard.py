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
from ding_llm.model.language_model import LanguageModel, PerToken, Row
from ding_llm.model.probe import trial_tokens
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
    adapted: bool
    shapes: dict[str, torch.Size]
    """Of each parameter, by its first name."""
    trained: list[str]
    state: dict[str, str | Tensor]
    """The weights of a checkpoint: for each name, the first name of a parameter, or rank 0's buffer."""


class Shard:
    def __init__(self, cfg: Config, role: Role, device: torch.device, mesh: DeviceMesh) -> None:
        # Through the CPU, as the whole model need not fit the GPU. FSDP moves it a layer at a time.
        model, adapter = Models(cfg, device).load(role, onto=torch.device("cpu"))
        self._cfg, self._model = cfg, model
        self._module = self._model.parts if isinstance(self._model, ValueModel) else model.module
        tokens = trial_tokens(model)
        self._filler = [Row(tokens, np.array([len(tokens) - 1]))]
        self._root = _sharded(self._module, model, mesh)
        self._parameters: dict[str, Any] = dict(self._module.named_parameters())
        trained = {name: each for name, each in self._parameters.items() if each.requires_grad}
        self._optimizer = _ShardOptimizer(cfg.train, list(trained.values())) if trained else None
        self._start = {name: _local(each).clone() for name, each in trained.items()} if adapter else {}
        self._traced: tuple[Tensor, ...] | None = None

        names = {id(each): name for name, each in self._parameters.items()}
        state = trained if adapter or role == "critic" else self._module.state_dict(keep_vars=True)
        self.layout = Layout(
            model.config,
            model.precision,
            model.shares_prefixes,
            model.gpu_parts,
            adapter is not None,
            {name: each.shape for name, each in self._parameters.items()},
            list(trained),
            {name: names.get(id(each), each) for name, each in state.items()},
        )

    def forward(self, rows: Sequence[Row], fn: PerToken, traces: bool, at_start: bool) -> list[np.ndarray]:
        """A rank without rows runs a filler and drops its values, as the others need its weights layer by layer."""
        self._settle()
        rows = [row._replace(tokens=row.tokens.copy()) for row in rows]  # Ray's are read-only, of which torch warns.
        with torch.set_grad_enabled(traces), self._as_at_start() if at_start else nullcontext():
            values = self._root(lambda: fn(self._model, rows or self._filler))
            values = values if rows else tuple(each[:0] for each in values)
        if traces:
            self._traced = values
        else:
            self._root.reshard()  # FSDP keeps these weights whole for a backward pass, and they would go stale.
        return [each.detach().float().cpu().numpy() for each in values]

    def backward(self, slopes: Sequence[np.ndarray | None]) -> None:
        """Add the sum of all ranks' gradients to the shards."""
        assert self._traced is not None
        values, self._traced = self._traced, None
        pairs = [
            (each, each.new_tensor(slope)) for each, slope in zip(values, slopes, strict=False) if slope is not None
        ]
        outputs, grads = zip(*pairs or [(values[0], torch.zeros_like(values[0]))], strict=True)
        torch.autograd.backward(outputs, grads)

    def zero_grad(self) -> None:
        self._settle()
        self._stepper.zero_grad()

    def step(self, lr: float, max_grad_norm: float | None) -> dict[str, float]:
        self._cfg.train.max_grad_norm = max_grad_norm
        return self._stepper.step(lr)

    def optimizer_state(self) -> dict[str, Any] | None:
        """On rank 0, with the shape of each whole moment in its place."""
        if dist.get_rank():
            return None
        state = self._stepper.state_dict()
        moments = {
            index: {key: value.cpu() if key == "step" else self._stepper.shape(index) for key, value in each.items()}
            for index, each in state["moments"].items()
        }
        return state | {"moments": moments}

    def moment_shapes(self) -> list[torch.Size]:
        return [self._stepper.shape(index) for index in range(len(self.layout.trained))]

    def load_optimizer(self, state: dict[str, Any]) -> None:
        """Only rank 0 is given the moments themselves."""
        self._stepper.load_state_dict(state)

    @torch.no_grad()
    def load_weights(self, weights: Mapping[str, Any]) -> None:
        """Only rank 0 is given the values of parameters."""
        self._settle()
        for name, values in weights.items():
            if name in self._parameters:
                rows, shape = self._rows(name)
                rows.copy_(group.scatter(values, shape, rows))
            else:
                self._module.get_buffer(name).copy_(values)

    @torch.no_grad()
    def gather(self, into: Sequence[Tensor] | None, keys: Sequence[Key]) -> list[Tensor]:
        """On rank 0, the whole tensors: on the CPU, or copied into the given ones."""
        results = []
        for place, key in enumerate(keys):
            if (whole := group.gather(*self._rows(key))) is not None:
                results.append(into[place].copy_(whole) if into else whole.cpu())
        return results

    def write(self, file: Path, keys: Mapping[str, Key]) -> None:
        if not file.parent.is_dir():
            raise InputError(
                f"Rank {dist.get_rank()} cannot see {file.parent}. Put `out` in a folder that all machines share."
            )
        save_file({name: self._rows(key)[0] for name, key in keys.items()}, file)
        sync(file)

    def free(self) -> None:
        """FSDP's state and its modules refer to each other, so the memory would wait for the garbage collector."""
        for each in self._parameters.values():
            each.grad = None
            _local(each).untyped_storage().resize_(0)

    @property
    def _stepper(self) -> "_ShardOptimizer":
        assert self._optimizer is not None
        return self._optimizer

    def _rows(self, key: Key) -> tuple[Tensor, torch.Size]:
        """This rank's, and the shape of the whole."""
        if isinstance(key, str):
            return _local(self._parameters[key]), self._parameters[key].shape
        return self._stepper.moment(*key), self._stepper.shape(key[0])

    def _settle(self) -> None:
        """End a pass whose loss raised or was interrupted, with no gradient. FSDP is then ready for the next."""
        if self._traced is not None:
            self.backward([])

    @contextmanager
    def _as_at_start(self) -> Iterator[None]:
        rows = {name: _local(self._parameters[name]) for name in self._start}
        current = {name: each.clone() for name, each in rows.items()}
        for name, each in rows.items():
            each.copy_(self._start[name])
        yield
        for name, each in rows.items():
            each.copy_(current[name])


class _ShardOptimizer(Optimizer):
    """AdamW works number by number, so it steps this rank's rows as plain tensors. Only the norm needs the others."""

    def __init__(self, cfg: TrainConfig, parameters: list[DTensor]) -> None:
        self._whole: dict[Tensor, DTensor] = {nn.Parameter(_local(each)): each for each in parameters}
        super().__init__(cfg, self._whole)  # type: ignore[arg-type]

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
        return self._whole[self._numbered(index)].shape

    def moment(self, index: int, name: str) -> Tensor:
        moment: Tensor = self._adamw.state[self._numbered(index)][name]
        return moment

    def _norm(self) -> Tensor:
        dist.all_reduce(total := super()._norm().double().square())
        return total.sqrt().float()

    def _fitted(self, moment: Tensor, parameter: Tensor) -> Tensor:
        return group.scatter(moment, self._whole[parameter].shape, parameter.detach())


class _Root(nn.Module):
    """The fast paths call a model's body and head apart. Inside this module's call, FSDP keeps both whole."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, call: Callable[[], tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
        return tuple(each.clone() for each in call())  # FSDP warns of views.


def _sharded(module: nn.Module, model: LanguageModel, mesh: DeviceMesh) -> Any:
    for name, parameter in module.named_parameters():
        if not parameter.ndim:
            raise InputError(
                f"FSDP cannot shard the scalar parameter {name} of this model. Set distributed.learners=1."
            )
        parameter.data = parameter.data.contiguous()
    uses = Counter(id(each) for _, each in module.named_parameters(remove_duplicate=False))
    # A layer that shares weights with another stays with the root, as embeddings do.
    layers = [layer for layer in model.layers() if all(uses[id(each)] == 1 for each in layer.parameters())]
    # Gathered in bf16. Autocast's own copies of fp32 weights would stay whole until the backward pass.
    precision = MixedPrecisionPolicy(model.compute_dtype, torch.float32, cast_forward_inputs=False)
    for each in [*reversed(layers), root := _Root(module)]:
        unit: Any = fully_shard(each, mesh=mesh, mp_policy=precision)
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
