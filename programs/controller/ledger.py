"""The HBM that each device holds across programs.

It follows the client's order of requests. Results and the targets of transfers are reserved when
they are dispatched, and an array is released when the client frees or donates it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from byways.cluster.topology import Devices, Fleet, Ints
from byways.cluster.units import size_text
from byways.programs.cost.capacity import Verdict, buffer_text, peak_range, verdict
from byways.programs.cost.memory import Buffer, largest
from byways.programs.graph import Place, place_of


@dataclass(frozen=True)
class Demand:
    """What one request needs on each of `devices`, beyond what they hold."""

    name: str
    devices: Devices
    results: Sequence[Buffer]
    reused_bytes: int = 0  # of donated arguments
    temporary_bytes: int = 0
    temporaries: Sequence[Buffer] = ()


@dataclass(frozen=True)
class Admission:
    """The ledger's answer to a demand."""

    verdict: Verdict
    fullest_bytes: int  # what the fullest device would hold
    reason: str = ""  # unless it fits


@dataclass(eq=False, slots=True)
class Holding:
    """One value's HBM: a `buffer` on each device in `devices`, which shrinks as it is released."""

    place: Place
    buffer: Buffer
    devices: Ints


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

    def hold(self, devices: Devices, buffer: Buffer) -> Holding:
        holding = Holding(place_of(self._fleet, devices), buffer, _as_array(devices))
        self.used_bytes[holding.devices] += buffer.size_bytes
        return holding

    def release(self, holding: Holding) -> None:
        """Releasing it again does nothing."""
        self.used_bytes[holding.devices] -= holding.buffer.size_bytes
        holding.devices = _NO_DEVICES

    def release_on_slice(self, holding: Holding, slice_index: int) -> None:
        if slice_index in holding.place.slices:
            is_there = self._fleet.slice_of(holding.devices) == slice_index
            self.used_bytes[holding.devices[is_there]] -= holding.buffer.size_bytes
            holding.devices = holding.devices[~is_there]

    def held_bytes(self, slice_index: int) -> int:
        return int(self.used_bytes.reshape(self._fleet.slices, -1)[slice_index].sum())

    def slice_peaks_bytes(self) -> tuple[int, ...]:
        """Of each slice's fullest device."""
        return tuple(self.peak_bytes.reshape(self._fleet.slices, -1).max(axis=1).tolist())

    def check(self, demand: Demand, holdings: Iterable[Holding]) -> Admission:
        """A demand that does not overflow counts for the peak. `holdings` explain one that may."""
        devices = _as_array(demand.devices)
        capacity_bytes = self._fleet.chip.usable_hbm_bytes
        result_bytes = sum(buffer.size_bytes for buffer in demand.results) - demand.reused_bytes
        needs_bytes = self.used_bytes[devices] + (result_bytes + demand.temporary_bytes)
        fullest = int(needs_bytes.argmax())
        fullest_bytes = int(needs_bytes[fullest])
        outcome = verdict(fullest_bytes, demand.temporary_bytes, capacity_bytes)
        if outcome != "overflows":
            self.peak_bytes[devices] = np.maximum(self.peak_bytes[devices], needs_bytes)
            low, high = map(
                max, self.peak_bytes_range, peak_range(fullest_bytes, demand.temporary_bytes)
            )
            self.peak_bytes_range = (low, high)
        if outcome == "fits":
            return Admission(outcome, fullest_bytes)

        device = demand.devices[fullest]
        held = [holding.buffer for holding in holdings if device in holding.devices]
        lines = map(buffer_text, largest([*held, *demand.results, *demand.temporaries]))
        reason = (
            f"{demand.name} needs {size_text(fullest_bytes)} of HBM on device {device}, which has "
            f"{size_text(capacity_bytes)}: {size_text(self.used_bytes[device])} for live arrays, "
            f"{size_text(result_bytes)} for results and about {size_text(demand.temporary_bytes)} "
            "for temporaries. Shard further, donate or delete arrays, shrink the batch or remat "
            "more. The largest buffers:\n" + "\n".join(lines)
        )
        return Admission(outcome, fullest_bytes, reason)
