"""Running totals of the events, which become `summary.json`."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from byways.cluster.config.schema import Config
from byways.programs.timeline.events import Event

SCHEMA = 1


@dataclass
class _Total:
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
    def __init__(self, config: Config) -> None:
        self._fleet = fleet = config.hardware
        chosen = config.fleet.usd_per_chip_hour
        self._usd_per_chip_hour = fleet.chip.usd_per_hour if chosen is None else chosen
        self._stalled_device_ns = self._steps = self._steps_ns = 0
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
        if (event.kind, event.name, event.failed) == ("span", "step", False):
            self._steps, self._steps_ns = self._steps + 1, self._steps_ns + duration_ns
        elif event.kind == "compute":
            self._stalled_device_ns += (event.ici_ns + event.dcn_ns) * sum(event.devices)
            for index, devices in zip(event.slices, event.devices, strict=True):
                self._busy_device_ns[index] += duration_ns * devices

    def summary(self, clock_ns: int) -> dict[str, Any]:
        available_ns = max(clock_ns, 1) * self._fleet.shape.devices
        chips, seconds = self._fleet.slices * self._fleet.shape.chips, clock_ns / 1e9
        flops = sum(total.flops for total in self._totals["compute"].values())
        return {
            "simulated_seconds": seconds,
            "step_seconds": self._step_seconds(seconds),
            "mfu": flops / (chips * self._fleet.chip.bf16_flops_per_second * seconds or 1),
            "waiting_fraction": self._stalled_device_ns / (sum(self._busy_device_ns) or 1),
            "usd": chips * self._usd_per_chip_hour * seconds / 3600,
            "computations": self._rows("compute"),
            "transfers": self._rows("transfer", "upload"),
            "client": self._rows("wait", "read", "store", "sleep", "restart"),
            "spans": self._rows("span"),
            "slices": [
                {"index": index, "busy_fraction": busy_ns / available_ns}
                for index, busy_ns in enumerate(self._busy_device_ns)
            ],
            "metrics": dict(self._metrics),
        }

    def _step_seconds(self, seconds: float) -> float | None:
        """The mean of the step spans, or else the time for each run of the costliest program."""
        if self._steps:
            return self._steps_ns / self._steps / 1e9
        return next((seconds / row["runs"] for row in self._rows("compute")), None)

    def _rows(self, *kinds: str) -> list[dict[str, Any]]:
        rows = [total.row(name) for kind in kinds for name, total in self._totals[kind].items()]
        return sorted(rows, key=lambda row: (-row["total_seconds"], row["name"]))
