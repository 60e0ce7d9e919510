"""Builds a run's results from the controller's journal."""

import contextlib
import dataclasses
import json
import os
import tempfile
import threading
import time
from pathlib import Path
from typing import IO, Any, assert_never

import structlog

from byways._report import folder
from byways._report.activity import Activity
from byways._report.compiles import Compiles
from byways._report.diagnosis import diagnose
from byways._report.event_files import EventTable, Trace
from byways._report.goodput import goodput_summary
from byways._report.hbm_peaks import HbmPeaks
from byways._report.page import render_page
from byways._report.program_file import ProgramFile
from byways._report.steps import Steps, steps_of
from byways._report.summary import SCHEMA, FaultLog, Totals, step_summary
from byways.cluster.config.schema import Config
from byways.programs import journal
from byways.programs.cost.capacity import Verdict
from byways.programs.cost.libtpu_flags import ignored_flags
from byways.programs.cost.memory_profile import HbmPeak
from byways.programs.cost.price import Price
from byways.programs.timeline.events import Event


class Recorder:
    """Takes the journal page by page, and at the end writes the results to `out`, if given.

    Events go to disk as they come, so a long run holds little more than its totals in memory.
    A full disk raises nothing: after `finish`, `write_error` says what is missing.
    """

    def __init__(self, config: Config, shapes_only: bool, out: Path | None) -> None:
        self.nodes: list[list[str]] = [[] for _ in range(config.fleet.slices)]  # Ray's, by slice
        self.clock_ns = 0
        self.program_runs = 0
        self.libtpu_init_args = os.environ.get("LIBTPU_INIT_ARGS", "")  # the script's
        self.write_error: str | None = None
        self._config = config
        self._shapes_only = shapes_only
        self._lock = threading.Lock()
        self._started_wall_seconds = time.monotonic()
        self._files = None if out is None else _ResultFiles(out, config)
        self._totals = Totals(config)
        self._activity = Activity()
        self._compiles = Compiles()
        self._faults = FaultLog(config.faults)
        self._hbm_warnings: dict[tuple[str, Verdict], str] = {}
        self._hbm_peaks = HbmPeaks()
        self._would_fail: dict[journal.WouldFail, None] = {}
        self._exact_matmuls: dict[str, None] = {}  # by source line
        self._hbm_peak_bytes = (0,) * config.fleet.slices
        self._hbm_peak_bytes_range = (0, 0)
        self._skipped_runs = 0
        self._zero_reads = 0

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started_wall_seconds

    def add(self, page: journal.JournalPage) -> None:
        with self._lock:
            self.clock_ns = page.clock_ns
            self._hbm_peak_bytes = page.hbm_peak_bytes
            self._hbm_peak_bytes_range = page.hbm_peak_bytes_range
            self._skipped_runs = page.skipped_runs
            self._zero_reads = page.zero_reads
            for entry in page.entries:
                self._add_entry(entry)

    def finish(self, exit_status: int | None, fleet_error: str | None) -> dict[str, Any]:
        """Returns the summary. The first call also writes the results."""
        with self._lock:
            overflowed = self._last_overflow() if exit_status else None
            steps = steps_of(self._activity)
            if overflowed and steps and steps.main.may_be_start_up(overflowed):
                steps = None
            summary = self._summary(steps, exit_status, fleet_error, overflowed)
            if self._files is not None:
                for step in steps.steps if steps else ():
                    self._files.add(step.as_event())
                self.write_error = self._files.write(summary)
                self._files = None
        return summary

    def _last_overflow(self) -> str | None:
        names = [name for name, verdict in self._hbm_warnings if verdict == "overflows"]
        return _encodable(names[-1]) if names else None

    def _add_entry(self, entry: journal.Entry) -> None:
        match entry:
            case Event():
                self._add_event(_encodable_event(entry))
            case journal.Compilation():
                self._compiles.add(dataclasses.replace(entry, name=_encodable(entry.name)))
                self._add_program(entry)
            case journal.Repriced():
                self._compiles.add_price(_encodable(entry.name), entry.price)
                self._add_program(entry)
            case journal.HbmWarning():
                self._hbm_warnings.setdefault((entry.name, entry.verdict), entry.reason)
            case HbmPeak():
                self._hbm_peaks.add(entry)
            case journal.Unpriced():
                self._compiles.unpriced.add(entry.note)
            case journal.Assumed():
                self._compiles.assumed.add(entry.note)
            case journal.WouldFail():
                self._would_fail[entry] = None
            case journal.ExactMatmuls():
                self._exact_matmuls.update(dict.fromkeys(s or entry.program for s in entry.sources))
            case journal.Unrepeatable():
                self._faults.unrepeatable_reasons.add(entry.reason)
            case journal.HostCpu():
                self._activity.tenants[entry.tenant].add_cpu_time(entry.clock_ns, entry.cpu_ns)
            case journal.InjectedFault():
                self._faults.expect(entry.text)
            case journal.ReplacedHost():
                structlog.get_logger().warning(f"Replacing a host, since {entry.reason}")
                self._faults.add_real_failure(entry.reason)
            case journal.Notice():
                structlog.get_logger().info(entry.text)
            case _:
                assert_never(entry)

    def _add_program(self, entry: journal.Compilation | journal.Repriced) -> None:
        if self._files is not None:
            self._files.add_program(_encodable(entry.name), entry.price)

    def _add_event(self, event: Event) -> None:
        if event.kind == "compute":
            self.program_runs += 1
        elif event.kind == "fault":
            self._faults.add(event)
        self._totals.add(event)
        self._activity.add(event)
        if self._files is not None:
            self._files.add(event)

    def _summary(
        self,
        steps: Steps | None,
        exit_status: int | None,
        fleet_error: str | None,
        overflowed: str | None,
    ) -> dict[str, Any]:
        fleet = self._config.hardware
        totals = self._totals.summary(self.clock_ns)
        for index, row in enumerate(totals["slices"]):
            row["hbm_peak_bytes"] = self._hbm_peak_bytes[index]
            row["nodes"] = sorted(set(self.nodes[index]))
        return {
            "schema": SCHEMA,  # `ownership` knows a summary by its first three keys
            "fleet": self._config.hardware.describe(),
            "exit_status": exit_status,
            "fleet_error": fleet_error,
            "wall_seconds": self.wall_seconds,
            **step_summary(steps, fleet),
            **totals,
            "hbm_peak_bytes_range": list(self._hbm_peak_bytes_range),
            "hbm_capacity_bytes": self._config.hardware.chip.usable_hbm_bytes,
            "goodput": goodput_summary(self._activity, steps, fleet.slices, self.clock_ns),
            **self._faults.summary(),
            **diagnose(totals, steps, self._compiles, fleet, overflowed),
            "compile": self._compiles.time_summary(),
            "cache": self._compiles.cache_summary(),
            "hbm_warnings": [
                {"verdict": verdict, "reason": reason}
                for (_, verdict), reason in self._hbm_warnings.items()
            ],
            "hbm_peaks": self._hbm_peaks.summary(),
            "would_fail_on_tpu": [
                {"program": entry.program, **dataclasses.asdict(entry.refusal)}
                for entry in self._would_fail
            ],
            "f32_matmuls": list(self._exact_matmuls),
            "ignored_libtpu_flags": list(ignored_flags(self.libtpu_init_args)),
            "shapes_only": self._shapes_only,
            "skipped_runs": self._skipped_runs,
            "zero_reads": self._zero_reads,
            "config": self._config.model_dump(mode="json"),
        }


class _ResultFiles:
    """Keeps a run's files out of the folder until the end, since the script may clear it."""

    def __init__(self, out: Path, config: Config) -> None:
        self._out = out
        self._table = EventTable()
        self._trace = Trace(config.hardware)
        self._programs = ProgramFile()
        self._streams = (self._table, self._trace, self._programs)
        self._errors: dict[str, OSError] = {}
        with contextlib.suppress(OSError):  # `write` reports a folder that cannot be written to
            folder.remove_results(out)

    def add(self, event: Event) -> None:
        self._table.add(event)
        self._trace.add(event)

    def add_program(self, name: str, price: Price) -> None:
        self._programs.add(name, price)
        self._trace.add_program(price)

    def write(self, summary: dict[str, Any]) -> str | None:
        """Returns what went wrong. The slow page comes last, in case this process is killed."""
        self._place("summary.json", json.dumps(summary, indent=2).encode() + b"\n")
        for stream in self._streams:
            stream.complete()
            if stream.spool.error is None:
                self._place(stream.name, stream.spool.rewound())
        if self._table.spool.error is None:
            programs = None if self._programs.spool.error else self._programs.spool.rewound()
            self._place("report.html", render_page(summary, self._table.spool.rewound(), programs))
        for stream in self._streams:
            stream.spool.close()
        return self._describe_errors()

    def _place(self, name: str, content: bytes | IO[bytes]) -> None:
        try:
            folder.write_result(self._out, name, content)
        except OSError as error:
            self._errors[name] = error

    def _describe_errors(self) -> str | None:
        sentences = []
        if self._errors:
            first_error = next(iter(self._errors.values()))
            sentences.append(folder.describe_write_error(self._out, self._errors, first_error))
        lost = {stream.name: stream.spool.error for stream in self._streams if stream.spool.error}
        if lost:
            names = [*lost, "report.html"] if self._table.name in lost else list(lost)
            sentences.append(
                f"{self._out} lacks {', '.join(names)}, since the events could not be kept in "
                f"{tempfile.tempdir or 'a temporary folder'}: {next(iter(lost.values())).strerror}"
                ". Free some space there, or set TMPDIR to another folder."
            )
        return " ".join(sentences) or None


def _encodable(text: str) -> str:
    """Spells out lone surrogates, as in a file name that is not UTF-8, which Parquet refuses."""
    return text.encode(errors="backslashreplace").decode()


def _encodable_event(event: Event) -> Event:
    if event.name.isascii() and (event.labels or "").isascii():
        return event
    labels = event.labels and _encodable(event.labels)
    return dataclasses.replace(event, name=_encodable(event.name), labels=labels)
