"""What fills one device's HBM, as plain data whose size does not grow with the program's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from byways.programs.cost.ir import Op
from byways.programs.cost.schedule import module_path

Role = Literal["outside", "argument", "result", "temporary"]  # to the program that runs

_MOST_POINTS = 400
_MOST_GROUPS = 60  # of one role
_NUMBER = re.compile(r"\d+")


@dataclass(frozen=True, kw_only=True)
class LiveBuffers:
    """One buffer, or several that are alike. With no `label`, all that are too small to list."""

    role: Role
    label: str  # the type and shape of each
    name: str = ""  # an argument's own, or else that of the operation that makes it
    source: str = ""
    count: int = 1
    size_bytes: int  # of all together


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The fullest kernel of a stretch of a program. A loop's kernels count once."""

    kernel: int  # its place in the order in which they run
    temporary_bytes: int
    name: str
    source: str


@dataclass(frozen=True, kw_only=True)
class HbmProfile:
    """A program's temporaries from start to end, and all of its buffers at their peak.

    Arguments and results are held throughout, since XLA allocates results before it starts.
    """

    curve: tuple[CurvePoint, ...]
    buffers: tuple[LiveBuffers, ...]
    vmem_bytes: int  # the part of the listed temporaries that lies in VMEM, and so takes no HBM


@dataclass(frozen=True, kw_only=True)
class HbmPeak:
    """All that a device held, and was asked for, at a run's peak or when a request overflowed."""

    name: str  # of the program, or "an upload" or "a transfer"
    program: str  # its id, if it is a program
    device: int
    overflows: bool
    needed_bytes: int  # the sum of `buffers`, less `vmem_bytes`
    needed_bytes_range: tuple[int, int]
    vmem_bytes: int
    buffers: tuple[LiveBuffers, ...]


def name_of(op: Op) -> str:
    return "/".join((*module_path(op.scope), op.name))


def curve_of(temporary_bytes: NDArray[np.int64], ops: Sequence[Op]) -> tuple[CurvePoint, ...]:
    """`ops` has each kernel's main operation. Thinning keeps the peak."""
    stride = len(ops) // _MOST_POINTS + 1
    kernels = (
        start + int(temporary_bytes[start : start + stride].argmax())
        for start in range(0, len(ops), stride)
    )
    return tuple(
        CurvePoint(
            kernel=kernel,
            temporary_bytes=int(temporary_bytes[kernel]),
            name=name_of(ops[kernel]),
            source=ops[kernel].source,
        )
        for kernel in kernels
    )


def grouped(buffers: Iterable[LiveBuffers]) -> tuple[LiveBuffers, ...]:
    """Merges buffers that differ only in a layer's number, and lists the largest of each role."""
    alike: dict[tuple[Role, str, str, str], list[LiveBuffers]] = defaultdict(list)
    for each in buffers:
        if each.size_bytes:
            alike[each.role, each.label, _NUMBER.sub("*", each.name), each.source].append(each)
    by_role: dict[Role, list[LiveBuffers]] = defaultdict(list)
    for (role, label, pattern, source), group in alike.items():
        name = group[0].name if len({each.name for each in group}) == 1 else pattern
        by_role[role].append(_merged(group, label=label, name=name, source=source))
    listed = []
    for groups in by_role.values():
        groups.sort(key=lambda group: -group.size_bytes)
        listed += groups[:_MOST_GROUPS]
        if rest := groups[_MOST_GROUPS:]:
            listed.append(_merged(rest, label="", name="", source=""))
    return tuple(sorted(listed, key=lambda group: -group.size_bytes))


def _merged(group: Sequence[LiveBuffers], *, label: str, name: str, source: str) -> LiveBuffers:
    return LiveBuffers(
        role=group[0].role,
        label=label,
        name=name,
        source=source,
        count=sum(each.count for each in group),
        size_bytes=sum(each.size_bytes for each in group),
    )
