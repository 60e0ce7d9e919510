"""Tells a host that is dead or frozen from one that is only too busy to answer."""

import contextlib
from collections.abc import Collection

import psutil
import ray

from byways.actors import calls
from byways.actors.calls import Handle, Lost, Ref
from byways.cluster.config.schema import RayConfig
from byways.cluster.errors import ProcessLostError

_PATIENCE_WALL_SECONDS = 0.2


class Watch:
    """It is checked once a second. Counting checks forgives a machine that was suspended."""

    def __init__(self, name: str, host: Handle, config: RayConfig) -> None:
        self._name, self._host, self._config = name, host, config
        self._whereabouts = host.whereabouts.remote()
        self._ping: Ref | None = None
        self._silent_checks = self._idle_checks = 0
        self._cpu_seconds: float | None = None

    def ping(self) -> Ref:
        if self._ping is None:
            self._ping = self._host.heartbeat.remote()
            self._silent_checks = self._idle_checks = 0
        return self._ping

    def check(self) -> Lost:
        if _is_done(ping := self.ping()):
            self._ping = None
            try:
                reported: Lost = calls.result(ping, self._name)
            except ProcessLostError as error:
                return {self._name: str(error)}
            return reported
        before, self._cpu_seconds = self._cpu_seconds, self._used_cpu_seconds()
        self._silent_checks += 1
        self._idle_checks = self._idle_checks + 1 if self._cpu_seconds == before else 0
        limit = self._config.heartbeat_timeout_wall_seconds
        if self._idle_checks >= limit:
            key = calls.HEARTBEAT_KEY
        elif self._silent_checks >= max(limit, self._config.start_timeout_wall_seconds):
            key = calls.START_TIMEOUT_KEY
        else:
            return {}
        return {self._name: calls.silence(self._name, self._silent_checks, key)}

    def _used_cpu_seconds(self) -> float | None:
        """None unless the host is on this node."""
        with contextlib.suppress(psutil.Error, ProcessLostError):
            if _is_done(self._whereabouts):
                node, pid = calls.result(self._whereabouts, self._name)
                if node == ray.get_runtime_context().get_node_id():
                    return sum(psutil.Process(pid).cpu_times()[:2])
        return None


def lost_hosts(watches: Collection[Watch]) -> Lost:
    """Hosts that are lost, or that another reports lost. It hardly waits."""
    pings = [watch.ping() for watch in watches]
    ray.wait(pings, num_returns=len(pings), timeout=_PATIENCE_WALL_SECONDS)
    return {name: reason for watch in watches for name, reason in watch.check().items()}


def _is_done(ref: Ref) -> bool:
    return bool(ray.wait([ref], timeout=0)[0])
