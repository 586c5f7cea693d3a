"""The ranks' process group, and whole tensors on their way from and to rank 0."""

import math
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from ding_llm.cluster.rendezvous import Rendezvous


def join(rendezvous: Rendezvous, rank: int, device: torch.device) -> None:
    """Join torch's default process group. The environment is left as it was found."""
    excepthook = sys.excepthook
    try:
        with rendezvous.connecting():
            dist.init_process_group(
                rendezvous.backend,
                timeout=rendezvous.backend_timeout,
                world_size=rendezvous.size,
                rank=rank,
                store=rendezvous.store(),
                device_id=device if rendezvous.backend == "nccl" else None,
            )
    finally:
        sys.excepthook = excepthook  # torch would put the rank before each line of every traceback.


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
