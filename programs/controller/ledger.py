"""The HBM that each device holds across programs.

It follows the client's order of requests. Results and the targets of transfers are reserved when
they are dispatched, and an array is released when the client frees or donates it.
"""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from byways.cluster.topology import Devices, Fleet, Ints
from byways.cluster.units import size_text
from byways.programs.cost.capacity import Verdict, buffer_text, verdict
from byways.programs.cost.memory import Buffer, largest


@dataclass(frozen=True)
class Demand:
    """What one request needs on each of `devices`, beyond what they hold."""

    name: str
    devices: Devices
    results: Sequence[Buffer]
    reused_bytes: int = 0  # of donated arguments
    temporary_bytes: int = 0
    temporaries: Sequence[Buffer] = ()


@lru_cache(maxsize=1024)
def _index(devices: Devices) -> Ints:
    return np.array(devices)


class Ledger:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._lock = fleet, threading.Lock()  # each client has a thread
        self._held: dict[int, tuple[Devices, Buffer]] = {}  # by value
        self._used_bytes = np.zeros(fleet.devices, np.int64)
        self._peak_bytes = np.zeros(fleet.devices, np.int64)

    def hold(self, value: int, devices: Devices, buffer: Buffer) -> None:
        self._held[value] = devices, buffer
        with self._lock:
            self._used_bytes[_index(devices)] += buffer.size_bytes

    def release(self, values: Iterable[int]) -> None:
        """Ignores a value that is not held."""
        for value in values:
            if held := self._held.pop(value, None):
                with self._lock:
                    self._used_bytes[_index(held[0])] -= held[1].size_bytes

    def check(self, demand: Demand) -> tuple[Verdict, int, str]:
        """Also gives the fullest device's bytes and, unless it fits, the reason.

        A demand that does not overflow counts for the peak.
        """
        devices, capacity_bytes = _index(demand.devices), self._fleet.chip.usable_hbm_bytes
        extra_bytes = sum(buffer.size_bytes for buffer in demand.results) - demand.reused_bytes
        needs = self._used_bytes[devices] + extra_bytes + demand.temporary_bytes
        device, need_bytes = demand.devices[int(needs.argmax())], int(needs.max())
        result = verdict(need_bytes, demand.temporary_bytes, capacity_bytes)
        if result != "overflows":
            self._peak_bytes[devices] = np.maximum(self._peak_bytes[devices], needs)
        if result == "fits":
            return result, need_bytes, ""
        held = [buffer for where, buffer in list(self._held.values()) if device in where]
        lines = map(buffer_text, largest([*held, *demand.results, *demand.temporaries]))
        reason = (
            f"{demand.name} needs {size_text(need_bytes)} of HBM on device {device}, which has "
            f"{size_text(capacity_bytes)}: {size_text(self._used_bytes[device])} for live arrays, "
            f"{size_text(extra_bytes)} for results and about {size_text(demand.temporary_bytes)} "
            "for temporaries. Shard further, donate or delete arrays, shrink the batch or remat "
            "more. The largest buffers:\n" + "\n".join(lines)
        )
        return result, need_bytes, reason

    def used_bytes(self) -> list[int]:
        """Of each device, now."""
        used: list[int] = self._used_bytes.tolist()
        return used

    def peaks_bytes(self) -> list[int]:
        """Of each slice's fullest device."""
        peaks: list[int] = self._peak_bytes.reshape(self._fleet.slices, -1).max(axis=1).tolist()
        return peaks
