"""The HBM that each device holds across programs.

It follows the client's order of requests. Results and the targets of transfers are reserved when
they are dispatched, and an array is released when the client frees or donates it.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from byways.cluster.topology import Devices, Fleet, Ints
from byways.cluster.units import size_text
from byways.programs.cost.capacity import Verdict, buffer_text, peak_range, verdict
from byways.programs.cost.memory import Buffer, Memory, largest
from byways.programs.cost.memory_profile import HbmPeak, LiveBuffers, grouped
from byways.programs.graph import Place, place_of


@dataclass(frozen=True)
class Demand:
    """What one request needs on each of `devices`, beyond what they hold."""

    name: str
    devices: Devices
    results: Sequence[Buffer]
    # The rest is a program's.
    program_id: str = ""
    memory: Memory | None = None
    donates: bool = False
    arguments: Iterable[Iterable["Holding"]] = ()  # read once at most, and only at a new peak

    @property
    def result_bytes(self) -> int:
        reused_bytes = self.memory.alias_bytes if self.memory and self.donates else 0
        return sum(buffer.size_bytes for buffer in self.results) - reused_bytes

    @property
    def temporary_bytes(self) -> int:
        return self.memory.temporary_bytes if self.memory else 0


@dataclass(frozen=True)
class Admission:
    """The ledger's answer to a demand."""

    verdict: Verdict
    fullest_bytes: int  # what the fullest device would hold
    reason: str = ""  # unless it fits
    overflow: HbmPeak | None = None


@dataclass(eq=False, slots=True)
class Holding:
    """One value's HBM: a `buffer` on each device in `devices`, which shrinks as it is released."""

    place: Place
    buffer: Buffer
    devices: Ints
    number: int  # in the order in which they were made


@dataclass(kw_only=True)
class _Moment:
    """A device as a demand found it. What it held is listed later, since peaks come in runs."""

    demand: Demand
    device: int
    needed_bytes: int
    holdings_made: int
    argument_names: dict[Holding, str]
    released_since: dict[Holding, Ints] = field(default_factory=dict)  # with where each was

    def note_release(self, holding: Holding) -> None:
        if holding.number < self.holdings_made:
            self.released_since.setdefault(holding, holding.devices)

    def describe(self, holdings: Iterable[Holding], *, overflows: bool) -> HbmPeak:
        demand = self.demand
        return HbmPeak(
            name=demand.name,
            program=demand.program_id,
            device=self.device,
            overflows=overflows,
            needed_bytes=self.needed_bytes,
            needed_bytes_range=peak_range(self.needed_bytes, demand.temporary_bytes),
            vmem_bytes=demand.memory.profile.vmem_bytes if demand.memory else 0,
            buffers=grouped([*self._held(holdings), *self._asked_for()]),
        )

    def _held(self, holdings: Iterable[Holding]) -> Iterator[LiveBuffers]:
        places = {each: each.devices for each in holdings if each.number < self.holdings_made}
        for holding, devices in (places | self.released_since).items():
            if self.device not in devices:
                continue
            if holding in self.argument_names:
                yield holding.buffer.as_live("argument", self.argument_names[holding])
            else:
                yield holding.buffer.as_live("outside")

    def _asked_for(self) -> Iterator[LiveBuffers]:
        memory = self.demand.memory
        aliased = set(memory.aliased_results if memory and self.demand.donates else ())
        for index, buffer in enumerate(self.demand.results):
            if index not in aliased:
                yield buffer.as_live("result")
        if memory:
            yield from (each for each in memory.profile.buffers if each.role == "temporary")


_NO_DEVICES = np.zeros(0, np.int64)


@lru_cache(maxsize=1024)
def _as_array(devices: Devices) -> Ints:
    return np.array(devices)


class Ledger:
    """Counts each device's bytes, and says whether a request fits beside them."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self.used_bytes = np.zeros(fleet.devices, np.int64)
        self.peak_bytes = np.zeros(fleet.devices, np.int64)
        self.peak_bytes_range = (0, 0)  # of the fullest device
        self._holdings_made = 0
        self._peak: _Moment | None = None

    def hold(self, devices: Devices, buffer: Buffer) -> Holding:
        place = place_of(self._fleet, devices)
        holding = Holding(place, buffer, _as_array(devices), number=self._holdings_made)
        self._holdings_made += 1
        self.used_bytes[holding.devices] += buffer.size_bytes
        return holding

    def release(self, holding: Holding) -> None:
        """Releasing it again does nothing."""
        if self._peak:
            self._peak.note_release(holding)
        self.used_bytes[holding.devices] -= holding.buffer.size_bytes
        holding.devices = _NO_DEVICES

    def release_on_slice(self, holding: Holding, slice_index: int) -> None:
        if slice_index in holding.place.slices:
            if self._peak:
                self._peak.note_release(holding)
            is_there = self._fleet.slice_of(holding.devices) == slice_index
            self.used_bytes[holding.devices[is_there]] -= holding.buffer.size_bytes
            holding.devices = holding.devices[~is_there]

    def held_bytes(self, slice_index: int) -> int:
        return int(self.used_bytes.reshape(self._fleet.slices, -1)[slice_index].sum())

    def slice_peaks_bytes(self) -> tuple[int, ...]:
        """Of each slice's fullest device."""
        return tuple(self.peak_bytes.reshape(self._fleet.slices, -1).max(axis=1).tolist())

    def peak(self, holdings: Iterable[Holding]) -> HbmPeak | None:
        """What the fullest device held at the peak so far. `holdings` are those of live values."""
        return self._peak.describe(holdings, overflows=False) if self._peak else None

    def check(self, demand: Demand, holdings: Iterable[Holding]) -> Admission:
        """A demand that does not overflow counts for the peak. `holdings` explain one that may."""
        devices = _as_array(demand.devices)
        capacity_bytes = self._fleet.chip.usable_hbm_bytes
        needs_bytes = self.used_bytes[devices] + (demand.result_bytes + demand.temporary_bytes)
        fullest = int(needs_bytes.argmax())
        fullest_bytes = int(needs_bytes[fullest])
        device = demand.devices[fullest]
        outcome = verdict(fullest_bytes, demand.temporary_bytes, capacity_bytes)
        if outcome != "overflows":
            self.peak_bytes[devices] = np.maximum(self.peak_bytes[devices], needs_bytes)
            low, high = map(
                max, self.peak_bytes_range, peak_range(fullest_bytes, demand.temporary_bytes)
            )
            self.peak_bytes_range = (low, high)
            if self._peak is None or fullest_bytes > self._peak.needed_bytes:
                self._peak = self._moment(demand, device, fullest_bytes)
        if outcome == "fits":
            return Admission(outcome, fullest_bytes)

        held = [holding for holding in holdings if device in holding.devices]
        reason = self._reason(demand, device, fullest_bytes, held)
        if outcome == "too close to call":
            return Admission(outcome, fullest_bytes, reason)
        overflow = self._moment(demand, device, fullest_bytes).describe(held, overflows=True)
        return Admission(outcome, fullest_bytes, reason, overflow)

    def _moment(self, demand: Demand, device: int, needed_bytes: int) -> _Moment:
        names = demand.memory.argument_names if demand.memory else ()
        named = zip(demand.arguments, names, strict=True)
        return _Moment(
            demand=demand,
            device=device,
            needed_bytes=needed_bytes,
            holdings_made=self._holdings_made,
            argument_names={holding: name for holdings, name in named for holding in holdings},
        )

    def _reason(self, demand: Demand, device: int, needed_bytes: int, held: list[Holding]) -> str:
        temporaries = demand.memory.largest_temporaries if demand.memory else ()
        buffers = largest([*(holding.buffer for holding in held), *demand.results, *temporaries])
        return (
            f"{demand.name} needs {size_text(needed_bytes)} of HBM on device {device}, which has "
            f"{size_text(self._fleet.chip.usable_hbm_bytes)}: "
            f"{size_text(self.used_bytes[device])} for live arrays, "
            f"{size_text(demand.result_bytes)} for results and about "
            f"{size_text(demand.temporary_bytes)} for temporaries. Shard further, donate or delete "
            "arrays, shrink the batch or remat more. The largest buffers:\n"
            + "\n".join(map(buffer_text, buffers))
        )
