"""A real Ray cluster on loopback, and the processes that a run leaves."""

import contextlib
import os
import tempfile
import time
from unittest import mock

import psutil

from ding_llm.cluster.connection import local_only, private_home


@contextlib.contextmanager
def two_nodes():
    """In Ray's books, the head has two GPUs and the other node three. Nothing is connected yet."""
    import ray
    from ray.cluster_utils import Cluster

    with tempfile.TemporaryDirectory() as home, local_only(ray), mock.patch.dict(os.environ, private_home(home)):
        sizes = {"num_cpus": 1, "object_store_memory": 100 << 20}
        cluster = Cluster(initialize_head=True, head_node_args={**sizes, "num_gpus": 2, "include_dashboard": False})
        try:
            cluster.add_node(**sizes, num_gpus=3)
            yield cluster
        finally:
            cluster.shutdown()


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return result


def living(processes):
    def lives(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(lives, processes))
