"""The one table of values.

A *value* is what one job leaves on a list of devices: a shard on each. Values never change, so an
array that JAX takes apart or puts together is only a list of references to their shards.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from byways.cluster.topology import Fleet
from byways.programs.controller.hosts import HostLink, Task
from byways.programs.controller.ledger import Admission, Demand, Holding, Ledger
from byways.programs.cost.memory import Buffer, padded_bytes
from byways.programs.graph import ArraySpec, Failure, Input, Inputs, Job
from byways.programs.runtime.instructions import OperandId
from byways.programs.tiling import Tiling


@dataclass(frozen=True, slots=True)
class Home:
    """Where some shards of a value were really made. They are lost with that incarnation."""

    host: HostLink
    positions: tuple[int, ...]
    made: Task


@dataclass(eq=False, slots=True)
class Value:
    """All that is known of one value, in simulated and in real terms."""

    number: int
    owner: int  # the client's number
    spec: ArraySpec
    job: Job  # which makes it in simulated time, and holds any simulated failure
    hbm: Holding
    is_real: bool  # False if `--shapes-only` skipped it, and then it has no homes
    ram_bytes: int  # that it surely takes of real memory
    homes: Sequence[Home] = ()
    copies: dict[HostLink, set[int]] = field(default_factory=dict)  # positions, beyond the homes
    failure: Failure | None = None  # set if it was never given to a host, for want of an input
    fetched: dict[HostLink, Task] = field(default_factory=dict)  # a small value's bytes, once read
    users: int = 0  # the client's arrays that refer to it

    def home_of(self, position: int) -> Home:
        return next(home for home in self.homes if position in home.positions)


ShardRef = tuple[Value, int]  # and a position in the value's list of devices


@dataclass(frozen=True, slots=True)
class Array:
    """An array as the client sees it: a whole value, or one shard of some value for each device."""

    spec: ArraySpec
    operand: Value | tuple[ShardRef, ...]

    @classmethod
    def assemble(cls, spec: ArraySpec, refs: Sequence[ShardRef]) -> "Array":
        if len(refs) != len(spec.devices):
            raise ValueError(f"{len(refs)} shards are given for {len(spec.devices)} devices")
        first = refs[0][0]
        is_whole = list(refs) == [(first, i) for i in range(len(first.spec.devices))]
        return cls(spec, first if is_whole else tuple(refs))

    @property
    def values(self) -> Iterable[Value]:
        if isinstance(self.operand, Value):
            return (self.operand,)
        return dict.fromkeys(value for value, _ in self.operand)

    @property
    def is_real(self) -> bool:
        return all(value.is_real for value in self.values)

    @property
    def operand_id(self) -> OperandId:
        if isinstance(self.operand, Value):
            return self.operand.number
        return tuple((value.number, position) for value, position in self.operand)

    def ref(self, position: int) -> ShardRef:
        if isinstance(self.operand, Value):
            return self.operand, position
        return self.operand[position]

    def refs(self) -> list[ShardRef]:
        return list(map(self.ref, range(len(self.spec.devices))))

    def shard(self, position: int) -> "Array":
        spec = self.spec
        if len(spec.devices) == 1:
            return self
        tiling = Tiling.replicated(spec.tiling.shard_shape, 1)
        single = replace(spec, tiling=tiling, devices=(spec.devices[position],))
        return Array(single, (self.ref(position),))

    def homes(self) -> Iterable[Home]:
        if isinstance(self.operand, Value):
            return self.operand.homes
        return [value.home_of(position) for value, position in self.operand if value.homes]


def inputs_of(fleet: Fleet, arrays: Iterable[Array]) -> Inputs:
    """The graph's edges to these arrays. A shard lives and dies with its own slice alone."""
    found: dict[Input, None] = {}
    for array in arrays:
        if isinstance(array.operand, Value):
            found[Input(array.operand.job, array.operand.hbm.place.slices)] = None
        else:
            for value, position in array.operand:
                found[Input(value.job, (fleet.slice_of(value.spec.devices[position]),))] = None
    return tuple(found)


def buffer_of(spec: ArraySpec, source: str) -> Buffer:
    """What one shard takes of HBM."""
    shape = spec.tiling.shard_shape
    size_bytes = 0 if spec.in_host_memory else padded_bytes(spec.dtype, shape)
    return Buffer(size_bytes, f"{spec.dtype}[{','.join(map(str, shape))}]", source)


class ValueTable:
    """Holds every live value. Frees, faults, deaths and departures each go through it once."""

    def __init__(self, fleet: Fleet, drop: Callable[[Sequence[Value]], None]) -> None:
        """`drop` has the hosts forget some values."""
        self._drop = drop
        self._capacity_bytes = fleet.chip.usable_hbm_bytes
        self._numbers = itertools.count(1)
        self._values: dict[int, Value] = {}
        self.ledger = Ledger(fleet)
        self.ram_bytes = 0

    def __iter__(self) -> Iterator[Value]:
        return iter(self._values.values())

    def create(
        self,
        owner: int,
        spec: ArraySpec,
        job: Job,
        buffer: Buffer,
        *,
        is_real: bool,
        ram_bytes: int,
    ) -> Value:
        value = Value(
            number=next(self._numbers),
            owner=owner,
            spec=spec,
            job=job,
            hbm=self.ledger.hold(spec.devices, buffer),
            is_real=is_real,
            ram_bytes=ram_bytes,
        )
        self._values[value.number] = value
        self.ram_bytes += ram_bytes
        return value

    def check(self, demand: Demand) -> Admission:
        return self.ledger.check(demand, (value.hbm for value in self))

    def retain(self, array: Array) -> None:
        for value in array.values:
            value.users += 1

    def release(self, arrays: Iterable[Array]) -> None:
        """Frees the values that no other array refers to."""
        unused = []
        for array in arrays:
            for value in array.values:
                value.users -= 1
                if not value.users:
                    unused.append(value)
        self._free(unused)

    def discard(self, arrays: Iterable[Array]) -> None:
        """Frees new arrays that the client will never hear of."""
        self._free([value for array in arrays for value in array.values])

    def release_client(self, owner: int) -> None:
        self._free([value for value in self if value.owner == owner])

    def memory_stats(self, device: int) -> dict[str, int]:
        """Under the names that a TPU gives them. Fragmentation is not modelled."""
        sizes = [value.hbm.buffer.size_bytes for value in self if device in value.hbm.devices]
        used_bytes = int(self.ledger.used_bytes[device])
        return {
            "num_allocs": sum(1 for size_bytes in sizes if size_bytes),
            "bytes_in_use": used_bytes,
            "peak_bytes_in_use": max(int(self.ledger.peak_bytes[device]), used_bytes),
            "largest_alloc_size": max(sizes, default=0),
            "bytes_limit": self._capacity_bytes,
            "bytes_reservable_limit": self._capacity_bytes,
            "largest_free_block_bytes": self._capacity_bytes - used_bytes,
        }

    def held_bytes(self, slice_index: int) -> int:
        return self.ledger.held_bytes(slice_index)

    def lose_slice(self, slice_index: int) -> None:
        """A simulated fault empties its HBM, although the client may still name what was there."""
        for value in self:
            self.ledger.release_on_slice(value.hbm, slice_index)

    def lose_host(self, host: HostLink) -> None:
        """A real death takes the host's copies, and the values that were made there."""
        for value in self:
            value.copies.pop(host, None)
            if any(home.host is host for home in value.homes):
                self.ledger.release(value.hbm)
                self.ram_bytes -= value.ram_bytes
                value.ram_bytes = 0

    def _free(self, values: Sequence[Value]) -> None:
        for value in values:
            del self._values[value.number]
            self.ledger.release(value.hbm)
            self.ram_bytes -= value.ram_bytes
        if values:
            self._drop(values)
