"""Waits on other actors that end with an error naming the actor."""

import gc
import threading
from collections.abc import Mapping
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError

from byways.cluster.errors import BywaysError, FleetError, ProcessLostError

Handle = Any  # of an actor
Ref = Any  # to the result of a call
Named = tuple[str, Handle]  # a replacement has a name of its own
Lost = dict[str, str]  # why each of some actors is given up, by name

HEARTBEAT_KEY = "ray.heartbeat_timeout_wall_seconds"
START_TIMEOUT_KEY = "ray.start_timeout_wall_seconds"
MEMORY_MEND = "If memory ran out, lower ray.max_host_processes or use --shapes-only"


def actor_class(cls: type, *side_threads: str) -> Handle:
    """Methods run in order on one thread, except those that name one of `side_threads`."""
    options: dict[str, Any] = {"num_cpus": 0, "concurrency_groups": dict.fromkeys(side_threads, 1)}
    return ray.remote(**options)(cls)


def collect_garbage_rarely() -> None:
    """Thousands of queued nodes would otherwise make Python scan every module again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def on_node(node: str | None = None) -> dict[str, str]:
    """A label selector for a node, by default this process's own."""
    return {"ray.io/node-id": node or ray.get_runtime_context().get_node_id()}


def result(ref: Ref, who: str) -> Any:
    """Waits with no deadline of its own: if `who` freezes, heartbeats end the whole fleet."""
    try:
        return ray.get(ref)
    except RayTaskError as error:
        if isinstance(error.cause, BywaysError):
            raise error.cause from None
        raise FleetError(f"{who} hit a bug in Byways; please report it:\n{error}") from None
    except RayError as error:
        raise ProcessLostError(f"the process of {who} was lost ({type(error).__name__})") from None


def results(refs: Mapping[str, Ref], timeout_wall_seconds: float, key: str) -> list[Any]:
    """Waits for one call to each named actor. `key` is the setting that holds the timeout."""
    names = {ref: who for who, ref in refs.items()}
    waiting, missed_wall_seconds = list(names), 0
    while waiting:
        # Counting short waits, unlike reading a clock, forgives a machine that was suspended.
        done, waiting = ray.wait(waiting, timeout=1)
        missed_wall_seconds += not done
        for ref in done:
            result(ref, names[ref])
        if missed_wall_seconds >= timeout_wall_seconds:
            raise ProcessLostError(silence(names[waiting[0]], missed_wall_seconds, key))
    return [result(ref, who) for who, ref in refs.items()]


def silence(who: str, wall_seconds: int, key: str) -> str:
    return f"{who} did not answer for {wall_seconds} s. If its machine is only slow, raise {key}"


def heartbeats(actors: Mapping[str, Handle], timeout_wall_seconds: float) -> Lost:
    """The hosts that these actors report lost."""
    refs = {who: actor.heartbeat.remote() for who, actor in actors.items()}
    reports = results(refs, timeout_wall_seconds, HEARTBEAT_KEY)
    return {name: reason for lost in reports for name, reason in lost.items()}


class Unawaited:
    """Calls that nobody waits for. Were one lost unnoticed, its receiver would wait for ever."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[Ref, str] = {}

    def add(self, ref: Ref, who: str) -> None:
        with self._lock:
            self._calls[ref] = who

    def failed(self) -> Lost:
        with self._lock:
            refs = list(self._calls)
        done = ray.wait(refs, num_returns=len(refs), timeout=0)[0] if refs else []
        with self._lock:
            finished = {ref: self._calls.pop(ref) for ref in done}
        lost = Lost()
        for ref, who in finished.items():
            try:
                result(ref, who)
            except ProcessLostError as error:
                lost[who] = str(error)
        return lost
