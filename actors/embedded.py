"""Runs the actors as plain objects in this process, with no Ray."""

import os
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from byways.actors.substrate import Pulse, Spot
from byways.cluster.errors import ProcessLostError
from byways.programs.runtime import ram

_NODE = "embedded"


class EmbeddedHandle:
    """Calls an object's methods on the caller's own thread."""

    def __init__(self, name: str, actor: Any) -> None:
        self.name = name
        self.actor = actor
        self._is_dead = False

    def tell(self, method: str, *arguments: Any) -> None:
        if not self._is_dead:
            getattr(self.actor, method)(*arguments)

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()
        try:
            if self._is_dead:
                raise ProcessLostError(f"the process of {self.name} was lost")
            answer.set_result(getattr(self.actor, method)(*arguments))
        except Exception as error:
            answer.set_exception(error)
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        return self.ask(method, *arguments).result()

    def prefer_latency(self) -> None:
        """Nothing is quicker than a plain call."""

    def has_missed_calls(self) -> bool:
        return False

    def kill(self) -> None:
        if not self._is_dead:
            self._is_dead = True
            self.actor.stop()


class Embedded:
    """The substrate of `--embedded`."""

    def start(self, actor: type, name: str, *arguments: Any, spot: Spot = None) -> EmbeddedHandle:
        return EmbeddedHandle(name, actor(self, *arguments))

    def reserve(self, nodes: Sequence[str], name: str, timeout_wall_seconds: float) -> list[Spot]:
        return [None] * len(nodes)

    def nodes(self) -> list[str]:
        return [_NODE]

    def pulse(self) -> Pulse:
        return Pulse(node=_NODE, node_ram_bytes=ram.total_bytes(), pid=os.getpid())
