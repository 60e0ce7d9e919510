"""The slices' health in simulated time, and the resource manager that brings them back."""

import json
import math
from collections.abc import Callable, Generator, Iterable
from typing import Any

import simpy

from byways.cluster.config.schema import Config
from byways.cluster.faults import FABRIC_KINDS, Fault
from byways.cluster.network.links import BYTES_PER_SECOND_PER_GBPS, Links
from byways.cluster.network.torus import ring_slowdown
from byways.cluster.topology import Devices
from byways.programs.graph import Failure
from byways.programs.timeline.events import Event, nanoseconds

_Steps = Generator[simpy.Event, Any, None]


class Health:
    """Data is stamped with `epoch` when it is made, and lost if its slice has been down since."""

    def __init__(
        self,
        env: simpy.Environment,
        config: Config,
        held_bytes: Callable[[int], float],
        tell_network: Callable[[Fault], None],
    ) -> None:
        self._env, self._config, self._fleet = env, config, config.hardware
        self._held_bytes, self._tell_network = held_bytes, tell_network
        self._spares = {"slice": config.recovery.spare_slices, "cube": config.recovery.spare_cubes}
        self._outages: list[list[float]] = [[] for _ in range(self._fleet.slices)]  # their ends
        self._valid_from = [0] * self._fleet.slices
        self._causes = [""] * self._fleet.slices
        self._slowdowns: list[tuple[Fault, float]] = []
        self._ici_faults: list[Fault] = []
        self.epoch = 0
        self.changed = env.event()  # fires, and is replaced, whenever anything here changes
        self.events: list[Event] = []

    def loss(self, slices: Iterable[int], epoch: int) -> Failure | None:
        for index in slices:
            if self._outages[index] or epoch < self._valid_from[index]:
                return Failure(
                    "DATA_LOSS",
                    f"slice {index} was lost to the simulated fault {self._causes[index]}",
                )
        return None

    def slowdown(self, devices: Devices) -> float:
        """How many times slower a gang runs: it keeps pace with its slowest device."""
        return max((factor for f, factor in self._slowdowns if self._hits(f, devices)), default=1)

    def ici_slowdown(self, slices: Iterable[int]) -> float:
        if not self._ici_faults:
            return 1
        links = Links(self._fleet, self._config.network, tuple(self._ici_faults))
        tori = (links.torus(index, self._env.now / 1e9) for index in slices)
        return max(ring_slowdown(torus) if torus.failed else 1 for torus in tori)

    def back_ns(self) -> list[float]:
        """When each slice is next up: 0 if it is up now, and infinity if nothing will mend it."""
        return [max(ends, default=0) for ends in self._outages]

    def strike(self, fault: Fault) -> None:
        """`fault` names one slice, if it needs one, and its time is now."""
        if fault.kind in FABRIC_KINDS or fault.kind == "ici-link-down":
            self._ici_faults += [fault] * (fault.kind == "ici-link-down")
            self._tell_network(fault)
            self._note(fault, fault.kind, fault.for_seconds)
        elif fault.kind in ("straggler", "hot-chip"):
            self._slow(fault, fault.factor, fault.for_seconds)
        elif fault.kind == "host-stall":
            self._env.process(self._stall(fault))
        elif fault.kind == "preempt":
            self._env.process(self._preempt(fault))
        else:
            self._lose(fault, self._replaced_seconds(fault, fault.for_seconds))

    def _stall(self, fault: Fault) -> _Steps:
        """Nothing notices a stall until its heartbeats time out, and then the slice is given up."""
        timeout_seconds = self._config.recovery.stall_timeout_seconds
        self._slow(fault, math.inf, min(fault.for_seconds, timeout_seconds))
        if fault.for_seconds > timeout_seconds:
            yield self._env.timeout(nanoseconds(timeout_seconds) - 1)
            self._lose(fault, self._replaced_seconds(fault, fault.for_seconds - timeout_seconds))

    def _preempt(self, fault: Fault) -> _Steps:
        """Suspend-resume: HBM goes to storage within the notice, and comes back with the slice."""
        rate = self._config.network.storage_gbps * BYTES_PER_SECOND_PER_GBPS
        save_seconds = self._held_bytes(fault.slice or 0) / rate
        away_seconds = self._replaced_seconds(fault, fault.for_seconds)
        if save_seconds <= fault.notice_seconds and away_seconds < math.inf:
            self._slow(
                fault, math.inf, fault.notice_seconds + away_seconds + save_seconds, "suspended"
            )
        else:
            yield self._env.timeout(nanoseconds(fault.notice_seconds))
            self._lose(fault, away_seconds)

    def _replaced_seconds(self, fault: Fault, mended_seconds: float) -> float:
        """Takes a spare if that is quicker than waiting. The broken one is a spare once mended."""
        recovery = self._config.recovery
        options = [("slice", max(recovery.provision_seconds, recovery.recompile_seconds))]
        options += [("cube", recovery.cube_swap_seconds)] * (fault.kind == "cube-down")
        for pool, seconds in sorted(options, key=lambda option: option[1]):
            if self._spares[pool] and seconds < mended_seconds:
                self._spares[pool] -= 1
                self._later(mended_seconds, lambda: self._restock(pool))  # noqa: B023
                return seconds
        return mended_seconds

    def _restock(self, pool: str) -> None:
        self._spares[pool] += 1

    def _lose(self, fault: Fault, seconds: float) -> None:
        index, end_ns = (
            fault.slice or 0,
            self._env.now + (nanoseconds(seconds) if seconds < math.inf else math.inf),
        )
        self._outages[index].append(end_ns)
        self._causes[index] = f"'{fault.text}' at {self._env.now / 1e9:.6g} s"

        def mend() -> None:
            self._outages[index].remove(end_ns)
            self.epoch = self._valid_from[index] = self.epoch + 1

        self._later(seconds, mend)
        self._note(fault, "slice lost", seconds)

    def _slow(self, fault: Fault, factor: float, seconds: float, name: str = "") -> None:
        self._slowdowns.append((fault, factor))
        self._later(seconds, lambda: self._slowdowns.remove((fault, factor)))
        self._note(fault, name or fault.kind, seconds)

    def _hits(self, fault: Fault, devices: Devices) -> bool:
        fleet, shape, index = self._fleet, self._fleet.shape, fault.slice or 0
        if fault.kind == "preempt":
            return index in map(fleet.slice_of, devices)
        if fault.chip is not None:
            return index * shape.chips + fault.chip in map(fleet.chip_of, devices)
        return index * shape.hosts + (fault.host or 0) in map(fleet.host_of, devices)

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        def act(_: simpy.Event) -> None:
            action()
            self._announce()

        if seconds < math.inf:
            self._env.timeout(nanoseconds(seconds)).callbacks.append(act)

    def _note(self, fault: Fault, name: str, seconds: float) -> None:
        """A fault that never ends is recorded as an instant."""
        now_ns, slices = int(self._env.now), () if fault.slice is None else (fault.slice,)
        end_ns = now_ns + (nanoseconds(seconds) if seconds < math.inf else 0)
        self.events.append(
            Event(
                "fault",
                name,
                now_ns,
                end_ns,
                slices,
                labels=json.dumps({"fault": fault.text, "ends": seconds < math.inf}),
            )
        )
        self._announce()

    def _announce(self) -> None:
        changed, self.changed = self.changed, self._env.event()
        changed.succeed()
