"""An update of a whole model. The learner announces it through the hub, and then broadcasts one layer after another."""

import itertools
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from ding_llm.cluster.rendezvous import Rendezvous, gpu_of, listen, store_file
from ding_llm.model.packed_layer import PackedLayer, packed_layers
from ding_llm.model.weight_stream import LazyWeights, by_layer_for_engine

from . import WEIGHTS
from .broadcast import Group, finish, plan_groups
from .link import Hub, Message

LEARNER_NODE = 0
_CLOSE_TIMEOUT_S = 10


class Update(NamedTuple):
    """Tells a worker what is about to come, and through which group. None in its place closes the worker's group."""

    version: int
    layers: list[PackedLayer]
    rendezvous: Rendezvous
    group: str
    nodes: list[int]
    """The group's workers, from rank 1 on."""


class UpdateSender:
    """The learner's side. It keeps its groups for as long as it sends to the same workers."""

    def __init__(self, hub: Hub, device: torch.device, host: str | None, timeout_s: float) -> None:
        """`host` is this machine's address, if workers may be on others."""
        self._hub = hub
        self._device = device
        self._timeout_s = timeout_s
        self._numbers = itertools.count()
        self._groups: list[tuple[Group, Rendezvous, list[int]]] = []
        self._closing: list[Future[None]] = []
        self._resources = ExitStack()
        self._address: str | tuple[str, int]
        if host is None:
            self._address = self._resources.enter_context(store_file())
        else:
            self._store = listen(host)
            self._resources.callback(delattr, self, "_store")
            self._address = host, self._store.port

    def send(
        self,
        version: int,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        gpus: Mapping[int, str | None],
        give_up: Callable[[], bool],
    ) -> None:
        """Return once the workers, which `gpus` names with their GPUs, have loaded the weights."""
        layers = packed_layers(weights, dtype)
        try:
            if self._nodes != gpus.keys():
                self._leave_groups()
                self._make_groups(gpus)
            for group, rendezvous, nodes in self._groups:
                update = Update(version, layers, rendezvous, group.name, nodes)
                self._hub.send(nodes, Message(LEARNER_NODE, WEIGHTS, update))
            self._meet(give_up)
            values = by_layer_for_engine(weights, dtype)
            for layer in layers:
                self._broadcast(layer.pack(next(values), self._groups[0][0].device), give_up)
            self._meet(give_up)
        except BaseException:
            self._leave_groups()
            raise

    def close(self) -> None:
        """Call it once the workers have ended."""
        with self._resources:
            wait([*self._closing, *(group.close() for group, _, _ in self._groups)], _CLOSE_TIMEOUT_S)
            self._groups = []

    @property
    def _nodes(self) -> set[int]:
        return {node for _, _, nodes in self._groups for node in nodes}

    def _make_groups(self, gpus: Mapping[int, str | None]) -> None:
        for backend, nodes in plan_groups(gpu_of(self._device), gpus):
            rendezvous = Rendezvous(len(nodes) + 1, backend, self._timeout_s, self._address)
            self._groups.append((Group(rendezvous, str(next(self._numbers)), 0, self._device), rendezvous, nodes))

    def _leave_groups(self) -> None:
        nodes = self._nodes
        if not nodes:
            return
        self._closing += [group.close() for group, _, _ in self._groups]
        self._groups = []
        self._hub.send(nodes, Message(LEARNER_NODE, WEIGHTS, None))

    def _meet(self, give_up: Callable[[], bool]) -> None:
        for group, _, _ in self._groups:
            finish(group.meet(), give_up, self._timeout_s)

    def _broadcast(self, buffer: Tensor, give_up: Callable[[], bool]) -> None:
        for group, _, _ in self._groups:  # In turn: two NCCL groups at once on one GPU can deadlock.
            finish(group.broadcast(buffer.to(group.device)), give_up, self._timeout_s)


class ArrivingUpdate:
    """A worker's side of one update. Its `weights` arrive while they are read."""

    def __init__(self, update: Update, group: Group) -> None:
        self._update = update
        self._group = group
        self._to_come = deque(update.layers)
        self._layer: dict[str, Tensor] = {}

    def weights(self) -> LazyWeights:
        shapes = {name: shape for layer in self._update.layers for name, shape in layer.shapes.items()}
        return LazyWeights(shapes, self._fetch, once=True)

    def meet(self) -> None:
        """Wait for the others, before the first layer and after the last."""
        self._finish(self._group.meet())

    def skip_rest(self) -> None:
        """Take the layers that have not been read, as the others could not go on without that."""
        while self._to_come:
            self._receive_layer()
        self._layer = {}

    def _fetch(self, names: Sequence[str], dtype: torch.dtype | None) -> list[Tensor]:
        while names[0] not in self._layer:
            if not self._to_come:
                raise RuntimeError(f"The weight {names[0]} has gone by. Read an update once, with by_layer.")
            self._receive_layer()
        return [self._layer.pop(name).to(dtype) for name in names]

    def _receive_layer(self) -> None:
        self._layer = {}
        buffer = self._to_come[0].empty(self._group.device)
        self._finish(self._group.broadcast(buffer))
        self._layer = self._to_come.popleft().views(buffer)

    def _finish(self, operation: Future[None]) -> None:
        finish(operation, lambda: self._group.is_closed, inf)  # The learner closes the group if it takes too long.
