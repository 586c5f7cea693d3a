"""`Parallel.runner`: runs one function in several Ray actors, whose tasks can reach each other."""

import os
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, pack
from ding_llm.cluster.connection import ray_session
from ding_llm.cluster.failure import Failure
from ding_llm.cluster.scheduling import check_gpus, cores_per_process, processes_per_node, spread_actor_class
from ding_llm.errors import InputError, one_of
from ding_llm.framework import Parallel

from .channels.link import Hub, Link


@dataclass
class Launcher:
    """Starts a node for each key of `attachments`."""

    attachments: dict[int, set[int]]
    labels: set[str]
    retries: float
    """How often a node starts `main` again after an exception."""
    address: str | None
    gpus_per_worker: float

    def run(self, main: Callable[[], Any]) -> list[Any]:
        """Run `main` on each node, and return their results. The first failure or death ends the others."""
        parcel = pack(main, "The function or its arguments", "Make such objects inside the function.")
        count = len(self.attachments)
        with ray_session(self.address) as ray:
            check_gpus(ray, self.gpus_per_worker * count)
            actor_class = spread_actor_class(ray, _Node, self.gpus_per_worker)
            hub = Hub(ray)
            actors = []
            running = {}
            try:
                for node, attached_to in self.attachments.items():
                    actor = actor_class.remote(os.environ.get("OMP_NUM_THREADS"), processes_per_node(ray, count))
                    actors.append(actor)
                    link_arguments = hub, node, self._peers_of(node), len(attached_to)
                    running[actor.run.remote(parcel, node, link_arguments, self.labels, self.retries)] = node
                results = _wait_for_all(ray, running)
            finally:
                hub.close()
                for actor in actors:
                    ray.kill(actor)
        return [results[node] for node in self.attachments]

    def _peers_of(self, node: int) -> set[int]:
        """The nodes that it attaches itself to, and those that attach to it. A link carries messages both ways."""
        attached_from = {other for other, targets in self.attachments.items() if node in targets}
        return self.attachments[node] | attached_from


def attachments(nodes: Sequence[int], topology: str, attach_to: Sequence[int]) -> dict[int, set[int]]:
    """For each node, those that it attaches itself to: `attach_to`, and by `topology` all earlier ones or the first."""
    one_of("topology", topology, ("mesh", "star", "alone"))
    if not nodes or len(set(nodes)) != len(nodes):
        raise InputError("Each worker needs a node id of its own. Check n_parallel_workers and node_ids.")
    for target in attach_to:
        if target not in nodes:
            raise InputError(f"attach_to takes the ids of this runner's nodes, {list(nodes)}, not {target!r}.")
    targets = {}
    for index, node in enumerate(nodes):
        by_topology = {"mesh": nodes[:index], "star": nodes[:1], "alone": ()}[topology]
        targets[node] = {*by_topology, *attach_to} - {node}
    return targets


def _wait_for_all(ray: Any, running: dict[Any, int]) -> dict[int, Any]:
    """The result of each node, given the references to them. Raises as soon as one has failed."""
    results = {}
    while running:
        (done,), _ = ray.wait(list(running))
        node = running.pop(done)
        try:
            result = ray.get(done)
        except ray.exceptions.RayActorError as error:
            raise RuntimeError(f"Node {node} died, so the others were ended: {error}") from None
        if isinstance(result, Failure):
            raise result.error()
        results[node] = result
    return results


class _Node:
    """The actor in which `main` runs."""

    def __init__(self, threads: str | None, processes_here: int) -> None:
        os.environ["OMP_NUM_THREADS"] = threads or str(cores_per_process(processes_here))  # Ray has made it 1.

    def run(self, main: Parcel, node: int, link_arguments: tuple[Any, ...], labels: set[str], retries: float) -> Any:
        link = Link(*link_arguments)
        router = Parallel()
        router.is_active = True
        router.node_id = node
        router.labels = labels
        router.link = link
        while True:
            try:
                result = main.open()()
            except Exception as error:
                if retries < 1:
                    return Failure.of(error, f"node {node}")
                retries -= 1
                logger.warning("Node %d failed, and starts again:\n%s", node, traceback.format_exc())
            else:
                link.leave()
                return result
