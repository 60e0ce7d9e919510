"""What actors need of whatever runs them: Ray, or for an embedded fleet one plain process."""

from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Protocol

Spot = Any  # where an actor can be started

# At Python's default, imports and queued tasks make it scan every module again and again.
GC_THRESHOLD = 20_000


@dataclass(frozen=True)
class Pulse:
    """An actor's answer to a heartbeat."""

    node: str
    node_ram_bytes: int
    pid: int


class Handle(Protocol):
    """Reaches one actor. It can be passed to others."""

    name: str  # for messages, such as "host 0 of slice 1"

    def tell(self, method: str, *arguments: Any) -> None:
        """Calls a method that never waits. One caller's calls arrive in order."""

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls a method beside the others. If the actor dies, that is a `ProcessLostError`."""

    def call(self, method: str, *arguments: Any) -> Any:
        """Like `ask`, but waits for the answer, and is quicker. Only one thread may use it."""

    def prefer_latency(self) -> None:
        """Asks, before any `tell`, for the quickest way to carry many small calls."""

    def has_missed_calls(self) -> bool:
        """Whether something that was told through this handle will never arrive."""

    def kill(self) -> None: ...


class Substrate(Protocol):
    """Starts actors, and says where they can be."""

    def start(self, actor: type, name: str, *arguments: Any, spot: Spot = None) -> Handle:
        """With no `spot`, it starts on this node."""

    def reserve(self, nodes: Sequence[str], name: str, timeout_wall_seconds: float) -> list[Spot]:
        """A spot on each of `nodes`, for the hosts of the slice with this name."""

    def nodes(self) -> list[str]:
        """Those that may take hosts, with this one first."""

    def pulse(self) -> Pulse:
        """Of this process."""
