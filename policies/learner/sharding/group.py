"""The ranks' process group, and whole tensors on their way from and to rank 0."""

import math
import os
import socket
import sys
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

# All ranks are up when they begin to meet.
_RENDEZVOUS_TIMEOUT = timedelta(seconds=120)


class Rendezvous(NamedTuple):
    """How the ranks find each other: on one machine through a file, or else at a port of rank 0."""

    size: int
    backend: str
    timeout_s: float
    address: str | tuple[str, int]

    def store(self) -> dist.Store:
        if isinstance(self.address, str):
            store = dist.FileStore(self.address)
            store.set_timeout(_RENDEZVOUS_TIMEOUT)
            return store
        return dist.TCPStore(*self.address, timeout=_RENDEZVOUS_TIMEOUT)


def listen(host: str) -> dist.TCPStore:
    """A store on this address alone. By itself, torch would listen on all."""
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())


def join(rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
    """Join torch's default process group. The environment is left as it was found."""
    # NCCL's watchdog would abort the process at a fault, before its cause is known.
    wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
    if isinstance(rendezvous.address, str):
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        wanted |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
    added = {name: value for name, value in wanted.items() if name not in os.environ}
    excepthook = sys.excepthook
    os.environ.update(added)
    try:
        dist.init_process_group(
            rendezvous.backend,
            timeout=timedelta(seconds=rendezvous.timeout_s)
            + _RENDEZVOUS_TIMEOUT,  # The team's own deadline comes first.
            world_size=rendezvous.size,
            rank=rank,
            store=rendezvous.store(),
            device_id=device if rendezvous.backend == "nccl" else None,
        )
    finally:
        sys.excepthook = excepthook  # torch would put the rank before each line of every traceback.
        for name in added:
            os.environ.pop(name, None)


def abort() -> None:
    """Free a thread that waits in NCCL, which unlike gloo may not notice that a peer is gone."""
    if dist.is_initialized() and dist.get_backend() == "nccl":
        world: Any = dist.group.WORLD
        world.abort()


def gather(rows: Tensor, shape: torch.Size) -> Tensor | None:
    """On rank 0, the whole tensor of which each rank gives its rows."""
    count = _rows_per_rank(shape)
    if len(rows) < count:
        rows = torch.cat([rows, rows.new_zeros(count - len(rows), *shape[1:])])
    whole = rows.new_empty(dist.get_world_size() * count, *shape[1:]) if dist.get_rank() == 0 else None
    dist.gather(rows, None if whole is None else list(whole.split(count)), dst=0)
    return None if whole is None else whole[: shape[0]]


@torch.no_grad()
def scatter(whole: Tensor | None, shape: torch.Size, like: Tensor) -> Tensor:
    """This rank's rows of the tensor that rank 0 gives, with the type and device of `like`."""
    count = _rows_per_rank(shape)
    chunks = None
    if dist.get_rank() == 0:
        assert whole is not None
        padded = like.new_zeros(dist.get_world_size() * count, *shape[1:])
        padded[: shape[0]] = whole
        chunks = list(padded.split(count))
    rows = like.new_empty(count, *shape[1:])
    dist.scatter(rows, chunks, src=0)
    return rows[: len(like)]


def own_rows(shape: torch.Size) -> slice:
    """This rank's rows of a whole tensor."""
    count = _rows_per_rank(shape)
    return slice(dist.get_rank() * count, (dist.get_rank() + 1) * count)


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    """What this rank holds of a parameter, a gradient or a buffer. It is no copy."""
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def _rows_per_rank(shape: torch.Size) -> int:
    """How many rows FSDP deals each rank: the last ranks may get fewer, or none."""
    return math.ceil(shape[0] / dist.get_world_size())
