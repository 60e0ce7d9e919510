"""Heartbeats, which tell an actor that is dead or frozen from one that is only busy."""

import contextlib
from collections.abc import Collection, Mapping
from concurrent.futures import Future, wait
from typing import Any

import psutil

from byways.actors.substrate import Handle, Pulse
from byways.cluster.config.schema import RayConfig
from byways.cluster.errors import FleetError, ProcessLostError

CHECK_EVERY_WALL_SECONDS = 1

_PATIENCE_WALL_SECONDS = 0.2
_HEARTBEAT_KEY = "ray.heartbeat_timeout_wall_seconds"
_START_KEY = "ray.start_timeout_wall_seconds"


class Watch:
    """Follows one actor's heartbeats.

    It counts checks, a second apart, and reads no clock, so a suspended machine is forgiven.
    """

    def __init__(self, actor: Handle, config: RayConfig, own_node: str) -> None:
        self.actor = actor
        self._config = config
        self._own_node = own_node
        self._pulse: Pulse | None = None
        self._ping: Future[Pulse] | None = None
        self._cpu_seconds: float | None = None
        self._silent_checks = 0
        self._idle_checks = 0

    def ping(self) -> Future[Pulse]:
        if self._ping is None:
            self._ping = self.actor.ask("heartbeat")
            self._silent_checks = 0
            self._idle_checks = 0
        return self._ping

    def check(self, given_up_on: type[FleetError]) -> str | None:
        """Returns why the actor is given up, if it is. Raises any other error that it reports."""
        if (ping := self.ping()).done():
            self._ping = None
            try:
                self._pulse = ping.result()
            except given_up_on as error:
                return str(error)
            return None
        cpu_seconds = self._used_cpu_seconds()
        is_idle = self._pulse is not None and cpu_seconds == self._cpu_seconds
        self._cpu_seconds = cpu_seconds
        self._silent_checks += 1
        self._idle_checks = self._idle_checks + 1 if is_idle else 0
        limit = self._config.heartbeat_timeout_wall_seconds
        if self._idle_checks >= limit:
            return _silence(self.actor.name, self._silent_checks, _HEARTBEAT_KEY)
        if self._silent_checks >= max(limit, self._config.start_timeout_wall_seconds):
            return _silence(self.actor.name, self._silent_checks, _START_KEY)
        return None

    def _used_cpu_seconds(self) -> float | None:
        """None unless the actor is on this node."""
        if self._pulse is not None and self._pulse.node == self._own_node:
            with contextlib.suppress(psutil.Error):
                times = psutil.Process(self._pulse.pid).cpu_times()
                return times.user + times.system
        return None


def find_lost(
    watches: Collection[Watch], given_up_on: type[FleetError] = ProcessLostError
) -> dict[Watch, str]:
    """Checks each actor once, and gives the reason for each that is lost."""
    wait([watch.ping() for watch in watches], _PATIENCE_WALL_SECONDS)
    return {watch: reason for watch in watches if (reason := watch.check(given_up_on))}


def await_start(answers: Mapping[str, Future[Any]], timeout_wall_seconds: float) -> list[Any]:
    """Waits for the first answers of actors that are starting, which `answers` has by name."""
    waited_wall_seconds = 0
    while wait(answers.values(), CHECK_EVERY_WALL_SECONDS, "FIRST_EXCEPTION").not_done:
        for answer in answers.values():
            if answer.done():
                answer.result()
        waited_wall_seconds += CHECK_EVERY_WALL_SECONDS
        if waited_wall_seconds >= timeout_wall_seconds:
            name = next((name for name, answer in answers.items() if not answer.done()), "an actor")
            raise ProcessLostError(_silence(name, waited_wall_seconds, _START_KEY))
    return [answer.result() for answer in answers.values()]


def _silence(name: str, wall_seconds: int, key: str) -> str:
    return f"{name} did not answer for {wall_seconds} s. If its machine is only slow, raise {key}"
