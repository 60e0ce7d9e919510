"""Streams a run's events to `events.parquet`, and to `trace.json.gz` for Perfetto."""

import gzip
import io
import json
import math
import tempfile
from collections import Counter, defaultdict
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from byways._report.ownership import TRACE_OPENING
from byways.cluster.topology import Fleet
from byways.programs.cost.price import Price
from byways.programs.cost.schedule import Schedule
from byways.programs.cost.unroll import Bar, unroll
from byways.programs.timeline.events import Event

_ROWS_PER_GROUP = 2048
_SCHEMA = pa.schema(
    [
        ("kind", pa.string()),
        ("name", pa.string()),
        ("start_ns", pa.int64()),
        ("end_ns", pa.int64()),
        ("slices", pa.list_(pa.int32())),
        ("devices", pa.list_(pa.int32())),
        ("ici_ns", pa.int64()),
        ("dcn_ns", pa.int64()),
        ("flops", pa.float64()),
        ("size_bytes", pa.int64()),
        ("value", pa.float64()),
        ("labels", pa.string()),
        ("failed", pa.bool_()),
        ("hbm_bytes", pa.int64()),
        ("tenant", pa.int32()),
        ("dispatch_ns", pa.int64()),
        ("producers", pa.list_(pa.string())),
        ("program", pa.string()),
        ("model_flops", pa.float64()),
    ],
    metadata={"byways.schema": "1", "byways.clock": "simulated"},
)
COLUMNS = _SCHEMA.names
_MAX_INT64 = 2**63 - 1

_CLIENT_PROCESS = 1  # those of the slices follow it
_FIRST_THREAD = 1001
_TRACKS = {
    "compute": "XLA Modules",  # as in XProf
    "span": "Spans",
    "step": "Steps",  # as in XProf
    "upload": "Uploads",
    "aborted": "XLA Modules",
    "fault": "Faults",
}
_DETAILS = ("ici_ns", "dcn_ns", "flops", "size_bytes", "program")
_OPENED_RUNS = 3  # the first of each program, which show their operations
_MOST_BARS_IN_A_RUN = 5000
_MOST_BARS = 100_000


class Spool(io.RawIOBase):
    """Holds a file's bytes until the run ends, in a temporary file that no script can remove.

    After a failed write it drops the rest, so the writers on top of it never see a full disk.
    """

    def __init__(self) -> None:
        self.error: OSError | None = None
        self._file: IO[bytes] = io.BytesIO()
        try:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        except OSError as error:
            self.error = error

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        rest = memoryview(data)
        try:
            while rest and self.error is None:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self.error = error
            self._file.close()  # gives its space back, for the summary
        return len(data)

    def rewound(self) -> IO[bytes]:
        self._file.seek(0)
        return self._file

    def close(self) -> None:
        self._file.close()
        super().close()


class EventTable:
    """Writes a Parquet row for each event. A number too large for int64 becomes the largest."""

    name = "events.parquet"

    def __init__(self) -> None:
        self.spool = Spool()
        self._writer = pq.ParquetWriter(self.spool, _SCHEMA)
        self._events: list[Event] = []

    def add(self, event: Event) -> None:
        self._events.append(event)
        if len(self._events) == _ROWS_PER_GROUP:
            self._flush()

    def complete(self) -> None:
        self._flush()
        self._writer.close()

    def _flush(self) -> None:
        columns = {field.name: self._column(field) for field in _SCHEMA}
        self._writer.write_table(pa.table(columns, schema=_SCHEMA))
        self._events.clear()

    def _column(self, field: pa.Field) -> list[Any]:
        name = field.name
        values = [getattr(event, name) for event in self._events]
        if field.type == pa.int64():
            return [value and min(value, _MAX_INT64) for value in values]
        if field.type == pa.float64():  # Arrow refuses an int that a float would round
            return [None if value is None else float(value) for value in values]
        return values


class Lanes:
    """Spreads a track's events over lanes, since Perfetto cannot draw overlaps on one thread.

    A binary tree finds the first free lane in logarithmic time. Its leaves hold the time at which
    each lane falls free, and node `i` holds the earlier of nodes `2 * i` and `2 * i + 1`.
    """

    def __init__(self) -> None:
        self._leaves = 1
        self._free_ns = [0, 0]

    def take(self, start_ns: int, end_ns: int) -> int:
        """Returns the first lane that is free at `start_ns`, and holds it until `end_ns`."""
        if self._free_ns[1] > start_ns:
            self._double()
        node = 1
        while node < self._leaves:
            node = 2 * node if self._free_ns[2 * node] <= start_ns else 2 * node + 1
        lane = node - self._leaves
        self._free_ns[node] = end_ns
        while node > 1:
            node //= 2
            self._update(node)
        return lane

    def _double(self) -> None:
        leaves = self._free_ns[self._leaves :] + [0] * self._leaves
        self._leaves *= 2
        self._free_ns = [0] * self._leaves + leaves
        for node in reversed(range(1, self._leaves)):
            self._update(node)

    def _update(self, node: int) -> None:
        self._free_ns[node] = min(self._free_ns[2 * node], self._free_ns[2 * node + 1])


class Trace:
    """Writes the Trace Event format, with a process for the client and one for each slice."""

    name = "trace.json.gz"

    def __init__(self, fleet: Fleet) -> None:
        self.spool = Spool()
        self._file = gzip.open(self.spool, "wt", compresslevel=3)  # noqa: SIM115
        self._lanes: dict[tuple[int, str], Lanes] = defaultdict(Lanes)
        self._threads: dict[tuple[int, str, int], int] = {}  # by process, track and lane
        self._schedules: dict[str, Schedule] = {}  # of the programs that have runs left to open
        self._opened_runs: Counter[str] = Counter()
        self._bars = 0
        client = _naming("process", _CLIENT_PROCESS, 0, "Client (simulated time)")
        self._file.write(TRACE_OPENING + json.dumps(client))
        for index in range(fleet.slices):
            name = f"Slice {index}: {fleet.shape.name} (simulated time)"
            self._write(_naming("process", _slice_process(index), 0, name))

    def add_program(self, price: Price) -> None:
        if self._bars < _MOST_BARS and self._opened_runs[price.program_id] < _OPENED_RUNS:
            self._schedules[price.program_id] = price.schedule

    def add(self, event: Event) -> None:
        entry = {"name": event.name, "ts": event.start_ns / 1000}
        if event.value is not None:
            if math.isfinite(event.value):
                counter = {"ph": "C", "pid": _CLIENT_PROCESS, "args": {"value": event.value}}
                self._write(entry | counter)
            return
        details = {name: getattr(event, name) for name in _DETAILS if getattr(event, name)}
        entry |= {"ph": "X", "dur": (event.end_ns - event.start_ns) / 1000, "cat": event.kind}
        entry["args"] = details | json.loads(event.labels or "{}", parse_constant=str)
        for process in [_slice_process(index) for index in event.slices] or [_CLIENT_PROCESS]:
            self._write({**entry, "pid": process, "tid": self._event_thread(process, event)})
        if event.kind == "compute" and event.program in self._schedules:
            self._open(event, self._schedules[event.program])

    def complete(self) -> None:
        self._file.write("\n]}\n")
        self._file.close()

    def _open(self, run: Event, schedule: Schedule) -> None:
        """Draws a run's operations on its first slice, since they are the same on the others."""
        process = _slice_process(run.slices[0])
        duration_ns = run.end_ns - run.start_ns
        core = self._thread(process, "XLA Ops", run.start_ns, run.end_ns)  # loops nest in one lane
        bars = unroll(schedule, _MOST_BARS_IN_A_RUN, duration_ns, run.ici_ns, run.dcn_ns)
        for bar in sorted(bars, key=lambda bar: bar.start_ns):
            start_ns = run.start_ns + round(bar.start_ns)
            end_ns = run.start_ns + round(bar.end_ns)
            thread = core
            if not bar.is_on_core:
                thread = self._thread(process, "Async XLA Ops", start_ns, end_ns)
            times = {"ph": "X", "ts": start_ns / 1000, "dur": (end_ns - start_ns) / 1000}
            self._write({**_bar_entry(bar), **times, "pid": process, "tid": thread})
        self._bars += len(bars)
        self._opened_runs[run.program] += 1
        if self._opened_runs[run.program] == _OPENED_RUNS:
            del self._schedules[run.program]
        if self._bars >= _MOST_BARS:
            self._schedules.clear()

    def _event_thread(self, process: int, event: Event) -> int:
        track = _TRACKS.get(event.kind, event.name.partition(" ")[0] if event.slices else "Waits")
        return self._thread(process, track, event.start_ns, event.end_ns)

    def _thread(self, process: int, track: str, start_ns: int, end_ns: int) -> int:
        lane = self._lanes[process, track].take(start_ns, end_ns)
        if (process, track, lane) not in self._threads:
            thread = _FIRST_THREAD + len(self._threads)
            self._threads[process, track, lane] = thread
            self._write(_naming("thread", process, thread, track))
        return self._threads[process, track, lane]

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(",\n" + json.dumps(entry))


def _bar_entry(bar: Bar) -> dict[str, Any]:
    op = bar.operation
    details = {
        "category": op.category,
        "scope": op.scope,
        "source": op.source,
        "shapes": op.shapes,
        "bound": op.bound,
        "flops": op.flops * bar.runs,
        "hbm_bytes": op.hbm_bytes * bar.runs,
        "link_bytes": op.link_bytes * bar.runs,
    }
    known = {name: value for name, value in details.items() if value}
    return {"name": bar.name, "cat": "operation", "args": known}


def _slice_process(index: int) -> int:
    return _CLIENT_PROCESS + 1 + index


def _naming(what: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {
        "ph": "M",
        "name": f"{what}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }
