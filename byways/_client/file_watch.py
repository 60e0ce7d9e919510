"""Follows what a script writes, while it runs in a copy of the user's working folder.

It sees what Python's own functions open, make, rename and remove, and nothing that C code does.
"""

import contextlib
import errno
import json
import os
import sys
import threading
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from byways._client import connection

BOOTSTRAP = "__import__('byways._client.file_watch', fromlist=['main']).main()"

# Metrics that put a script's own saves and restores on the timeline. They take no simulated time.
FILE_WRITTEN = "byways: file written"
FILE_READ_BACK = "byways: file read back"

_EVENTS = frozenset(("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "shutil.rmtree"))
_WRITING = os.O_WRONLY | os.O_RDWR


@dataclass(frozen=True)
class Boundary:
    """Where a run's own files are, and where the user's are. Both are real paths."""

    private: str
    users_folder: str
    marks_timeline: bool


@dataclass(frozen=True)
class Write:
    """A path that a run has written. It was `created` if nothing was there before."""

    path: str
    effect: Literal["created", "changed"]


def main() -> None:
    """Takes its two arguments from the end of the command, and returns."""
    log = Path(sys.argv.pop())
    watch_files(Boundary(**json.loads(sys.argv.pop())), log)


def watch_files(boundary: Boundary, log: Path) -> None:
    """From now on, adds a `Write` to `log` for each path, and protects the user's folder."""
    watch = _Watch(boundary, log)

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if event in _EVENTS:
            watch.note(event, arguments)

    sys.addaudithook(hook)


def read_writes(log: Path) -> list[Write]:
    lines = log.read_text().splitlines() if log.exists() else []
    return [Write(**json.loads(line)) for line in lines]


class _Watch:
    """Is told of each use of a file, just before it happens."""

    def __init__(self, boundary: Boundary, log: Path) -> None:
        self._boundary = boundary
        self._seen = {write.path for write in read_writes(log)}  # before a restart
        self._created = {write.path for write in read_writes(log) if write.effect == "created"}
        self._log = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        home = os.path.realpath(os.path.expanduser("~"))
        self._ignored = ("/dev/", "/proc/", os.path.join(home, "."))  # the last has caches

    def note(self, event: str, arguments: tuple[Any, ...]) -> None:
        if not isinstance(arguments[0], str | bytes | os.PathLike):
            return
        if event == "open":
            self._note_open(_real(arguments[0]), flags=arguments[2])
        elif arguments[-1] not in (None, -1):  # relative to a descriptor, as within rmtree
            return
        elif event == "os.rename":
            self._note_write(_real_parent(arguments[0]))
            if self._note_write(_real_parent(arguments[1])):
                self._mark(FILE_WRITTEN)
        elif os.path.lexists(arguments[0]) != (event == "os.mkdir"):  # or it will fail
            self._note_write(_real_parent(arguments[0]))

    def _note_open(self, path: str, flags: int) -> None:
        if not flags & _WRITING:
            if not os.path.isdir(path) and any(_is_within(path, seen) for seen in self._seen):
                self._mark(FILE_READ_BACK)
        elif self._note_write(path) and not flags & os.O_APPEND:  # a log is no checkpoint
            self._mark(FILE_WRITTEN)

    def _note_write(self, path: str) -> bool:
        """Returns whether it is a file that matters."""
        is_private = _is_within(path, self._boundary.private)
        is_users = not is_private and _is_within(path, self._boundary.users_folder)
        if "__pycache__" in path or (not is_private and path.startswith(self._ignored)):
            return False
        is_new = not os.path.lexists(path)
        if is_users and not is_new and not any(_is_within(path, own) for own in self._created):
            reason = "Byways keeps this run from changing your file; write to $BYWAYS_SCRATCH"
            raise PermissionError(errno.EACCES, reason, path)
        if path not in self._seen:
            self._seen.add(path)
            if is_new:
                self._created.add(path)
            write = Write(path=path, effect="created" if is_new else "changed")
            os.write(self._log, json.dumps(asdict(write)).encode() + b"\n")
        return True

    def _mark(self, name: str) -> None:
        """Other threads write at no set simulated time."""
        link = connection.current()
        is_main = threading.current_thread() is threading.main_thread()
        if self._boundary.marks_timeline and is_main and link and link.open_client is not None:
            with contextlib.suppress(RuntimeError):  # the script's next request will tell it why
                link.call(kind="metric", name=name, value=0)


def _real(path: Any) -> str:
    return os.path.realpath(os.fsdecode(path))


def _real_parent(path: Any) -> str:
    """For operations that act on a link itself."""
    folder, name = os.path.split(os.path.abspath(os.fsdecode(path)))
    return os.path.join(os.path.realpath(folder), name)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(os.path.join(folder, ""))
