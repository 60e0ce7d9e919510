"""Writes `trace.json.gz`, in the Trace Event format that Perfetto opens."""

import gzip
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byways.cluster.topology import Fleet
from byways.programs.timeline.events import Event

_CLIENT = 1  # the process id of the client; those of slices follow it
_TRACKS = {
    "compute": "XLA Modules",
    "span": "Steps",
    "upload": "Uploads",
    "aborted": "XLA Modules",
    "fault": "Faults",
}  # the first two: XProf's
_DETAILS = ("ici_ns", "dcn_ns", "flops", "size_bytes")


@dataclass
class _Lane:
    """Perfetto cannot draw events that overlap on one thread, so a track may take several."""

    thread: int
    free_ns: int = 0


class Trace:
    def __init__(self, path: Path, fleet: Fleet) -> None:
        self._file = gzip.open(path, "wt", compresslevel=3)  # noqa: SIM115
        self._lanes: dict[tuple[int, str], list[_Lane]] = defaultdict(list)
        self._threads = 0
        self._file.write('{"otherData": {"schema": 1, "clock": "simulated"}, "traceEvents": [\n')
        self._file.write(json.dumps(_naming("process", _CLIENT, 0, "Client (simulated time)")))
        for index in range(fleet.slices):
            name = f"Slice {index}: {fleet.shape.name} (simulated time)"
            self._write(_naming("process", _CLIENT + 1 + index, 0, name))

    def add(self, event: Event) -> None:
        entry = {"name": event.name, "ts": event.start_ns / 1000}
        if event.value is not None:
            if math.isfinite(event.value):
                self._write({**entry, "ph": "C", "pid": _CLIENT, "args": {"value": event.value}})
            return
        details = {name: getattr(event, name) for name in _DETAILS if getattr(event, name)}
        entry |= {"ph": "X", "dur": (event.end_ns - event.start_ns) / 1000, "cat": event.kind}
        entry["args"] = details | json.loads(event.labels or "{}", parse_constant=str)
        track = _TRACKS.get(event.kind, event.name.split()[0] if event.slices else "Waits")
        for process in [_CLIENT + 1 + index for index in event.slices] or [_CLIENT]:
            self._write({**entry, "pid": process, "tid": self._thread(process, track, event)})

    def close(self) -> None:
        self._file.write("\n]}\n")
        self._file.close()

    def _thread(self, process: int, track: str, event: Event) -> int:
        lanes = self._lanes[process, track]
        lane = next((lane for lane in lanes if lane.free_ns <= event.start_ns), None)
        if lane is None:
            self._threads += 1
            lanes.append(lane := _Lane(1000 + self._threads))
            self._write(_naming("thread", process, lane.thread, track))
        lane.free_ns = event.end_ns
        return lane.thread

    def _write(self, entry: dict[str, Any]) -> None:
        self._file.write(",\n" + json.dumps(entry))


def _naming(what: str, process: int, thread: int, name: str) -> dict[str, Any]:
    return {
        "ph": "M",
        "name": f"{what}_name",
        "pid": process,
        "tid": thread,
        "args": {"name": name},
    }
