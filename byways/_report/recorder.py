"""Collects a run's events as they come, and writes its folder."""

import json
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Any

from byways._report.compiles import Compiles
from byways._report.diagnosis import diagnose
from byways._report.event_table import EventTable
from byways._report.faults import FaultLog
from byways._report.goodput import Goodput
from byways._report.page import write_page
from byways._report.summary import SCHEMA, Totals
from byways._report.trace import Trace
from byways.cluster.config.schema import Config
from byways.programs.controller.ledger import Ledger
from byways.programs.cost.capacity import Verdict
from byways.programs.graph import Receipt


class Recorder:
    """Events go to disk as they come, so a long run holds only its totals in memory."""

    def __init__(self, config: Config, shapes_only: bool, out: Path | None) -> None:
        self._config, self._shapes_only, self._out = config, shapes_only, out
        self._lock = threading.Lock()
        self._started_wall_seconds = time.monotonic()
        self._totals = Totals(config)
        self._files: list[EventTable | Trace] = []
        if out is not None:
            for name in ("summary.json", "report.html", "events.parquet"):  # another run's
                (out / name).unlink(missing_ok=True)
        self.open_files()
        self.ledger = Ledger(config.hardware)
        self.compiles, self.faults = Compiles(), FaultLog(config.faults)
        self.tenant_device_ns: Counter[int] = Counter()
        self.nodes: list[list[str]] = [[] for _ in range(config.fleet.slices)]  # Ray's, by slice
        self._hbm_warnings: dict[tuple[str, Verdict], str] = {}
        self._goodput = Goodput(config.fleet.slices)
        self._skipped_runs = self._zero_reads = 0
        self.clock_ns = self.program_runs = 0

    def open_files(self) -> None:
        """May be called again before the first event, in case the folder was removed."""
        if self._out is not None and not (self._out / "events.parquet").exists():
            self._out.mkdir(parents=True, exist_ok=True)
            self._files = [
                EventTable(self._out / "events.parquet"),
                Trace(self._out / "trace.json.gz", self._config.hardware),
            ]

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started_wall_seconds

    def add(self, receipt: Receipt) -> None:
        with self._lock:
            self.clock_ns = receipt.clock_ns
            for event in receipt.events:
                if event.kind == "compute":
                    self.program_runs += 1
                    device_ns = (event.end_ns - event.start_ns) * sum(event.devices)
                    self.tenant_device_ns[event.tenant] += device_ns
                elif event.kind == "fault":
                    self.faults.add(event)
                self._totals.add(event)
                self._goodput.add(event)
                for file in self._files:
                    file.add(event)

    def note_hbm(self, name: str, verdict: Verdict, reason: str) -> None:
        with self._lock:
            self._hbm_warnings.setdefault((name, verdict), reason)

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
                part |= {
                    "hbm_peak_bytes": peak_bytes,
                    "nodes": sorted({*self.nodes[part["index"]]}),
                }
            summary = {
                "schema": SCHEMA,
                "fleet": self._config.hardware.describe(),
                "exit_status": exit_status,
                "fleet_error": fleet_error,
                "wall_seconds": self.wall_seconds,
                **totals,
                "hbm_capacity_bytes": self._config.hardware.chip.usable_hbm_bytes,
                "goodput": self._goodput.summary(self.clock_ns),
                **self.faults.summary(),
                **diagnose(totals, self.compiles),
                "cache": self.compiles.cache_summary(),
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
            write_page(self._out)
        return summary
