"""The shards that a host holds, or will hold once the work that makes them has ended."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass

from byways.programs.graph import Failure
from byways.programs.runtime.instructions import OperandId, Parcel, Shard, ShardId, Shards


class TaskFailed(Exception):
    """Ends a task on a host. The failure takes the place of its results."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(eq=False, slots=True)
class Part:
    """Those shards of one value that one task makes, or that one delivery brings."""

    positions: Collection[int]
    made: Future[None]  # shared by all the parts that the task makes
    shards: Shards | Failure | None = None  # set before `made` is

    def get(self) -> Shards:
        if isinstance(self.shards, Failure):
            raise TaskFailed(self.shards)
        assert self.shards is not None
        return self.shards


@dataclass(frozen=True)
class Operands:
    """The values that one task reads. Holding this keeps their shards in memory."""

    parts: Mapping[int, tuple[Part, ...]]  # by value

    def unmade(self) -> list[Future[None]]:
        futures = {part.made for parts in self.parts.values() for part in parts}
        return [future for future in futures if not future.done()]

    def shard(self, operand: OperandId, position: int) -> Shard:
        value, position = (operand, position) if isinstance(operand, int) else operand[position]
        for part in self.parts[value]:
            if position in part.positions:
                return part.get()[position]
        raise LookupError(f"this host has no shard {position} of value {value}")

    def shards(self, operand: OperandId, positions: Collection[int]) -> Shards:
        """A program's own result is passed on as it is, so that it can stay on its devices."""
        if isinstance(operand, int):
            for part in self.parts[operand]:
                if part.positions == positions:
                    return part.get()
        return {position: self.shard(operand, position) for position in positions}

    def pack(self, names: Iterable[ShardId]) -> Parcel:
        shards: dict[ShardId, Shard | Failure] = {}
        for value, position in names:
            try:
                shards[value, position] = self.shard(value, position)
            except TaskFailed as failed:
                shards[value, position] = failed.failure
        return Parcel.pack(shards)


class ShardStore:
    """A host's values, by number. Shards are never written to, so values share them freely."""

    def __init__(self) -> None:
        self._parts: dict[int, tuple[Part, ...]] = {}

    def __len__(self) -> int:
        return len(self._parts)

    def expect(self, value: int, positions: Collection[int], made: Future[None]) -> Part:
        part = Part(positions, made)
        self._parts[value] = (*self._parts.get(value, ()), part)
        return part

    def expect_parcel(self, names: Iterable[ShardId], made: Future[None]) -> dict[int, Part]:
        positions = defaultdict(set)
        for value, position in names:
            positions[value].add(position)
        return {value: self.expect(value, own, made) for value, own in positions.items()}

    def operands(self, *operands: OperandId) -> Operands:
        values = []
        for operand in operands:
            values += [operand] if isinstance(operand, int) else [value for value, _ in operand]
        return Operands({value: self._parts.get(value, ()) for value in values})

    def drop(self, values: Iterable[int]) -> None:
        for value in values:
            self._parts.pop(value, None)


def fill_from_parcel(parts: Mapping[int, Part], parcel: Parcel | Failure) -> None:
    """`parts` are those that `ShardStore.expect_parcel` gave for it."""
    if isinstance(parcel, Failure):
        for part in parts.values():
            part.shards = parcel
        return
    arrived = parcel.unpack()
    for value, part in parts.items():
        shards = {}
        for position in part.positions:
            shard = arrived[value, position]
            if isinstance(shard, Failure):
                part.shards = shard
                break
            shards[position] = shard
        else:
            part.shards = shards
