"""The controller modes: Pathways' single controller, and the multi-controller baseline."""

import math
from collections.abc import Generator
from typing import Protocol

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.topology import Devices
from byways.programs.graph import Failure
from byways.programs.timeline.events import nanoseconds
from byways.programs.timeline.health import CUT_OFF_FOR_GOOD, HOW_TO_BRING_BACK, Health

ONE_PROCESS_NOTE = (
    "controller.mode=multi models the costs and restarts of a process on every host, but runs the "
    "script once: jax.process_index() is 0 and jax.process_count() is 1, so code for other "
    "processes is not tested"
)

_LONGEST_RESTART_NS = nanoseconds(30 * 86400)


class ControllerMode(Protocol):
    """What it costs to drive the fleet, and what a failure does to the script."""

    latency_ns: int  # between the client and a host
    read_back_ns: int  # what reading an array takes, beyond its latency and its bytes

    def schedule_ns(self, hosts: int) -> int:
        """What a program on that many of a slice's hosts costs the slice's scheduler."""

    def queues_of(self, devices: Devices) -> Devices:
        """The queues in which a gang on `devices` takes its turn."""

    def restart_cause(self, failure: Failure | None) -> str | None:
        """Why the script must start again, if it must. `failure` is that of its last wait."""

    def restart(self) -> Generator[int, None, Failure | None]:
        """Yields the times to wait for, until the script may start again."""


class SingleController:
    """Pathways: one remote client, a scheduler for each slice, and failures that can be caught."""

    def __init__(self, config: Config) -> None:
        self._costs = config.controller
        self.latency_ns = nanoseconds(config.network.dcn_latency_us * 1e-6)
        self.read_back_ns = nanoseconds(config.controller.read_back_us * 1e-6)

    def schedule_ns(self, hosts: int) -> int:
        costs = self._costs
        return nanoseconds((costs.schedule_us + costs.schedule_us_per_host * hosts) * 1e-6)

    def queues_of(self, devices: Devices) -> Devices:
        return devices

    def restart_cause(self, failure: Failure | None) -> str | None:
        return None

    def restart(self) -> Generator[int, None, Failure | None]:
        yield from ()
        return None


class MultiController:
    """A copy of the script on every host, in lockstep. Any failure ends them all."""

    latency_ns = 0
    read_back_ns = 0

    def __init__(self, env: simpy.Environment, config: Config, health: Health) -> None:
        self._env = env
        self._health = health
        self._slices = range(config.fleet.slices)
        self._starting_ns = nanoseconds(config.recovery.restart_seconds)
        self._started_epoch = 0

    def schedule_ns(self, hosts: int) -> int:
        return 0

    def queues_of(self, devices: Devices) -> Devices:
        """The whole fleet has one queue."""
        return (0,)

    def restart_cause(self, failure: Failure | None) -> str | None:
        cause = self._loss() or failure
        return cause.message if cause else None

    def restart(self) -> Generator[int, None, Failure | None]:
        """The job starts again once it has all its slices, and then has taken its time to start."""
        if self._health.flows_cut_off_for_good > 1:  # it has started again once, to no avail
            return CUT_OFF_FOR_GOOD
        start_ns = int(self._env.now)
        while self._loss() or self._env.now == start_ns:
            back_ns = max(self._health.back_ns())
            if back_ns == math.inf:
                reason = "the job needs all its slices, and one does not return"
                return Failure("FAILED_PRECONDITION", f"{reason}; {HOW_TO_BRING_BACK}")
            if self._env.now - start_ns > _LONGEST_RESTART_NS:
                reason = "faults come faster than the job can restart; raise their mtbf"
                return Failure("FAILED_PRECONDITION", reason)
            if back_ns >= self._env.now:
                yield int(back_ns) + 1
            if not any(self._health.back_ns()):
                self._started_epoch = self._health.epoch
                yield int(self._env.now) + 1 + self._starting_ns
        return None

    def _loss(self) -> Failure | None:
        return self._health.loss(self._slices, self._started_epoch)


def controller_mode(env: simpy.Environment, config: Config, health: Health) -> ControllerMode:
    if config.controller.mode == "multi":
        return MultiController(env, config, health)
    return SingleController(config)
