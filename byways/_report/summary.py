"""The parts of `summary.json`: totals of the events, the steps, and the faults."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from byways._report.steps import Steps, TenantSteps
from byways.cluster.config.schema import Config
from byways.cluster.topology import Fleet
from byways.programs.timeline.events import Event, fault_row

SCHEMA = 1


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

    def summary(self, clock_ns: int) -> dict[str, Any]:
        available_ns = max(clock_ns, 1) * self._fleet.shape.devices
        chips = self._fleet.slices * self._fleet.shape.chips
        seconds = clock_ns / 1e9
        flops = sum(total.flops for total in self._totals["compute"].values())
        return {
            "simulated_seconds": seconds,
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


def step_summary(steps: Steps | None, fleet: Fleet) -> dict[str, Any]:
    """The headline figures are those of the tenant that used the devices most."""
    if steps is None:
        return {"step_seconds": None, "steady_mfu": None, "steps": None}
    main = steps.main
    tenants = [
        {"tenant": own.tenant, "count": len(own.steps), "step_seconds": own.step_seconds}
        for own in steps.tenants
    ]
    rate = _model_flops_per_second_per_chip(main, fleet)
    return {
        "step_seconds": main.step_seconds,
        "steady_mfu": None if rate is None else rate / fleet.chip.bf16_flops_per_second,
        "steps": {
            **_step_counts(main),
            "model_flops_per_second_per_chip": rate,
            "programs": programs_per_step(main),
            "delay_seconds": main.delay_seconds,
            "script_cpu_seconds": main.script_cpu_seconds,
            "tenants": tenants,
        },
    }


def _step_counts(own: TenantSteps) -> dict[str, Any]:
    steady = [step for step in own.steps if step.unsteady is None]
    seconds = own.seconds[own.measured].tolist()
    return {
        "found_by": own.found_by,
        "count": len(own.steps),
        "steady_count": len(steady),
        "steady_from_step": steady[0].number if steady else None,
        "steady_from_seconds": steady[0].start_ns / 1e9 if steady else None,
        "unsteady": dict(Counter(step.unsteady for step in own.steps if step.unsteady)),
        "shortest_seconds": min(seconds, default=None),
        "median_seconds": statistics.median(seconds) if seconds else None,
        "longest_seconds": max(seconds, default=None),
    }


def programs_per_step(own: TenantSteps) -> list[dict[str, Any]]:
    runs: dict[tuple[str, str], float] = defaultdict(float)
    seconds: dict[tuple[str, str], float] = defaultdict(float)
    for share in own.programs:
        runs[share.kind.name, share.kind.program] += share.runs
        seconds[share.kind.name, share.kind.program] += share.seconds
    return [
        {"name": key[0], "program": key[1], "runs": runs[key], "seconds": seconds[key]}
        for key in sorted(runs, key=lambda key: -seconds[key])
    ]


def _model_flops_per_second_per_chip(own: TenantSteps, fleet: Fleet) -> float | None:
    """Over all the chips of the slices that the steps use."""
    slices = {index for share in own.programs for index in share.kind.slices}
    if not slices or not own.step_seconds:
        return None
    flops = sum(share.runs * share.kind.model_flops for share in own.programs)
    return flops / own.step_seconds / (len(slices) * fleet.shape.chips)
