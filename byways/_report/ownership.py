"""Tells the files that Byways wrote in a results folder from the user's.

Results are known by their contents, so copied folders and those of older releases need no marker.
Logs can hold any text, so a marker file beside them keeps their checksums.
"""

import hashlib
import json
import re
import zlib
from collections.abc import Callable
from pathlib import Path

MARKER = ".byways.json"
LOG = "log.jsonl"
RAY_LOG = "ray.log"
PROGRAMS = "programs.jsonl.gz"
RESULTS = ("summary.json", "events.parquet", "trace.json.gz", PROGRAMS, "report.html")
RUN_FILES = (*RESULTS, LOG, RAY_LOG)
TRACE_OPENING = '{"otherData": {"schema": 1, "clock": "simulated"}, "traceEvents": [\n'
PROGRAMS_OPENING = '{"byways": "programs", "schema": '

_HEAD_BYTES = 4096
_TAIL_BYTES = 2**20
_PARQUET_MAGIC = b"PAR1"
_SUBFOLDER = re.compile(r"(case|seed)-\d+")
_SUBFOLDER_FILES = {"output.txt", "config.json"}


def is_own(path: Path, name: str) -> bool:
    """Whether `path` is the result, log or subfolder that Byways calls `name`."""
    try:
        if _SUBFOLDER.fullmatch(name):
            return path.is_dir() and _is_subfolder(path)
        if not path.is_file():
            return False
        if name in (LOG, RAY_LOG):
            return checksum(path.read_bytes()) in read_marker(path.parent).get(path.name, ())
        return _RECOGNISERS[name](path)
    except (OSError, zlib.error):
        return False


def is_leftover(path: Path, name: str) -> bool:
    """Whether an earlier run left `path`, even one that was interrupted or wrote no marker."""
    if is_own(path, name):
        return True
    try:
        if not path.is_file() or _SUBFOLDER.fullmatch(name):
            return False
        if path.stat().st_size == 0:
            return True
        if name == LOG:
            return _is_unmarked_log(path)
        if name == RAY_LOG:
            return RAY_LOG not in read_marker(path.parent) and _has_log(path.parent)
        return _is_cut_short(path, name) and _has_log(path.parent)
    except (OSError, zlib.error):
        return False


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def read_marker(folder: Path) -> dict[str, list[str]]:
    """The checksums that each log in `folder` may have."""
    try:
        return dict(json.loads((folder / MARKER).read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _has_log(folder: Path) -> bool:
    return is_leftover(folder / LOG, LOG)


def _is_unmarked_log(path: Path) -> bool:
    """A launcher's log says how many host processes it starts, and has no other kind of line."""
    lines = path.read_bytes().splitlines()
    all_stamped = all(b'"level": ' in line and b'"timestamp": ' in line for line in lines)
    return all_stamped and any(b'"host_processes": ' in line for line in lines)


def _is_subfolder(path: Path) -> bool:
    names = {child.name for child in path.iterdir()}
    if not names or MARKER in names or _has_log(path) or _is_unstarted_run(path, names):
        return True
    return any(is_own(path / name, name) for name in RESULTS)


def _is_unstarted_run(path: Path, names: set[str]) -> bool:
    """Without markers, a case or seed that never started left only its output."""
    only_output = "output.txt" in names and names <= _SUBFOLDER_FILES
    return only_output and _has_log(path.parent) and not read_marker(path.parent)


def _is_cut_short(path: Path, name: str) -> bool:
    """Older releases streamed these two files in place, so a killed run left their beginnings."""
    if name == "events.parquet":
        head = _head(path)
        has_footer = head != _PARQUET_MAGIC and _tail(path).endswith(_PARQUET_MAGIC)
        return head.startswith(_PARQUET_MAGIC) and not has_footer
    return name == "trace.json.gz" and TRACE_OPENING.encode().startswith(_unzipped_head(path))


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _tail(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
        return file.read()


def _unzipped_head(path: Path) -> bytes:
    """Unlike `gzip`, this reads a file that has no end."""
    return zlib.decompressobj(wbits=zlib.MAX_WBITS | 16).decompress(_head(path))


def _opens_with(pattern: bytes) -> Callable[[Path], bool]:
    return lambda path: re.match(pattern, _head(path), re.DOTALL) is not None


_RECOGNISERS: dict[str, Callable[[Path], bool]] = {
    "summary.json": _opens_with(rb'{\s*"schema": \d+,\s*"fleet": "[^"]*",\s*"exit_status":'),
    "events.parquet": lambda path: b"byways.clock" in _tail(path),
    "trace.json.gz": lambda path: _unzipped_head(path).startswith(TRACE_OPENING.encode()),
    PROGRAMS: lambda path: _unzipped_head(path).startswith(PROGRAMS_OPENING.encode()),
    "report.html": _opens_with(rb"(?i)<!doctype html>.*<title>Byways"),
    "compare.json": _opens_with(rb'{\s*"schema": \d+,\s*"cases": \[(\],\s*"failed"|\s*{\s*"case")'),
    "hunt.json": _opens_with(rb'{\s*"schema": \d+,\s*"schedules": \d+,\s*"failures":'),
    "compare.html": lambda path: b"Share waiting on links" in _tail(path),
}
