"""Collects a run's events as they come, and writes its folder."""

import json
import threading
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import structlog

from byways.cluster.config import Config
from byways.programs.cost.price import Price
from byways.programs.events import Event
from byways.programs.graph import Receipt
from byways.programs.ledger import Ledger, Verdict
from byways.report.diagnosis import diagnose
from byways.report.event_table import EventTable
from byways.report.goodput import Goodput
from byways.report.summary import SCHEMA, Totals
from byways.report.trace import Trace


class Recorder:
    """Events go to disk as they come, so a long run holds only its totals in memory."""

    def __init__(self, config: Config, shapes_only: bool, out: Path | None) -> None:
        self._config, self._shapes_only, self._out = config, shapes_only, out
        self._lock = threading.Lock()
        self._started_wall_seconds = time.monotonic()
        self._totals = Totals(config.hardware)
        self._files: list[EventTable | Trace] = []
        if out is not None:
            (out / "summary.json").unlink(missing_ok=True)  # it would describe another run's events
            self._files += [EventTable(out / "events.parquet")]
            self._files += [Trace(out / "trace.json.gz", config.hardware)]
        self.ledger = Ledger(config.hardware)
        self._prices: dict[str, list[Price]] = defaultdict(list)  # of each compile, by name
        self._hbm_warnings: dict[tuple[str, Verdict], str] = {}
        self._goodput = Goodput(config.fleet.slices)
        self._faults: list[Event] = []
        self._expected_faults = list(config.faults)
        self._real_failures: list[str] = []
        self._skipped_runs = self._zero_reads = 0
        self.clock_ns = self.program_runs = 0

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started_wall_seconds

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            self.clock_ns = receipt.clock_ns
            for event in receipt.events:
                self.program_runs += event.kind == "compute"
                self._totals.add(event)
                self._goodput.add(event)
                self._faults += [event] * (event.kind == "fault")
                for file in self._files:
                    file.add(event)

    def note_price(self, program: str, price: Price) -> None:
        with self._lock:
            self._prices[program].append(price)

    def note_hbm(self, name: str, verdict: Verdict, reason: str) -> None:
        with self._lock:
            self._hbm_warnings.setdefault((name, verdict), reason)

    def expect_fault(self, text: str) -> None:
        self._expected_faults.append(text)

    def note_real_failure(self, reason: str) -> None:
        structlog.get_logger().warning(f"Replacing a host, since {reason}")
        self._real_failures.append(reason)

    def _fault_summary(self) -> dict[str, Any]:
        struck = [
            {
                "effect": e.name,
                "slices": e.slices,
                "start_seconds": e.start_ns / 1e9,
                "end_seconds": e.end_ns / 1e9,
                **json.loads(e.labels or "{}"),
            }
            for e in self._faults
        ]
        fired = {row["fault"] for row in struck}
        return {
            "goodput": self._goodput.summary(self.clock_ns),
            "faults": struck,
            "unfired_faults": [text for text in self._expected_faults if text not in fired],
            "real_failures": self._real_failures,
            "repeatable": not self._real_failures,
        }

    def count_skipped_run(self) -> None:
        self._skipped_runs += 1

    def count_zero_read(self) -> None:
        self._zero_reads += 1

    def finish(self, exit_status: int | None, fleet_error: str | None) -> dict[str, Any]:
        """Completes the files, and returns the summary."""
        with self._lock:
            files, self._files = self._files, []
            totals = self._totals.summary(self.clock_ns)
            for part, peak_bytes in zip(totals["slices"], self.ledger.peaks_bytes(), strict=True):
                part["hbm_peak_bytes"] = peak_bytes
            summary = {
                "schema": SCHEMA,
                "fleet": self._config.hardware.describe(),
                "exit_status": exit_status,
                "fleet_error": fleet_error,
                "wall_seconds": self.wall_seconds,
                **totals,
                **self._fault_summary(),
                **diagnose(totals, self._prices),
                "hbm_warnings": [
                    {"verdict": verdict, "reason": reason}
                    for (_, verdict), reason in self._hbm_warnings.items()
                ],
                "shapes_only": self._shapes_only,
                "skipped_runs": self._skipped_runs,
                "zero_reads": self._zero_reads,
                "config": self._config.model_dump(mode="json"),
            }
        for file in files:
            file.close()
        if self._out is not None:
            (self._out / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        return summary
