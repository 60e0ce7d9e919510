"""Lets a script start, and import what it needs, while its fleet is still starting.

The launcher holds a lock on a file until the fleet is ready, and the script waits for that lock
before it connects. Scripts import this module, so it loads nothing heavy.
"""

import contextlib
import fcntl
import os
from collections.abc import Iterator

_VARIABLE = "BYWAYS_START_GATE"


def environment(folder: str) -> dict[str, str]:
    """The variables under which a process waits while the gate in `folder` is closed."""
    return {_VARIABLE: _path(folder)}


@contextlib.contextmanager
def closed(folder: str) -> Iterator[None]:
    with open(_path(folder), "w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            os.unlink(file.name)
            fcntl.flock(file, fcntl.LOCK_UN)  # a forked process may share the open file


def wait_until_open() -> None:
    with contextlib.suppress(KeyError, FileNotFoundError), open(os.environ[_VARIABLE]) as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def _path(folder: str) -> str:
    return os.path.join(folder, ".starting")
