"""Messages between the processes of a run, through one Ray actor."""

import asyncio
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from ding_llm.cluster.connection import on_this_node

_EVENT, _GONE = "event", "gone"
_SEND_TIMEOUT_S = 600


class Hub:
    """Holds each node's messages until it fetches them."""

    def __init__(self) -> None:
        self._boxes: dict[int, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def send(self, nodes: list[int], message: Any) -> None:
        for node in nodes:
            self._boxes[node].put_nowait(message)

    async def receive(self, node: int) -> Any:
        return await self._boxes[node].get()


def start_hub(ray: Any) -> Any:
    """On this node, so that losing another one does not take it along."""
    return ray.remote(num_cpus=0, scheduling_strategy=on_this_node(ray))(Hub).remote()


def post(hub: Any, nodes: Iterable[int], sender: int, channel: str, payload: Any, replaces: bool = False) -> None:
    """With `replaces`, it takes the place of those on its channel that have not been read."""
    import ray

    # Waiting keeps a sender's messages in order.
    ray.get(hub.send.remote(list(nodes), (sender, channel, payload, replaces)), timeout=_SEND_TIMEOUT_S)


class Link:
    """A node's end. Messages wait in their channel until they are taken; events are passed on at once."""

    def __init__(self, hub: Any, node: int, peers: Iterable[int] = (), attached: int = 0) -> None:
        self.peers = set(peers)
        self.attached = attached
        """How many of the peers this node has attached itself to."""
        self._on_event: Callable[[str, Any], None] | None = None
        self._finished_early = False
        self._hub, self._node = hub, node
        self._gone: set[int] = set()
        self._channels: dict[str, deque[Any]] = defaultdict(deque)
        self._arrived = threading.Condition()
        self._error: Exception | None = None
        threading.Thread(target=self._listen, name="ding-mail", daemon=True).start()

    @property
    def alone(self) -> bool:
        """Whether all peers have ended."""
        return self.peers <= self._gone

    def listen(self, on_event: Callable[[str, Any], None]) -> bool:
        """Returns whether a peer had finished before this node's first task began."""
        with self._arrived:
            early, self._on_event, self._finished_early = self._finished_early, on_event, False
        return early

    def send(self, channel: str, payload: Any, replaces: bool = False) -> None:
        post(self._hub, self.peers - self._gone, self._node, channel, payload, replaces)

    def emit(self, event: str, payload: Any) -> None:
        self.send(_EVENT, (event, payload))

    def leave(self) -> None:
        self.send(_GONE, None)

    def take(self, channel: str, timeout: float = 0, give_up: Callable[[], bool] = bool) -> list[Any]:
        """All that waits in a channel. If nothing does, wait until `timeout`, `give_up()`, or the last peer's end."""
        deadline = time.monotonic() + timeout
        with self._arrived:
            while (
                not (self._channels[channel] or self.alone or give_up()) and (left := deadline - time.monotonic()) > 0
            ):
                if self._error:
                    raise ConnectionError("The link to the other processes has broken.") from self._error
                self._arrived.wait(min(left, 0.05))
            return list(self._channels.pop(channel, ()))

    def _listen(self) -> None:
        import ray

        try:
            while True:
                sender, channel, payload, replaces = ray.get(self._hub.receive.remote(self._node))
                with self._arrived:
                    if channel == _EVENT and self._on_event:
                        self._on_event(*payload)
                    elif channel == _EVENT:
                        self._finished_early |= payload[0] == "finish"
                    elif channel == _GONE:
                        self._gone.add(sender)
                    elif replaces:
                        self._channels[channel] = deque([payload])
                    else:
                        self._channels[channel].append(payload)
                    self._arrived.notify_all()
        except Exception as error:
            self._error = error
