"""Splits a run's simulated time into goodput and ml-goodput-measurement's kinds of badput.

It goes by the script's spans. A step counts if it ended well and was never run again.
"""

import json
from collections import defaultdict
from typing import Any

import numpy as np

from byways.programs.timeline.events import Event

_WASTED = "WASTED_PROGRESS_FROM_DISRUPTION"
_SPANS = {
    "checkpoint": "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    "snapshot": "UNPRODUCTIVE_CHECKPOINT_SAVE_TIME",
    "restore": "UNPRODUCTIVE_CHECKPOINT_RESTORE_TIME",
    "data": "DATA_LOADING_SYNC",
    "scale_up": "ELASTIC_SCALE_UP",
    "reinitialize": "ELASTIC_REINITIALIZATION",
}
# Where stretches overlap, the earliest here wins.
_KINDS = (
    "INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION",
    *dict.fromkeys(_SPANS.values()),
    _WASTED,
    "GOODPUT",
    "ELASTIC_SLICE_DOWN",
    "TRAINING_PREP",
    "OTHER",
)


class Goodput:
    def __init__(self, slices: int) -> None:
        self._stretches: dict[str, list[tuple[int, float]]] = defaultdict(list)
        self._steps: list[tuple[int, int, int]] = []  # those kept so far: number, start and end
        self._outages: list[list[tuple[int, float]]] = [[] for _ in range(slices)]

    def add(self, event: Event) -> None:
        stretch = event.start_ns, event.end_ns
        if event.kind == "restart" or (event.kind == "fault" and event.name == "suspended"):
            self._stretches[_KINDS[0]].append(stretch)
        elif event.kind == "fault" and event.name == "slice lost":
            ends = json.loads(event.labels or "{}")["ends"]
            self._outages[event.slices[0]].append(stretch if ends else (event.start_ns, np.inf))
        elif event.kind == "span" and event.name in _SPANS:
            self._stretches[_SPANS[event.name]].append(stretch)
        elif event.kind == "span" and event.name == "step":
            self._add_step(event)

    def _add_step(self, event: Event) -> None:
        if not self._stretches["TRAINING_PREP"]:
            self._stretches["TRAINING_PREP"].append((0, event.start_ns))
        number = json.loads(event.labels or "{}").get("step")
        number = number if isinstance(number, int) else self._steps[-1][0] + 1 if self._steps else 0
        while self._steps and self._steps[-1][0] >= number:
            self._stretches[_WASTED].append(self._steps.pop()[1:])
        if event.failed:
            self._stretches[_WASTED].append((event.start_ns, event.end_ns))
        else:
            self._steps.append((number, event.start_ns, event.end_ns))

    def summary(self, clock_ns: int) -> dict[str, Any] | None:
        """None if the script marks no steps."""
        if not self._stretches["TRAINING_PREP"] or not clock_ns:
            return None
        stretches: dict[str, Any] = self._stretches | {
            "GOODPUT": [(start, end) for _, start, end in self._steps],
            "ELASTIC_SLICE_DOWN": [outage for own in self._outages for outage in own],
            "OTHER": [(0, clock_ns)],
        }
        edges = np.unique(
            np.minimum([x for own in stretches.values() for s in own for x in s], clock_ns)
        )
        lengths, seconds = np.diff(edges) / 1e9, {}
        up = 1 - np.mean([_covered(edges, own) for own in self._outages], axis=0)
        free = np.ones(len(lengths), bool)
        for kind in _KINDS:
            mine = free & _covered(edges, stretches.get(kind, []))
            seconds[kind], free = float(lengths @ mine), free & ~mine
            if kind == "GOODPUT":
                stepping = float(lengths @ (mine * up)) / max(seconds[kind], 1e-12)
        return {
            "fraction": seconds["GOODPUT"] / (clock_ns / 1e9),
            "steps": len(self._steps),
            "seconds": seconds,
            "stepping_slice_efficiency": stepping,
            "available_slice_efficiency": float(lengths @ up) / (clock_ns / 1e9),
        }


def _covered(edges: np.ndarray, stretches: Any) -> np.ndarray:
    """Whether each interval between `edges` lies within one of `stretches`."""
    starts, ends = np.sort(np.reshape(stretches, (-1, 2)).T)
    depth = np.searchsorted(starts, edges[:-1], "right") - np.searchsorted(
        ends, edges[:-1], "right"
    )
    return np.asarray(depth > 0)
