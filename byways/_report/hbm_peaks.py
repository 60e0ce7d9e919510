"""Keeps what filled HBM at a run's peak, and at its overflows, for `summary.json`."""

import dataclasses
from typing import Any

from byways.programs.cost.memory_profile import HbmPeak

_MOST_OVERFLOWS = 4


class HbmPeaks:
    """Holds the run's peak, and the last overflow of each of the first few programs to have one."""

    def __init__(self) -> None:
        self._overflows: dict[str, HbmPeak] = {}
        self._peak: HbmPeak | None = None

    def add(self, peak: HbmPeak) -> None:
        if not peak.overflows:
            self._peak = peak
        elif peak.name in self._overflows or len(self._overflows) < _MOST_OVERFLOWS:
            self._overflows[peak.name] = peak

    def summary(self) -> list[dict[str, Any]]:
        return [
            dataclasses.asdict(peak) for peak in (*self._overflows.values(), self._peak) if peak
        ]
