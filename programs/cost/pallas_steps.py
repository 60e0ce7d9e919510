"""Follows a Pallas kernel over its grid, to find what each step runs and what it copies.

All steps of the grid are followed at once, as the lanes of NumPy arrays. A trip of a loop that
starts DMAs is a step too, since that is how a kernel builds a pipeline of its own.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from byways.cluster.chips import LANES, SUBLANES
from byways.programs.cost import pallas_scalars
from byways.programs.cost.mxu import Matmul
from byways.programs.cost.pallas import (
    Copy,
    Instruction,
    PallasKernel,
    Region,
    VectorWork,
    Window,
)
from byways.programs.cost.pallas_scalars import DATA, Scalar, Table
from byways.programs.tiling import Shape

Floats = NDArray[np.float64]

_MAX_LANES = 2**16  # a larger grid is sampled
_MAX_TRIPS = 256  # that are followed, of a loop and the loops in it; later ones repeat them
_MAX_LANE_TRIPS = 2**19

_DECLARED = "a Pallas kernel that could not be read costs what its cost_estimate declares"
_DATA_GRID = "a Pallas kernel's grid, whose size is data, has a step for each prefetched scalar"
_DATA_INDEX = "a Pallas kernel's block indices that are data all differ"
_DATA_BRANCH = "a Pallas kernel's branches on data do the most work"
_DATA_LOOP = "a Pallas kernel's loop whose length is data runs once"
_DATA_READ = "a Pallas kernel's loop whose length is data reads its arrays in HBM once"
_REMOTE = "a Pallas kernel's copies to other devices are as quick as copies to HBM"


@dataclass(frozen=True, kw_only=True, eq=False)
class Steps:
    """What one call of a kernel does. Each array has a row for each kind of step."""

    counts: Floats
    regions: tuple[VectorWork, ...]
    runs: Floats  # of each region, in one step
    copied_bytes: Floats  # while the step computes
    copies: Floats
    exposed_bytes: float  # in all, that no step hides: the first and last blocks, for example
    parallel_steps: int  # how many parts the grid has that cores may share
    assumptions: tuple[str, ...]

    @property
    def region_runs(self) -> Floats:
        return self.counts @ self.runs


def declared_steps(cost_estimate: Mapping[str, int]) -> Steps:
    """One step that does what the kernel's author declared, as a matmul that fills any MXU."""
    side = 2 * LANES
    rows = cost_estimate["flops"] // (2 * side**2)
    work = VectorWork(
        matmuls=(Matmul(batch=1, rows=rows, depth=side, columns=side, dtype="bfloat16", passes=1),),
        transcendentals=cost_estimate["transcendentals"] / (SUBLANES * LANES),
    )
    return Steps(
        counts=np.ones(1),
        regions=(work,),
        runs=np.ones((1, 1)),
        copied_bytes=np.array([cost_estimate["bytes_accessed"]], dtype=float),
        copies=np.ones(1),
        exposed_bytes=0,
        parallel_steps=2**31,
        assumptions=(_DECLARED,),
    )


def follow(
    kernel: PallasKernel,
    operands: Sequence[NDArray[np.int64] | None],
    table_shapes: Sequence[Shape],
    assumptions: tuple[str, ...],
) -> Steps:
    """`operands` are the grid's computed sizes and then the kernel's tables, or None for data."""
    frozen = tuple(None if values is None else values.tobytes() for values in operands)
    return _follow(kernel, frozen, tuple(table_shapes), assumptions)


@lru_cache(maxsize=64)  # a model calls the same kernel in each layer
def _follow(
    kernel: PallasKernel,
    operands: tuple[bytes | None, ...],
    table_shapes: tuple[Shape, ...],
    assumptions: tuple[str, ...],
) -> Steps:
    values = (None if raw is None else np.frombuffer(raw, np.int64) for raw in operands)
    grid = []
    for size in kernel.grid:
        if size is None and (computed := next(values)) is not None:
            size = max(int(computed[0]), 0)
        elif size is None:
            size = max(map(math.prod, table_shapes), default=1)
            assumptions += (_DATA_GRID,)
        grid.append(size)
    tables = dict(zip(kernel.tables, map(Table, table_shapes, values), strict=True))
    return _Follower(kernel, tuple(grid), tables, assumptions).steps()


class _Step:
    """The sums for one step of a pipeline, by lane."""

    def __init__(self, counts: Any) -> None:
        self.counts = counts  # how many steps of the whole call each lane stands for
        self.runs: dict[Region, Any] = defaultdict(float)
        self.copied_bytes: Any = 0.0
        self.copies: Any = 0.0
        self.data_conditions: list[Any] = []  # the stand-ins of those that guard matmuls

    def add_copy(self, size_bytes: int, times: Any) -> None:
        self.copied_bytes = self.copied_bytes + size_bytes * times
        self.copies = self.copies + times


class _Follower:
    """Runs a kernel's scalar program. `times` is always how often a lane runs it in this step."""

    def __init__(
        self,
        kernel: PallasKernel,
        grid: tuple[int, ...],
        tables: Mapping[int, Table],
        assumptions: tuple[str, ...],
    ) -> None:
        self._kernel = kernel
        self._grid = grid
        self._operand_tables = tables
        self._assumptions = list(assumptions)
        self._total = math.prod(grid)
        self._positions = _sample(self._total)
        self._step = _Step(self._total / max(len(self._positions), 1))
        self._steps = [self._step]
        self._values: dict[int, Scalar] = {}
        self._tables: dict[int, Table] = {}
        self._arrays_read: set[int | None] = set()  # by loops whose length is data
        self._exposed_bytes = 0.0
        self._trips_left = min(_MAX_TRIPS, _MAX_LANE_TRIPS // max(len(self._positions), 1))

    def steps(self) -> Steps:
        exposed_bytes = sum(self._move(window) for window in self._kernel.windows)
        self._call(self._kernel.body, self._positions)
        ran = dict.fromkeys(region for step in self._steps for region in step.runs)
        regions = [region for region in ran if region.work != VectorWork()]
        counts, rows = _distinct(self._steps, regions, self._positions)
        return Steps(
            counts=counts,
            regions=tuple(region.work for region in regions),
            runs=rows[:, 2:],
            copied_bytes=rows[:, 0],
            copies=rows[:, 1],
            exposed_bytes=exposed_bytes + self._exposed_bytes,
            parallel_steps=math.prod(self._grid[axis] for axis in self._kernel.parallel_axes),
            assumptions=tuple(dict.fromkeys(self._assumptions)),
        )

    def _move(self, window: Window) -> float:
        """A step fetches the next one's inputs, and writes the last one's outputs.

        Returns the bytes that no step hides.
        """
        if window.index_map is None or self._total == 0:
            return window.size_bytes
        neighbours = self._positions + (-1 if window.is_output else 1)
        here = self._call(window.index_map, self._positions)
        there = self._call(window.index_map, np.clip(neighbours, 0, self._total - 1))
        changes = np.zeros(len(self._positions), dtype=bool)
        for index, other in zip(here, there, strict=True):
            changes |= index.value != other.value
            if index.is_data:
                self._assumptions.append(_DATA_INDEX)
        if not window.is_pipelined:
            return window.size_bytes * (1 + self._in_all(changes))
        self._step.add_copy(window.size_bytes, changes)
        return window.size_bytes

    def _call(self, function: Region, positions: NDArray[np.int64]) -> list[Scalar]:
        indices = [
            Scalar(positions // max(math.prod(self._grid[axis + 1 :]), 1) % size if size > 1 else 0)
            for axis, size in enumerate(self._grid)
        ]
        operands = enumerate(function.arguments[len(indices) :])
        tables = self._operand_tables
        self._tables = {number: tables[i] for i, number in operands if i in tables}
        self._values = {number: Scalar(value) for number, value in function.constants.items()}
        return self._run(function, indices, times=1.0)

    def _run(self, region: Region, arguments: Sequence[Scalar], times: Any) -> list[Scalar]:
        values = self._values
        values.update(zip(region.arguments, arguments, strict=False))
        self._step.runs[region] = self._step.runs[region] + times
        for instruction in region.instructions:
            operands = [values.get(number, DATA) for number in instruction.operands]
            if instruction.regions:
                results = self._control(instruction, operands, times)
                values.update(zip(instruction.results, results, strict=False))
            elif instruction.copy:
                self._copy(instruction.copy, times)
            elif instruction.name == "memref.load":
                table = self._tables.get(instruction.operands[0])
                values[instruction.results[0]] = pallas_scalars.load(table, operands[1:])
            else:
                values[instruction.results[0]] = pallas_scalars.compute(instruction, operands)
        return [values.get(number, DATA) for number in region.results]

    def _copy(self, copy: Copy, times: Any) -> None:
        if copy.is_exposed:
            self._exposed_bytes += copy.waited_bytes * self._in_all(times)
        elif copy.waited_bytes:
            self._step.add_copy(copy.waited_bytes, times)
        elif copy.is_remote:
            self._assumptions.append(_REMOTE)

    def _control(self, op: Instruction, operands: list[Scalar], times: Any) -> list[Scalar]:
        match op.name:
            case "scf.if":
                return self._branch(op, operands[0], times)
            case "scf.for":
                return self._for(op, operands, times)
            case "scf.while":
                return self._while(op, operands, times)
        return self._run(op.regions[0], (), times)

    def _branch(self, op: Instruction, condition: Scalar, times: Any) -> list[Scalar]:
        then, otherwise = op.regions
        if condition.is_data:
            return self._data_branch(op, condition, times)
        taken = condition.value != 0
        if not isinstance(taken, np.ndarray):
            return self._run(then if taken else otherwise, (), times)
        results = self._run(then, (), times * taken)
        return _merge(taken, results, self._run(otherwise, (), times * ~taken))

    def _data_branch(self, op: Instruction, condition: Scalar, times: Any) -> list[Scalar]:
        """Of two `pl.when` with matmuls, on a condition and on its opposite, only one runs."""
        self._assumptions.append(_DATA_BRANCH)
        then = op.regions[0]
        costliest = max(op.regions, key=_weight)
        if costliest is then:
            times = times * condition.may_hold
        if _weight(then).flops and not op.results:
            holds = condition.value != 0
            earlier = self._step.data_conditions
            if any(np.any(holds | other) and not np.any(holds & other) for other in earlier):
                return []
            earlier.append(holds)
        results = self._run(costliest, (), times)
        return [Scalar(result.value, is_data=True) for result in results]

    def _for(self, op: Instruction, operands: list[Scalar], times: Any) -> list[Scalar]:
        (body,) = op.regions
        start, stop, stride, *carried = operands
        if start.is_data or stop.is_data or stride.is_data:
            unknown = [DATA] * len(body.arguments)
            self._repeat(body, unknown, times, self._assume_trips(body, times))
            return unknown[1:]
        trips = np.maximum(-((start.value - stop.value) // np.maximum(stride.value, 1)), 0)
        trips = trips * (times > 0)
        budget = self._trips_left
        followed = min(int(np.max(trips, initial=0)), max(budget, 1) if _branches(body) else 1)
        self._trips_left = budget // max(followed, 1)
        repeats = trips / np.maximum(np.minimum(trips, followed), 1)
        for trip in range(followed):
            index = Scalar(start.value + trip * stride.value)
            results = self._repeat(body, [index, *carried], times, repeats * (trip < trips))
            carried = _merge(trip < trips, results, carried)
        self._trips_left = budget
        if np.any(trips > followed):
            return [Scalar(result.value, is_data=True) for result in carried]
        return carried

    def _while(self, op: Instruction, carried: list[Scalar], times: Any) -> list[Scalar]:
        test, body = op.regions
        going: Any = times > 0
        for trip in range(_MAX_TRIPS):
            condition, *passed = self._run(test, carried, times * going)
            if condition.is_data and trip > 0 and not _is_innermost_pipeline(body):
                self._assumptions.append(_DATA_LOOP)
                return [DATA] * len(passed)
            if condition.is_data:
                break
            going = going & (condition.value != 0)
            if not np.any(going):
                return passed
            carried = _merge(going, self._repeat(body, passed, times, going * 1.0), carried)
        unknown = [DATA] * len(body.arguments)
        self._repeat(body, unknown, times, going * self._assume_trips(body, times * going))
        return unknown

    def _repeat(
        self, body: Region, arguments: Sequence[Scalar], times: Any, repeats: Any
    ) -> list[Scalar]:
        """Follows one trip of a loop, which stands for `repeats` of them."""
        if not _is_pipeline(body):
            self._step.data_conditions.clear()
            return self._run(body, arguments, times * repeats)
        outer = self._step
        self._step = _Step(outer.counts * times * repeats)
        self._steps.append(self._step)
        results = self._run(body, arguments, times=(times * repeats > 0) * 1.0)
        self._step = outer
        return results

    def _assume_trips(self, body: Region, times: Any) -> float:
        """The trips of a loop whose length is data, such as one over a sequence's pages."""
        copies = [op.copy for op in body.walk() if op.copy]
        arrays = {copy.array: copy.array_bytes for copy in copies}
        array_bytes = sum(arrays.values())
        trip_bytes = sum(copy.waited_bytes for copy in copies)
        if not (array_bytes and trip_bytes and _is_innermost_pipeline(body)):
            self._assumptions.append(_DATA_LOOP)
            return 1
        self._assumptions.append(_DATA_READ)
        if self._arrays_read.issuperset(arrays):  # Pallas lowers one loop as two, to unroll it
            return 0
        self._arrays_read.update(arrays)
        return max(array_bytes / (trip_bytes * max(self._in_all(times), 1)), 1)

    def _in_all(self, times: Any) -> float:
        """How often something runs in the whole call."""
        return float(np.broadcast_to(self._step.counts * times, self._positions.shape).sum())


def _sample(total: int) -> NDArray[np.int64]:
    """All positions in a grid, or one at random from each of many equal stretches."""
    if total <= _MAX_LANES:
        return np.arange(total)
    offsets = np.random.default_rng(0).random(_MAX_LANES)
    return ((np.arange(_MAX_LANES) + offsets) * (total / _MAX_LANES)).astype(np.int64)


def _merge(taken: Any, chosen: Sequence[Scalar], others: Sequence[Scalar]) -> list[Scalar]:
    if np.all(taken):
        return list(chosen)
    return [
        Scalar(np.where(taken, a.value, b.value), a.is_data or b.is_data)
        for a, b in zip(chosen, others, strict=True)
    ]


@lru_cache(maxsize=1024)
def _branches(region: Region) -> bool:
    """Whether its trips may differ from one another."""
    return any(op.regions for op in region.instructions)


@lru_cache(maxsize=1024)
def _is_pipeline(region: Region) -> bool:
    """Whether it both starts copies and computes."""
    return (
        any(op.copy for op in region.walk())
        and (_weight(region).flops + _weight(region).registers) > 0
    )


def _is_innermost_pipeline(region: Region) -> bool:
    loops = (op for op in region.walk() if op.name in ("scf.for", "scf.while"))
    return _is_pipeline(region) and not any(_is_pipeline(op.regions[-1]) for op in loops)


class _Weight(NamedTuple):
    """Orders branches by their FLOPs, then their other vector work, and then their copies."""

    flops: int
    registers: float
    copied_bytes: int


@lru_cache(maxsize=1024)
def _weight(region: Region) -> _Weight:
    works = [region.work, *(inner.work for op in region.walk() for inner in op.regions)]
    return _Weight(
        flops=sum(matmul.flops for work in works for matmul in work.matmuls),
        registers=sum(work.arithmetic + work.stores for work in works),
        copied_bytes=sum(op.copy.waited_bytes for op in region.walk() if op.copy),
    )


def _distinct(
    steps: Sequence[_Step], regions: Sequence[Region], lanes: NDArray[np.int64]
) -> tuple[Floats, Floats]:
    """How often each different step is taken, and its bytes, its copies and its regions' runs."""
    tables = []
    for step in steps:
        runs = (step.runs.get(region, 0.0) for region in regions)
        _, *columns = np.broadcast_arrays(lanes, step.counts, step.copied_bytes, step.copies, *runs)
        tables.append(np.stack(columns, axis=-1))
    table = np.concatenate(tables).astype(float)
    table = table[table[:, 0] > 0]
    rows, kinds = np.unique(table[:, 1:], axis=0, return_inverse=True)
    return np.bincount(kinds.ravel(), weights=table[:, 0]).astype(float), rows
