"""Where Ray puts actors, and how many cores each of them may use."""

import math
import os
from typing import Any

from ding_llm.errors import InputError


def check_gpus(ray: Any, needed: float, on_one_node: float = 0) -> None:
    """Refuse a run that needs more GPUs than the cluster has. Ray would wait for them for ever."""
    available = ray.cluster_resources().get("GPU", 0)
    if needed > available:
        raise InputError(
            f"The run needs {needed:g} GPUs, and Ray has {available:g}. Use fewer processes, or shares of a GPU."
        )
    largest = max(node["Resources"].get("GPU", 0) for node in _living_nodes(ray))
    if on_one_node > largest:
        raise InputError(
            f"One engine needs {on_one_node:g} GPUs of one machine, and none has more than {largest:g}. "
            "Lower vllm.tensor_parallel_size or distributed.gpus_per_collector."
        )


def address_among_machines(ray: Any) -> str | None:
    """This machine's address, or None if the cluster has no other machine."""
    if len({node["NodeManagerAddress"] for node in _living_nodes(ray)}) == 1:
        return None
    return str(ray.util.get_node_ip_address())


def on_this_node(ray: Any) -> Any:
    """The scheduling strategy that keeps an actor on the caller's node."""
    node_id = ray.get_runtime_context().get_node_id()
    return ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node_id, soft=False)


def spread_actor_class(ray: Any, cls: type, gpus: float) -> Any:
    """`cls` as an actor class whose instances go to the nodes in turn.

    It asks for a sliver of a CPU, because Ray places an actor that asks for nothing at random.
    """
    return ray.remote(num_cpus=0.01, num_gpus=gpus, scheduling_strategy="SPREAD")(cls)


def processes_per_node(ray: Any, processes: int) -> int:
    """The most that one node gets, when `processes` are spread over the cluster."""
    return math.ceil(processes / len(_living_nodes(ray)))


def cores_per_process(processes: int) -> int:
    """This machine's cores, divided among `processes`. More threads than cores would slow them all down many times."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(cores // processes, 1)


def _living_nodes(ray: Any) -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]
