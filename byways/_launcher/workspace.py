"""A copy of the user's working folder, so that runs neither harm it nor share files."""

import contextlib
import os
import re
import shutil
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from byways._client.file_watch import Boundary, Write
from byways._client.script import Script
from byways._launcher.fleet import FleetOptions

# Whatever is past these limits is linked, and can be read but not changed.
_MOST_ENTRIES = 2000
_MOST_BYTES = 256 * 2**20
_ALWAYS_LINKED = (".git", "byways-runs", "node_modules")
_SOURCE_PREFIX = "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX"  # which JAX cuts from files' names


@dataclass(frozen=True)
class Footprint:
    """What a run wrote that `byways run` would leave behind, for the next run to find."""

    in_folders: tuple[str, ...] = ()  # the working folder and the temporary one
    replaced: tuple[str, ...] = ()  # the user's files among those
    outside: tuple[str, ...] = ()  # which runs that overlap would share


class Workspace:
    """A working folder and a temporary folder under `root`, which `reset` makes new again."""

    def __init__(self, root: Path, users_folder: Path) -> None:
        self._root = root.resolve()
        self._users_folder = users_folder.resolve()
        self.working_folder = self._root / "work" / (self._users_folder.name or "root")
        self.temporary_folder = self._root / "tmp"
        self.environment = {"PWD": str(self.working_folder), "TMPDIR": str(self.temporary_folder)}
        if _SOURCE_PREFIX not in os.environ:  # or each copy's programs would miss the cache
            self.environment[_SOURCE_PREFIX] = f"^{re.escape(str(self.working_folder))}/"
        self.temporary_folder.mkdir(parents=True)
        self._copy()
        for neighbour in _listing(self._users_folder.parent):  # for paths such as ../data
            with contextlib.suppress(FileExistsError):
                (self.working_folder.parent / neighbour.name).symlink_to(neighbour)

    def boundary(self, *, marks_timeline: bool) -> Boundary:
        return Boundary(
            private=str(self._root),
            users_folder=str(self._users_folder),
            marks_timeline=marks_timeline,
        )

    def relocated(self, script: Script) -> Script:
        """Paths into the user's folder, the script's own included, now lead into the copy."""
        program = script.program
        if script.kind == "file":
            program = self._moved(os.path.abspath(self._users_folder / program))
        return replace(
            script,
            program=program,
            arguments=tuple(map(self._moved, script.arguments)),
            assignments=tuple(map(self._moved, script.assignments)),
        )

    def reset(self, writes: Sequence[Write]) -> Footprint:
        """Undoes a run. Elsewhere, it removes only what that run was seen to create."""
        now = dict(_states(self.working_folder))
        added = sorted(now.keys() - self._states.keys())
        replaced = sorted(path for path, state in self._states.items() if now.get(path) != state)
        left = [self.temporary_folder / name for name in sorted(os.listdir(self.temporary_folder))]
        outside = [write for write in writes if not Path(write.path).is_relative_to(self._root)]
        created = [Path(write.path) for write in outside if write.effect == "created"]
        for path in (*added, *left, *created):
            _remove(path)
        if replaced:
            _remove(self.working_folder)
            self._copy()
        left = [path for path in left if not path.name.startswith("byways-")]
        return Footprint(
            in_folders=tuple(map(self._shown, (*added, *replaced, *left))),
            replaced=tuple(map(self._shown, replaced)),
            outside=tuple(write.path for write in outside),
        )

    def _moved(self, word: str) -> str:
        """Of a path, or of KEY=PATH."""
        key, equals, path = word.partition("=") if not word.startswith("/") else ("", "", word)
        if not equals:
            key, path = "", word
        if path.startswith("../../"):
            path = os.path.normpath(self._users_folder / path)
        if Path(path).is_relative_to(self._users_folder) and self._users_folder.name:
            ending = "/" if path.endswith("/") else ""
            path = f"{self.working_folder / Path(path).relative_to(self._users_folder)}{ending}"
        return f"{key}{equals}{path}"

    def _shown(self, path: Path) -> str:
        if path.is_relative_to(self.working_folder):
            return str(path.relative_to(self.working_folder))
        return f"$TMPDIR/{path.name}"

    def _copy(self) -> None:
        """Nearest first, so that the limits fall on what is deep inside."""
        self.working_folder.mkdir(parents=True)
        folders = deque([(self._users_folder, self.working_folder)])
        entries_left = _MOST_ENTRIES
        bytes_left = _MOST_BYTES
        while folders:
            source, target = folders.popleft()
            for path in _listing(source):
                if self._root.is_relative_to(path):
                    continue
                copy = target / path.name
                if _is_plain_folder(path) and (count := len(_listing(path))) <= entries_left:
                    entries_left -= count
                    copy.mkdir()
                    folders.append((path, copy))
                else:
                    bytes_left -= _copy_or_link(path, copy, bytes_left)
        self._states = dict(_states(self.working_folder))


def with_absolute_cache(options: FleetOptions) -> FleetOptions:
    """So that the cache stays where it is when the working folder changes."""
    config = options.config
    if not config.cache.dir:
        return options
    folder = os.path.abspath(os.path.expanduser(config.cache.dir))
    cache = config.cache.model_copy(update={"dir": folder})
    return replace(options, config=config.model_copy(update={"cache": cache}))


def _is_plain_folder(path: Path) -> bool:
    if path.is_symlink() or not os.path.isdir(path) or path.name in _ALWAYS_LINKED:
        return False
    return not os.path.exists(path / "pyvenv.cfg")


def _copy_or_link(path: Path, copy: Path, most_bytes: int) -> int:
    """Returns the bytes that it copied."""
    with contextlib.suppress(FileNotFoundError, PermissionError):
        if path.is_file() and not path.is_symlink() and path.stat().st_size <= most_bytes:
            return Path(shutil.copy2(path, copy)).stat().st_size
    copy.symlink_to(path)
    return 0


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.name != "__pycache__")
    except OSError:
        return []


def _states(folder: Path) -> Iterator[tuple[Path, tuple[int, int] | None]]:
    """Everything below `folder`, with each file's size and the time of its last change."""
    for entry in os.scandir(folder) if folder.is_dir() else ():
        if not entry.is_dir(follow_symlinks=False):
            status = entry.stat(follow_symlinks=False)
            yield Path(entry.path), (status.st_size, status.st_ctime_ns)
        elif entry.name != "__pycache__":
            yield Path(entry.path), None
            yield from _states(Path(entry.path))


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()
