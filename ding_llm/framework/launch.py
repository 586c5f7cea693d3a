"""Runs one function in several Ray actors, whose tasks can reach each other."""

import os
import traceback
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from ding_llm._core.log import logger
from ding_llm._core.shipping import Parcel, pack
from ding_llm.cluster.connection import Failure, check_gpus, per_node, ray_session, share_of_cores, spread
from ding_llm.errors import InputError, one_of

from .mail import Link, start_hub
from .router import Parallel


def attachments(nodes: Sequence[int], topology: str, attach_to: Sequence[int]) -> dict[int, set[int]]:
    """For each node, those that it attaches itself to. A link carries messages both ways."""
    one_of("topology", topology, ("mesh", "star", "alone"))
    if len(set(nodes)) != len(nodes) or not nodes:
        raise InputError("Each worker needs a node id of its own. Check n_parallel_workers and node_ids.")
    for each in set(attach_to) - set(nodes):
        raise InputError(f"attach_to takes the ids of this runner's nodes, {list(nodes)}, not {each!r}.")
    reach = {"mesh": len(nodes), "star": 1, "alone": 0}[topology]
    return {node: {*nodes[: min(at, reach)], *attach_to} - {node} for at, node in enumerate(nodes)}


class _Node:
    def __init__(self, threads: str | None, sharers: int) -> None:
        os.environ["OMP_NUM_THREADS"] = threads or str(share_of_cores(sharers))  # Ray has made it 1.

    def run(self, parcel: Parcel, link: Callable[[], Link], node: int, labels: set[str], retries: float) -> Any:
        router = Parallel()
        router.is_active, router.node_id, router.labels, router.link = True, node, labels, link()
        while True:
            try:
                result = parcel.open()()
            except Exception as error:
                if (retries := retries - 1) < 0:
                    return Failure.of(error, f"node {node}")
                logger.warning("Node %d failed, and starts again:\n%s", node, traceback.format_exc())
            else:
                router.link.leave()
                return result


def launch(
    main: Callable[[], Any],
    attached: dict[int, set[int]],
    labels: set[str],
    retries: float,
    address: str | None,
    gpus: float,
) -> list[Any]:
    """Each node's result. The first failure or death ends the others."""
    parcel = pack(main, "The function or its arguments", "Make such objects inside the function.")
    with ray_session(address) as ray:
        check_gpus(ray, gpus * len(attached))
        hub, kind = start_hub(ray), spread(ray, _Node, gpus)
        actors, running, results = [hub], {}, {}
        try:
            for node, own in attached.items():
                peers = own | {other for other, theirs in attached.items() if node in theirs}
                actors.append(kind.remote(os.environ.get("OMP_NUM_THREADS"), per_node(ray, len(attached))))
                link = partial(Link, hub, node, peers, len(own))
                running[actors[-1].run.remote(parcel, link, node, labels, retries)] = node
            while running:
                (done,), _ = ray.wait(list(running))
                node = running.pop(done)
                try:
                    results[node] = ray.get(done)
                except ray.exceptions.RayActorError as error:
                    raise RuntimeError(f"Node {node} died, so the others were ended: {error}") from None
                if isinstance(results[node], Failure):
                    raise results[node].error()
        finally:
            for actor in actors:
                ray.kill(actor)
    return [results[node] for node in attached]
