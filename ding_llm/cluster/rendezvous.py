"""How the processes of a torch.distributed group find each other."""

import os
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from .connection import environment

# All processes are up when they begin to meet.
_MEETING_TIMEOUT = timedelta(seconds=120)


class Rendezvous(NamedTuple):
    """They meet on one machine through a file, or else at a port of rank 0."""

    size: int
    backend: str
    timeout_s: float
    address: str | tuple[str, int]

    @property
    def backend_timeout(self) -> timedelta:
        """Longer than `timeout_s`, so that the caller's own deadline comes first."""
        return timedelta(seconds=self.timeout_s) + _MEETING_TIMEOUT

    def store(self) -> dist.Store:
        if isinstance(self.address, str):
            store = dist.FileStore(self.address)
            store.set_timeout(_MEETING_TIMEOUT)
            return store
        return dist.TCPStore(*self.address, timeout=_MEETING_TIMEOUT)

    def connecting(self) -> AbstractContextManager[None]:
        """The environment in which to connect. Variables that the user has set stay."""
        # NCCL's watchdog would abort the process at a fault, before its cause is known.
        wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0"}
        if isinstance(self.address, str):
            loopback = "lo0" if sys.platform == "darwin" else "lo"
            wanted |= {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback}
        return environment({name: value for name, value in wanted.items() if name not in os.environ})


def gpu_of(device: torch.device) -> str | None:
    """A name for the GPU that is the same in every process."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def gpu_indices(names: Iterable[str | None]) -> list[int]:
    """This process's index of each GPU that `gpu_of` has named, once. Those that it cannot see are left out."""
    visible = {gpu_of(torch.device("cuda", index)): index for index in range(torch.cuda.device_count())}
    return [visible[name] for name in dict.fromkeys(names) if name in visible]


@contextmanager
def store_file() -> Iterator[str]:
    """A file to meet through. It has no folder of its own: a store that ends as its folder goes aborts the process."""
    with tempfile.NamedTemporaryFile(prefix="ding-llm-store-") as file:
        yield file.name


def listen(host: str) -> dist.TCPStore:
    """A store on this address alone. By itself, torch would listen on all."""
    server = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    port = server.getsockname()[1]
    return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=server.detach())
