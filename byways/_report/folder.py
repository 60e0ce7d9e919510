"""Writes to a results folder, where Byways replaces only what Byways wrote.

The script may use the folder too. If it takes one of Byways' names during a run, its file stays,
and Byways' goes beside it as `byways-NAME`.
"""

import contextlib
import io
import itertools
import json
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

import structlog

from byways._report import ownership
from byways._report.ownership import LOG, MARKER, RAY_LOG, RESULTS, RUN_FILES
from byways.cluster.errors import ConfigError

_log_lock = threading.RLock()  # a signal handler may log too


def prepare_folder(out: Path, option: str, names: Sequence[str] = RUN_FILES) -> Path:
    """Claims `names` in `out`, starts an empty log there, and returns the absolute path.

    Raises `ConfigError`, naming `option`, if the user has a file by one of those names.
    """
    try:
        out.mkdir(parents=True, exist_ok=True)
        if (taken := next(_users_files(out, names), None)) is not None:
            raise ConfigError(
                f"{option} {out}: Byways would replace {taken}, which it did not write; "
                "move that away, or choose another folder"
            )
        _remove_leftovers(out, [RAY_LOG, LOG])
        _replace(out / LOG, b"")
        _write_marker(out, {LOG: [ownership.checksum(b"")]})
    except OSError as error:
        raise ConfigError(
            f"{option} {out}: {error.strerror}; valid is a folder that can be written to"
        ) from None
    return out.absolute()


def comparison_names(cases: int) -> list[str]:
    """What `byways compare` writes, for `prepare_folder`."""
    return ["compare.json", "compare.html", LOG, RAY_LOG, *(f"case-{i}" for i in range(cases))]


def sweep_names(seeds: Iterable[int]) -> list[str]:
    """What a sweep over seeds writes, for `prepare_folder`."""
    return [LOG, RAY_LOG, *(f"seed-{seed}" for seed in seeds)]


def claim_subfolder(out: Path, name: str) -> Path:
    """Makes the folder `case-N` or `seed-N`, with no results of an earlier run in it."""
    path = _free_path(out, name)
    path.mkdir(parents=True, exist_ok=True)
    remove_results(path)
    _write_marker(path, ownership.read_marker(path))
    return path


def remove_results(out: Path) -> None:
    """Removes an earlier run's results, so that nobody takes them for this run's."""
    _remove_leftovers(out, RESULTS)


def write_result(out: Path, name: str, content: bytes | IO[bytes]) -> Path:
    """Writes a whole file or none, and returns where. Raises `OSError`."""
    out.mkdir(parents=True, exist_ok=True)
    path = _free_path(out, name)
    _replace(path, content)
    if path.name != name:
        _say_moved(out / name, path)
    return path


def find_result(out: Path, name: str) -> Path:
    """Where `write_result` put `name`. If it is nowhere, the usual path."""
    paths = (out / name, *_moved_files(out, name))
    return next((path for path in paths if ownership.is_own(path, name)), out / name)


def describe_write_error(out: Path, names: Iterable[str], error: OSError) -> str:
    return (
        f"Could not write {', '.join(names)} to {out}: {error.strerror or error}. "
        "Free some space there, or choose another folder for the results."
    )


def append_log(out: Path | None, line: str) -> None:
    """Adds a line to `log.jsonl`. Never raises: a line that cannot be written is dropped."""
    _append(out, LOG, line.removesuffix("\n") + "\n")


class RayLog(io.TextIOBase):
    """A stream to `ray.log`, for `redirect_stdout`. Like `append_log`, it never raises."""

    def __init__(self, out: Path | None) -> None:
        self._out = out
        self.write("")

    def write(self, text: str) -> int:
        _append(self._out, RAY_LOG, text)
        return len(text)


def _append(out: Path | None, name: str, text: str) -> None:
    """Does not make a missing folder, since a script that removed it may be about to."""
    if out is None:
        return
    with _log_lock, contextlib.suppress(OSError):
        path = _free_path(out, name)
        is_new = not path.exists()
        before = b"" if is_new else path.read_bytes()
        added = text.encode(errors="backslashreplace")
        # The marker goes first and allows both states, in case this process is killed in between.
        # An empty log is not among them: the script may have opened that name for writing.
        states = [before, before + added] if before else [added]
        checksums = [ownership.checksum(state) for state in states]
        _write_marker(out, ownership.read_marker(out) | {path.name: checksums})
        with path.open("ab", buffering=0) as file:
            if file.write(added) < len(added):  # the disk is full
                file.truncate(len(before))
        if is_new and path.name != name:
            _say_moved(out / name, path)


def _say_moved(usual: Path, actual: Path) -> None:
    structlog.get_logger().warning(f"{usual} is not Byways' file, so Byways wrote {actual.name}")


def _users_files(out: Path, names: Iterable[str]) -> Iterator[Path]:
    for name in names:
        path = out / name
        if os.path.lexists(path) and not ownership.is_leftover(path, name):
            yield path
        elif path.is_dir():
            yield from _users_files(path, RUN_FILES)


def _remove_leftovers(out: Path, names: Iterable[str]) -> None:
    for name in names:
        if ownership.is_leftover(out / name, name):
            (out / name).unlink()
        for path in _moved_files(out, name):
            if ownership.is_own(path, name):
                path.unlink()


def _moved_files(out: Path, name: str) -> list[Path]:
    return sorted(out.glob(f"byways-*{name}"))


def _free_path(out: Path, name: str) -> Path:
    numbered = (f"byways-{number}-{name}" for number in itertools.count(2))
    paths = (out / choice for choice in itertools.chain([name, f"byways-{name}"], numbered))
    return next(path for path in paths if not os.path.lexists(path) or ownership.is_own(path, name))


def _write_marker(out: Path, checksums: dict[str, list[str]]) -> None:
    _replace(out / MARKER, json.dumps(checksums).encode())


def _replace(path: Path, content: bytes | IO[bytes]) -> None:
    """Not through `tempfile`, whose files only their owner can read."""
    draft = path.with_name(f".byways-{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            shutil.copyfileobj(io.BytesIO(content) if isinstance(content, bytes) else content, file)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
