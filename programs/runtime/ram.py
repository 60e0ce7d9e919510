"""This machine's real memory, so that what cannot fit is refused before it is allocated."""

import contextlib
from functools import cache
from pathlib import Path

import psutil

from byways.cluster.units import size_text
from byways.programs.graph import Failure

_UNCHECKED_BYTES = 64 * 2**20  # asking the system costs more than running a tiny program
_CGROUP = Path("/sys/fs/cgroup")


@cache
def total_bytes() -> int:
    """The machine's memory, or its container's."""
    total: int = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # no container, or no limit
        return min(total, int((_CGROUP / "memory.max").read_text()))
    return total


def available_bytes() -> int:
    """What can be allocated without swapping."""
    available: int = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError, KeyError):  # no container
        used = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(available, total_bytes() - int(used["anon"]) - int(used["shmem"]))
    return available


def shortage(what: str, needed_bytes: int, free_bytes: int) -> Failure:
    return Failure(
        "RESOURCE_EXHAUSTED",
        f"{what} needs {size_text(needed_bytes)} of real memory, and only {size_text(free_bytes)} "
        "is free. That is no limit of the TPUs: run with --shapes-only to get times and HBM "
        "without the values",
    )


def check_room(what: str, needed_bytes: int) -> Failure | None:
    if needed_bytes <= _UNCHECKED_BYTES or needed_bytes <= (free_bytes := available_bytes()):
        return None
    return shortage(what, needed_bytes, free_bytes)
