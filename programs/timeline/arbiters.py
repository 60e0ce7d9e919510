"""Who gets the devices next, where one client's one order does not settle it."""

import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import simpy

from byways.cluster.config.schema import Config
from byways.cluster.topology import Devices
from byways.programs.graph import Failure, Job
from byways.programs.timeline.modes import SingleController

LEFT = Failure("CANCELLED", "the client has left")


@dataclass(eq=False)
class Claim:
    """A gang that is ready to run. `settled` fires once it may, or with a `Failure` if never."""

    job: Job
    communicates: bool
    settled: simpy.Event

    @property
    def tenant(self) -> int:
        return self.job.tenant

    @property
    def devices(self) -> Devices:
        return self.job.place.devices


class _Blocked(NamedTuple):
    """One step of a deadlock: `claim` waits on `device`, behind `ahead`."""

    claim: Claim
    device: int
    ahead: Claim


class Arbiter(Protocol):
    """Decides when gangs that are ready may have their devices."""

    def request(self, claim: Claim) -> None: ...

    def release(self, claim: Claim) -> None:
        """Also withdraws a claim that is still waiting."""


class FairShare:
    """Start-time fair queueing: the tenant with the least device time for its weight goes next."""

    def __init__(self, env: simpy.Environment) -> None:
        self._env = env
        self._weights: dict[int, float] = {}
        self._served: dict[int, float] = {}  # device-nanoseconds over weight
        self._level: dict[int, float] = defaultdict(float)  # by device: `served` of its last user
        self._waiting: list[Claim] = []
        self._started_ns: dict[Claim, float] = {}

    def join(self, tenant: int, weight: float) -> None:
        self._weights[tenant] = weight
        self._served[tenant] = 0

    def leave(self, tenant: int) -> None:
        del self._weights[tenant], self._served[tenant]
        for claim in [claim for claim in self._waiting if claim.tenant == tenant]:
            self._waiting.remove(claim)
            claim.settled.succeed(LEFT)

    def request(self, claim: Claim) -> None:
        if claim.tenant not in self._weights:
            claim.settled.succeed(LEFT)
            return
        level = max(self._level[device] for device in claim.devices)  # idling earns no credit
        self._served[claim.tenant] = max(self._served[claim.tenant], level)
        self._waiting.append(claim)
        self._grant_soon()

    def release(self, claim: Claim) -> None:
        if claim in self._waiting:
            self._waiting.remove(claim)
        used_ns = self._env.now - self._started_ns.pop(claim, self._env.now)
        if weight := self._weights.get(claim.tenant):
            self._served[claim.tenant] += used_ns * len(claim.devices) / weight
        self._grant_soon()

    def _grant_soon(self) -> None:
        """Not at once, so that the next gang of the tenant who has just finished can compete."""
        self._env.timeout(1).callbacks.append(lambda _: self._grant())

    def _grant(self) -> None:
        taken = {device for claim in self._started_ns for device in claim.devices}
        for claim in sorted(self._waiting, key=lambda claim: self._served[claim.tenant]):
            if taken.isdisjoint(claim.devices):
                self._waiting.remove(claim)
                self._started_ns[claim] = self._env.now
                self._level.update(dict.fromkeys(claim.devices, self._served[claim.tenant]))
                claim.settled.succeed()
            taken.update(claim.devices)  # even while it waits, or small gangs would starve it


class HostQueues:
    """No gang scheduling: each host queues a program on its devices when it happens to hear of it.

    Hosts hear at seeded random moments within the time that scheduling takes. A program that
    communicates holds the devices where it is first until it is first on all of them.
    """

    def __init__(self, env: simpy.Environment, config: Config) -> None:
        self._env = env
        self._fleet = config.hardware
        self._mode = SingleController(config)
        self._random = np.random.default_rng([config.seed, 2**31])
        self._queues: dict[int, list[Claim]] = defaultdict(list)  # by device
        self._numbers: dict[Claim, int] = {}  # of the claims not yet released, to tell them apart
        self._counter = itertools.count(1)

    def request(self, claim: Claim) -> None:
        self._numbers[claim] = next(self._counter)
        if not claim.communicates:  # it can conflict with nothing, so it just waits for a gap
            self._review()
            return
        by_host = defaultdict(list)
        for device in claim.devices:
            by_host[self._fleet.host_of(device)].append(device)
        spread_ns = self._mode.schedule_ns(len(by_host))
        for devices in by_host.values():
            heard = self._env.timeout(int(self._random.integers(spread_ns + 1)), (claim, devices))
            heard.callbacks.append(self._hear)

    def release(self, claim: Claim) -> None:
        del self._numbers[claim]
        for device in claim.devices:
            if claim in self._queues[device]:
                self._queues[device].remove(claim)
        self._review()

    def _hear(self, event: simpy.Event) -> None:
        claim, devices = event.value  # type: ignore[misc]
        if claim in self._numbers:
            for device in devices:
                self._queues[device].append(claim)
            self._review()

    def _review(self) -> None:
        for claim in [claim for claim in self._numbers if not claim.settled.triggered]:
            queues = [self._queues[device] for device in claim.devices]
            if not claim.communicates and not any(queues):
                for queue in queues:
                    queue.append(claim)
            if claim.settled.triggered:
                continue
            if all(queue and queue[0] is claim for queue in queues):
                claim.settled.succeed()
            elif cycle := self._cycle(claim, claim, set()):
                failure = self._deadlock(cycle)
                for blocked in cycle:
                    blocked.claim.settled.succeed(failure)

    def _cycle(self, claim: Claim, goal: Claim, seen: set[Claim]) -> list[_Blocked]:
        """A chain of waits from `claim` to `goal`, or none."""
        for device in claim.devices:
            queue = self._queues[device]
            for ahead in queue[: queue.index(claim)] if claim in queue else ():
                if ahead is goal:
                    return [_Blocked(claim, device, ahead)]
                if ahead not in seen and not ahead.settled.triggered:
                    seen.add(ahead)
                    if rest := self._cycle(ahead, goal, seen):
                        return [_Blocked(claim, device, ahead), *rest]
        return []

    def _deadlock(self, cycle: list[_Blocked]) -> Failure:
        fleet = self._fleet
        numbers = self._numbers
        waits = (
            f"{claim.job.name} (#{numbers[claim]}) waits for {ahead.job.name} (#{numbers[ahead]}) "
            f"on host {fleet.host_of(device) % fleet.shape.hosts} of slice {fleet.slice_of(device)}"
            for claim, device, ahead in cycle
        )
        return Failure(
            "FAILED_PRECONDITION",
            f"deadlock, since hosts queued programs in different orders: {', and '.join(waits)}. "
            "Set controller.gang_scheduling=true, or wait for one before dispatching the next",
        )
