"""Carries messages between the processes of a run, through one Ray actor."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ding_llm.cluster.scheduling import on_this_node

_SEND_TIMEOUT_S = 600
_POLL_S = 0.05


class Channel(NamedTuple):
    name: str
    latest_only: bool = False
    """Whether a message replaces those on this channel that have not been read."""


class Message(NamedTuple):
    sender: int
    channel: Channel
    payload: Any


_EVENTS = Channel("events")
_DEPARTURES = Channel("departures")


class _Queues:
    """The hub's actor. It holds each node's messages until that node fetches them."""

    def __init__(self) -> None:
        self._queues: dict[int, asyncio.Queue[Message]] = defaultdict(asyncio.Queue)

    async def put(self, nodes: list[int], message: Message) -> None:
        for node in nodes:
            self._queues[node].put_nowait(message)

    async def get(self, node: int) -> Message:
        return await self._queues[node].get()


class Hub:
    """A handle on the actor through which all messages pass. It can be sent to other processes."""

    def __init__(self, ray: Any) -> None:
        # On this node, so that losing another one does not take it along.
        self._actor = ray.remote(num_cpus=0, scheduling_strategy=on_this_node(ray))(_Queues).remote()

    def send(self, nodes: Iterable[int], message: Message) -> None:
        """Return once the hub has the message, which keeps a sender's messages in order."""
        import ray

        ray.get(self._actor.put.remote(list(nodes), message), timeout=_SEND_TIMEOUT_S)

    def receive(self, node: int) -> Message:
        """Wait for the node's next message."""
        import ray

        message: Message = ray.get(self._actor.get.remote(node))
        return message

    def close(self) -> None:
        import ray

        ray.kill(self._actor)


class Link:
    """One node's connection to the hub. Messages wait in their channel until they are taken; events do not wait."""

    def __init__(self, hub: Hub, node: int, peers: Iterable[int] = (), attached: int = 0) -> None:
        self.peers = set(peers)
        self.attached = attached
        """How many of the peers this node has attached itself to."""
        self.departed: set[int] = set()
        """The peers that have ended."""
        self._hub = hub
        self._node = node
        self._on_event: Callable[[str, Any], None] | None = None
        self._peer_finished_early = False
        self._inbox: dict[Channel, list[Any]] = {}
        self._arrived = threading.Condition()
        self._error: Exception | None = None
        threading.Thread(target=self._receive_forever, name="ding-link", daemon=True).start()

    @property
    def is_alone(self) -> bool:
        """Whether all peers have ended."""
        return self.peers <= self.departed

    def send(self, channel: Channel, payload: Any) -> None:
        """Send to all peers that have not ended."""
        self._hub.send(self.peers - self.departed, Message(self._node, channel, payload))

    def take(self, channel: Channel, timeout: float = 0, give_up: Callable[[], bool] | None = None) -> list[Any]:
        """All that waits in a channel. If nothing does, wait until `timeout`, `give_up()`, or the last peer's end."""
        deadline = time.monotonic() + timeout
        with self._arrived:
            while channel not in self._inbox:
                seconds_left = deadline - time.monotonic()
                if seconds_left <= 0 or self.is_alone or (give_up and give_up()):
                    return []
                if self._error:
                    raise ConnectionError("The link to the other processes has broken.") from self._error
                self._arrived.wait(min(seconds_left, _POLL_S))
            return self._inbox.pop(channel)

    def emit(self, event: str, payload: Any) -> None:
        """Send an event of the task to the peers' tasks."""
        self.send(_EVENTS, (event, payload))

    def listen(self, on_event: Callable[[str, Any], None]) -> bool:
        """Pass the peers' events to `on_event`. Returns whether a peer had finished before the first call of this."""
        with self._arrived:
            self._on_event = on_event
            finished_early = self._peer_finished_early
            self._peer_finished_early = False
        return finished_early

    def leave(self) -> None:
        """Tell the peers that this node has ended, so that none waits for it."""
        self.send(_DEPARTURES, None)

    def _receive_forever(self) -> None:
        try:
            while True:
                message = self._hub.receive(self._node)
                with self._arrived:
                    self._deliver(message)
                    self._arrived.notify_all()
        except Exception as error:
            self._error = error

    def _deliver(self, message: Message) -> None:
        if message.channel == _EVENTS:
            event, payload = message.payload
            if self._on_event:
                self._on_event(event, payload)
            elif event == "finish":
                self._peer_finished_early = True
        elif message.channel == _DEPARTURES:
            self.departed.add(message.sender)
        elif message.channel.latest_only:
            self._inbox[message.channel] = [message.payload]
        else:
            self._inbox.setdefault(message.channel, []).append(message.payload)
