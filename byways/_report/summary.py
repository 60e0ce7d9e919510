"""The parts of `summary.json`: totals of the events, the faults, and the run's bottleneck."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from byways._report.compiles import Compiles
from byways.cluster.calibration import TIME_UNCERTAINTY
from byways.cluster.config.schema import Config
from byways.programs.cost import ranges
from byways.programs.cost.explain import bottleneck, explanation
from byways.programs.timeline.events import Event, fault_row

SCHEMA = 1

_MANY_COMPILES = 4
_MOSTLY_IDLE = 0.5


@dataclass
class _Total:
    """The sum of the events that share a kind and a name."""

    runs: int = 0
    duration_ns: int = 0
    ici_ns: int = 0
    dcn_ns: int = 0
    flops: float = 0
    size_bytes: int = 0

    def row(self, name: str) -> dict[str, Any]:
        return {
            "name": name,
            "runs": self.runs,
            "mean_seconds": self.duration_ns / self.runs / 1e9,
            "total_seconds": self.duration_ns / 1e9,
            "ici_seconds": self.ici_ns / 1e9,
            "dcn_seconds": self.dcn_ns / 1e9,
            "flops": self.flops,
            "size_bytes": self.size_bytes,
        }


class Totals:
    """Adds up the events, by name and by slice."""

    def __init__(self, config: Config) -> None:
        fleet = config.hardware
        self._fleet = fleet
        chosen = config.fleet.usd_per_chip_hour
        self._usd_per_chip_hour = fleet.chip.usd_per_hour if chosen is None else chosen
        self._stalled_device_ns = 0
        self._totals: dict[str, dict[str, _Total]] = defaultdict(lambda: defaultdict(_Total))
        self._busy_device_ns = [0] * fleet.slices
        self._metrics: dict[str, list[float | None]] = defaultdict(list)

    def add(self, event: Event) -> None:
        duration_ns = event.end_ns - event.start_ns
        if event.value is not None:  # JSON has no NaN or infinity
            self._metrics[event.name].append(event.value if math.isfinite(event.value) else None)
        total = self._totals[event.kind][event.name]
        total.runs += 1
        total.duration_ns += duration_ns
        total.ici_ns += event.ici_ns
        total.dcn_ns += event.dcn_ns
        total.flops += event.flops
        total.size_bytes += event.size_bytes
        if event.kind == "compute":
            self._stalled_device_ns += (event.ici_ns + event.dcn_ns) * sum(event.devices)
            for index, devices in zip(event.slices, event.devices, strict=True):
                self._busy_device_ns[index] += duration_ns * devices

    def summary(self, clock_ns: int, mean_step_seconds: float | None) -> dict[str, Any]:
        available_ns = max(clock_ns, 1) * self._fleet.shape.devices
        chips = self._fleet.slices * self._fleet.shape.chips
        seconds = clock_ns / 1e9
        flops = sum(total.flops for total in self._totals["compute"].values())
        return {
            "simulated_seconds": seconds,
            "step_seconds": self._step_seconds(seconds, mean_step_seconds),
            "mfu": flops / (chips * self._fleet.chip.bf16_flops_per_second * seconds or 1),
            "waiting_fraction": self._stalled_device_ns / (sum(self._busy_device_ns) or 1),
            "usd": chips * self._usd_per_chip_hour * seconds / 3600,
            "computations": self._rows("compute"),
            "transfers": self._rows("transfer", "upload"),
            "client": self._rows("wait", "read", "callback", "store", "sleep", "restart"),
            "spans": self._rows("span"),
            "slices": [
                {"index": index, "busy_fraction": busy_ns / available_ns}
                for index, busy_ns in enumerate(self._busy_device_ns)
            ],
            "metrics": dict(self._metrics),
        }

    def _step_seconds(self, seconds: float, mean_step_seconds: float | None) -> float | None:
        """The mean of the step spans, or else the time for each run of the costliest program."""
        if mean_step_seconds is not None:
            return mean_step_seconds
        return next((seconds / row["runs"] for row in self._rows("compute")), None)

    def _rows(self, *kinds: str) -> list[dict[str, Any]]:
        rows = [total.row(name) for kind in kinds for name, total in self._totals[kind].items()]
        return sorted(rows, key=lambda row: (-row["total_seconds"], row["name"]))


class FaultLog:
    """Lists the faults that were asked for, those that struck, and real failures."""

    def __init__(self, expected: Iterable[str]) -> None:
        self._expected = list(expected)
        self._struck: list[dict[str, Any]] = []
        self._real_failures: list[str] = []
        self.unrepeatable_reasons: set[str] = set()

    def expect(self, text: str) -> None:
        self._expected.append(text)

    def add(self, event: Event) -> None:
        self._struck.append(fault_row(event))

    def add_real_failure(self, reason: str) -> None:
        self._real_failures.append(reason)
        self.unrepeatable_reasons.add("a real host process was lost")

    def summary(self) -> dict[str, Any]:
        fired = {row["fault"] for row in self._struck}
        return {
            "faults": self._struck,
            "unfired_faults": [text for text in self._expected if text not in fired],
            "real_failures": self._real_failures,
            "repeatable": not self.unrepeatable_reasons,
            "unrepeatable_reasons": sorted(self.unrepeatable_reasons),
        }


def diagnose(totals: Mapping[str, Any], compiles: Compiles) -> dict[str, Any]:
    """Explains a run from its totals and its programs' prices."""
    return {
        "step_seconds_range": _step_seconds_range(totals, compiles),
        "bottleneck": _bottleneck(totals, compiles),
        "programs": {
            name: {"compiles": compiles.counts[name], **explanation(price)}
            for name, price in compiles.slowest.items()
        },
        "unpriced": sorted(compiles.unpriced),
        "assumed": sorted(compiles.assumed),
    }


def _step_seconds_range(totals: Mapping[str, Any], compiles: Compiles) -> list[float] | None:
    """Each program and transfer lends its own uncertainty, in proportion to its time."""
    if totals["step_seconds"] is None:
        return None
    weighted = [
        (row["total_seconds"], ranges.log_width(compiles.slowest[row["name"]]))
        for row in totals["computations"]
        if row["name"] in compiles.slowest
    ]
    weighted += [(row["total_seconds"], TIME_UNCERTAINTY.network) for row in totals["transfers"]]
    # Time in which devices idle for the controller is known no better than the network's.
    busy = max(part["busy_fraction"] for part in totals["slices"])
    slept = sum(row["total_seconds"] for row in totals["client"] if row["name"] == "sleep")
    weighted.append((slept, 0))
    idle_seconds = totals["simulated_seconds"] * (1 - busy) - slept
    weighted.append((max(idle_seconds, 0), TIME_UNCERTAINTY.network))
    total_seconds = sum(seconds for seconds, _ in weighted)
    width = sum(seconds * own for seconds, own in weighted) / (total_seconds or 1)
    return list(ranges.seconds_range(totals["step_seconds"], width))


def _bottleneck(totals: Mapping[str, Any], compiles: Compiles) -> str:
    priced = [row for row in totals["computations"] if row["name"] in compiles.slowest]
    if not priced:
        return "No program ran."
    name = priced[0]["name"]
    runs = priced[0]["runs"]
    if compiles.repeats[name] + 1 >= max(_MANY_COMPILES, runs / 2):
        return (
            f"{name} was compiled {compiles.counts[name]} times for {runs} runs, which on TPUs "
            "would outweigh the times here: pad its inputs to a few fixed shapes."
        )
    if (busy := max(part["busy_fraction"] for part in totals["slices"])) >= _MOSTLY_IDLE:
        return f"In {name}: {bottleneck(compiles.slowest[name])}"
    return _why_idle(totals, busy)


def _why_idle(totals: Mapping[str, Any], busy: float) -> str:
    sleep = [row for row in totals["client"] if row["name"] == "sleep"]
    causes = {row["name"]: row["total_seconds"] for row in (*totals["transfers"], *sleep)}
    cause = max(causes, key=lambda name: causes[name], default="")
    opening = f"No slice is busy over {busy:.0%} of the time"
    if causes.get(cause, 0) < (1 - busy) * totals["simulated_seconds"] / 2:
        return f"{opening}: programs wait for each other or for dispatch, or use few devices."
    return f"{opening}: most of the rest goes to {cause}."
