"""Runs the actors on Ray. No other module of the fleet imports it."""

import gc
import math
import os
import secrets
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from functools import cache
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from byways.actors import local_channel
from byways.actors.substrate import GC_THRESHOLD, Pulse, Spot
from byways.actors.watch import CHECK_EVERY_WALL_SECONDS
from byways.cluster.errors import BywaysError, FleetError, ProcessLostError
from byways.programs.runtime import ram

# Hosts mostly wait, so they reserve no CPU, which stays free for the cluster's own tasks. The
# bundle names no TPU: a Ray resource of that name makes Ray contact cloud metadata servers.
_HOST_BUNDLE = {"memory": 64 * 2**20}
_QUESTION_THREADS = 6


class RayHandle:
    """A Ray actor's handle, whose errors name the actor."""

    def __init__(self, name: str, actor: Any, channel_name: str) -> None:
        self.name = name
        self._actor = actor
        self._channel_name = channel_name
        self._channel: local_channel.Sender | None = None
        self._lock = threading.Lock()
        self._told: list[Any] = []  # calls that are not yet known to have arrived

    def __reduce__(self) -> tuple[type, tuple[str, Any, str]]:
        return RayHandle, (self.name, self._actor, self._channel_name)

    def prefer_latency(self) -> None:
        self._channel = local_channel.connect(self._channel_name)

    def tell(self, method: str, *arguments: Any) -> None:
        if self._channel is not None:
            self._channel.send(method, arguments)
            return
        call = getattr(self._actor, method).remote(*arguments)
        with self._lock:
            self._told.append(call)

    def ask(self, method: str, *arguments: Any) -> Future[Any]:
        answer: Future[Any] = Future()

        def translate(call: Future[Any]) -> None:
            if error := call.exception():
                answer.set_exception(self._own_error(error))
            else:
                answer.set_result(call.result())

        question = getattr(self._actor, method).options(concurrency_group="questions")
        question.remote(*arguments).future().add_done_callback(translate)
        return answer

    def call(self, method: str, *arguments: Any) -> Any:
        self._channel = self._channel or local_channel.connect(self._channel_name)
        if self._channel is None:
            return self.ask(method, *arguments).result()
        try:
            answer = self._channel.call(method, arguments)
        except (EOFError, OSError):
            raise ProcessLostError(f"the process of {self.name} was lost") from None
        if isinstance(answer, local_channel.Crash):
            raise FleetError(f"{self.name} hit a bug in Byways; please report it:\n{answer.trace}")
        if isinstance(answer, BywaysError):
            raise answer
        return answer

    def has_missed_calls(self) -> bool:
        if self._channel is not None:
            return self._channel.is_broken
        with self._lock:
            told, self._told = self._told, []
        if not told:
            return False
        ended, unended = ray.wait(told, num_returns=len(told), timeout=0)
        with self._lock:
            self._told += unended
        try:
            ray.get(ended)
        except RayTaskError as error:
            raise self._own_error(error) from None
        except RayError:
            return True
        return False

    def kill(self) -> None:
        """The actors that it has started end with it."""
        ray.kill(self._actor)

    def _own_error(self, error: BaseException) -> BywaysError:
        if not isinstance(error, RayTaskError):
            return ProcessLostError(f"the process of {self.name} was lost ({type(error).__name__})")
        if isinstance(error.cause, BywaysError):
            return error.cause
        return FleetError(f"{self.name} hit a bug in Byways; please report it:\n{error}")


class OnRay:
    """The default substrate. Ray must be connected, and ends the actors when the driver does."""

    def start(self, actor: type, name: str, *arguments: Any, spot: Spot = None) -> RayHandle:
        options = {"scheduling_strategy": spot} if spot else {"label_selector": on_node()}
        channel_name = f"byways-{secrets.token_hex(16)}"
        started = _ray_class(actor).options(**options).remote(channel_name, self, *arguments)
        return RayHandle(name, started, channel_name)

    def reserve(self, nodes: Sequence[str], name: str, timeout_wall_seconds: float) -> list[Spot]:
        group = ray.util.placement_group(
            [_HOST_BUNDLE] * len(nodes), bundle_label_selector=list(map(on_node, nodes))
        )
        for _ in range(math.ceil(timeout_wall_seconds / CHECK_EVERY_WALL_SECONDS)):
            if group.wait(CHECK_EVERY_WALL_SECONDS):
                return [PlacementGroupSchedulingStrategy(group, i) for i in range(len(nodes))]
            if dead := set(nodes) - {node["NodeID"] for node in ray.nodes() if node["Alive"]}:
                raise FleetError(f"Ray node {min(dead)} died as {name} started; run this again")
        raise FleetError(
            f"Ray found no room for {name}, which needs 64 MiB of memory for each of "
            f"{len(nodes)} hosts; free some in the cluster, or add a node"
        )

    def nodes(self) -> list[str]:
        """A node with no CPUs, as a head often is, gets no hosts."""
        here = _this_node()
        nodes = [n["NodeID"] for n in ray.nodes() if n["Alive"] and n["Resources"].get("CPU")]
        return sorted(nodes, key=lambda node: (node != here, node)) or [here]

    def pulse(self) -> Pulse:
        return Pulse(node=_this_node(), node_ram_bytes=ram.total_bytes(), pid=os.getpid())


class _InOwnProcess:
    """What an actor needs once it has a process to itself. It goes before the actor's class."""

    def __init__(self, channel_name: str, *arguments: Any) -> None:
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="true")
        gc.set_threshold(GC_THRESHOLD)
        super().__init__(*arguments)
        self._listener = local_channel.Listener(self, channel_name)
        gc.freeze()

    def heartbeat(self) -> Any:
        if self._listener.crash:
            raise RuntimeError(self._listener.crash)
        return super().heartbeat()  # type: ignore[misc]


@cache
def _ray_class(actor: type) -> Any:
    options: Any = {"num_cpus": 0, "concurrency_groups": {"questions": _QUESTION_THREADS}}
    return ray.remote(**options)(type(actor.__name__, (_InOwnProcess, actor), {}))


def on_node(node: str | None = None) -> dict[str, str]:
    """A label selector for a node, by default this process's own."""
    return {"ray.io/node-id": node or _this_node()}


def _this_node() -> str:
    node: str = ray.get_runtime_context().get_node_id()
    return node
