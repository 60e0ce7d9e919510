"""Where this user's running fleets leave their addresses, for `byways status` to find."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil


def _folder() -> Path | None:
    """None if it is not ours alone."""
    folder = Path(tempfile.gettempdir(), f"byways-fleets-{os.getuid()}")
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid == os.getuid():
            return folder
    return None


@contextlib.contextmanager
def registered(address: str) -> Iterator[None]:
    if (folder := _folder()) is None:
        yield
        return
    entry = folder / _name(psutil.Process())
    entry.write_text(address)
    try:
        yield
    finally:
        entry.unlink(missing_ok=True)


def running_addresses() -> list[str]:
    """Also clears away the entries of launchers that were killed."""
    folder, addresses = _folder(), []
    for entry in sorted(folder.iterdir()) if folder else ():
        with contextlib.suppress(OSError, ValueError, psutil.Error):
            if _name(psutil.Process(int(entry.name.partition("-")[0]))) == entry.name:
                addresses.append(entry.read_text())
                continue
        entry.unlink(missing_ok=True)
    return addresses


def _name(process: psutil.Process) -> str:
    return f"{process.pid}-{process.create_time():.0f}"  # since process ids are used again
