"""The HBM that one device needs while a program runs, from the lifetimes of its buffers."""

import bisect
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from byways.cluster.calibration import VMEM_TEMPORARIES_SHARE
from byways.cluster.chips import Chip
from byways.programs.cost.fusion import Plan
from byways.programs.cost.ir import Port, Program, Tensor
from byways.programs.cost.memory_layouts import Layouts
from byways.programs.cost.memory_layouts import padded_bytes as padded_bytes
from byways.programs.cost.memory_lifetimes import Lifetime, Walk
from byways.programs.cost.memory_profile import (
    HbmProfile,
    LiveBuffers,
    Role,
    curve_of,
    grouped,
    name_of,
)

_LISTED_BUFFERS = 8
_BORROWERS = 1024  # only so many of the largest temporaries look for room in a result, for speed


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation in one device's HBM, as a report lists it."""

    size_bytes: int
    label: str  # its type and shape
    source: str  # where it comes from

    def as_live(self, role: Role, name: str = "") -> LiveBuffers:
        return LiveBuffers(
            role=role, label=self.label, name=name, source=self.source, size_bytes=self.size_bytes
        )


@dataclass(frozen=True)
class Memory:
    """The memory that a program needs on each device, in the parts that XLA reports."""

    argument_bytes: int
    result_bytes: int
    alias_bytes: int  # the part of the results that reuses donated arguments
    temporary_bytes: int
    host_argument_bytes: int
    host_result_bytes: int
    largest_temporaries: tuple[Buffer, ...]  # at the peak
    argument_names: tuple[str, ...]
    aliased_results: tuple[int, ...]  # the positions of those that `alias_bytes` counts
    profile: HbmProfile

    @property
    def peak_bytes(self) -> int:
        return self.argument_bytes + self.result_bytes - self.alias_bytes + self.temporary_bytes


def buffer_of(tensor: Tensor, source: str) -> Buffer:
    label = f"{tensor.dtype}[{','.join(map(str, tensor.shape))}]"
    return Buffer(size_bytes=padded_bytes(tensor.dtype, tensor.shape), label=label, source=source)


def largest(buffers: Iterable[Buffer]) -> tuple[Buffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: -buffer.size_bytes)[:_LISTED_BUFFERS])


def program_memory(program: Program, plan: Plan, chip: Chip, on_host: Collection[Tensor]) -> Memory:
    """XLA spends memory to hide transfers, and schedules again without that if it does not fit."""
    layouts = Layouts(plan, chip)
    overlapped = _memory(program, plan, chip, Walk(layouts, on_host, overlap=True))
    if overlapped.peak_bytes <= chip.usable_hbm_bytes:
        return overlapped
    compact = _memory(program, plan, chip, Walk(layouts, on_host, overlap=False))
    return min(compact, overlapped, key=lambda memory: memory.peak_bytes)


@dataclass(kw_only=True)
class _Room:
    """A result's allocation. Until the result is written, it holds one temporary at a time."""

    size_bytes: int
    busy: int  # a bit for each step


@dataclass(frozen=True, kw_only=True)
class _Results:
    """Where a program's results lie."""

    aliased: list[int]  # the positions of those in donated arguments
    rooms: list[_Room]  # the others
    buffers: set[Lifetime]  # those that are a result's allocation, and so no temporaries


def _place_results(program: Program, plan: Plan, walk: Walk) -> _Results:
    donated = [port for port in program.arguments if port.donated and port.on_device]
    buffers = walk.program(plan, [port.tensor for port in donated])
    spare_sizes = Counter(_device_bytes([port]) for port in donated)
    aliased = []
    rooms = []
    placed = set()
    for index, (port, tensor) in enumerate(zip(program.results, plan.block.results, strict=True)):
        size_bytes = _device_bytes([port])
        lifetime = buffers.get(tensor)
        if lifetime and not (port.on_device and walk.layouts.lies_as_result(tensor)):
            lifetime = None  # the last step copies it
        if spare_sizes[size_bytes]:
            spare_sizes[size_bytes] -= 1
            aliased.append(index)
            # A value that it overwrites was made while the donated argument still held the room.
            if lifetime and not lifetime.is_overwritten:
                placed.add(lifetime)
        elif lifetime:
            placed.add(lifetime)
            rooms.append(_Room(size_bytes=size_bytes, busy=_steps(lifetime.first, walk.steps)))
        else:
            last_step = max(walk.steps - 1, 0)
            rooms.append(_Room(size_bytes=size_bytes, busy=_steps(last_step, walk.steps)))
    return _Results(aliased=aliased, rooms=rooms, buffers=placed)


def _memory(program: Program, plan: Plan, chip: Chip, walk: Walk) -> Memory:
    results = _place_results(program, plan, walk)
    temporaries = [lifetime for lifetime in walk.lifetimes if lifetime not in results.buffers]
    in_hbm, held = _in_hbm(_without_borrowers(temporaries, results.rooms), walk.steps, chip)
    temporary_bytes = int(in_hbm.max())
    at_peak = [_buffer_in(lifetime).as_live("temporary", name_of(lifetime.op)) for lifetime in held]
    return Memory(
        argument_bytes=_device_bytes(program.arguments),
        result_bytes=_device_bytes(program.results),
        alias_bytes=_device_bytes(program.results[index] for index in results.aliased),
        temporary_bytes=temporary_bytes,
        host_argument_bytes=_host_bytes(program.arguments),
        host_result_bytes=_host_bytes(program.results),
        largest_temporaries=largest(map(_buffer_in, held)),
        argument_names=tuple(port.name for port in program.arguments),
        aliased_results=tuple(results.aliased),
        profile=HbmProfile(
            curve=curve_of(in_hbm, walk.ops),
            buffers=grouped([*_port_buffers(program, set(results.aliased)), *at_peak]),
            vmem_bytes=sum(lifetime.size_bytes for lifetime in held) - temporary_bytes,
        ),
    )


def _buffer_in(lifetime: Lifetime) -> Buffer:
    return replace(buffer_of(lifetime.tensor, lifetime.op.source), size_bytes=lifetime.size_bytes)


def _port_buffers(program: Program, aliased: Collection[int]) -> Iterator[LiveBuffers]:
    for port in program.arguments:
        if port.on_device:
            yield buffer_of(port.tensor, "").as_live("argument", port.name)
    sources = {tensor: op.source for op in program.body.ops for tensor in op.outputs}
    for index, (port, made) in enumerate(zip(program.results, program.body.results, strict=True)):
        if port.on_device and index not in aliased:
            yield buffer_of(port.tensor, sources.get(made, "")).as_live("result")


def _steps(first: int, last: int) -> int:
    return ((1 << (last - first + 1)) - 1) << first


def _without_borrowers(temporaries: Iterable[Lifetime], rooms: Iterable[_Room]) -> list[Lifetime]:
    """As XLA does, gives each temporary, largest first, the smallest room that is free."""
    by_size = sorted(temporaries, key=lambda lifetime: -lifetime.size_bytes)
    rooms = sorted(rooms, key=lambda room: room.size_bytes)
    sizes = [room.size_bytes for room in rooms]
    left = []
    for lifetime in by_size[:_BORROWERS]:
        steps = _steps(lifetime.first, lifetime.last)
        large_enough = rooms[bisect.bisect_left(sizes, lifetime.size_bytes) :]
        if room := next((room for room in large_enough if not room.busy & steps), None):
            room.busy |= steps
        else:
            left.append(lifetime)
    return left + by_size[_BORROWERS:]


def _in_hbm(
    temporaries: Sequence[Lifetime], steps: int, chip: Chip
) -> tuple[NDArray[np.int64], list[Lifetime]]:
    """The bytes in HBM at each step, and the buffers at the peak. VMEM takes some small ones."""
    vmem_bytes = round(chip.vmem_bytes * VMEM_TEMPORARIES_SHARE)
    if chip.is_megacore:  # fitted to the attention rows of kernels.csv for v5p, and assumed for v4
        vmem_bytes = 0
    small = [lifetime for lifetime in temporaries if lifetime.size_bytes <= vmem_bytes]
    in_vmem = np.minimum(_held_bytes(small, steps), vmem_bytes)
    in_hbm = _held_bytes(temporaries, steps) - in_vmem
    step = int(in_hbm.argmax())
    held = [lifetime for lifetime in temporaries if lifetime.first <= step <= lifetime.last]
    if in_vmem[step] < vmem_bytes:
        held = [lifetime for lifetime in held if lifetime.size_bytes > vmem_bytes]
    return in_hbm, held


def _held_bytes(lifetimes: Iterable[Lifetime], steps: int) -> NDArray[np.int64]:
    changes = [0] * (steps + 1)
    for lifetime in lifetimes:
        changes[lifetime.first] += lifetime.size_bytes
        changes[lifetime.last + 1] -= lifetime.size_bytes
    return np.cumsum(changes, dtype=np.int64)


def _device_bytes(ports: Iterable[Port]) -> int:
    return sum(padded_bytes(p.tensor.dtype, p.tensor.shape) for p in ports if p.on_device)


def _host_bytes(ports: Iterable[Port]) -> int:
    return sum(padded_bytes(p.tensor.dtype, p.tensor.shape) for p in ports if not p.on_device)
