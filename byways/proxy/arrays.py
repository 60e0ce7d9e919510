"""A client's array handles, and the values that they keep alive."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from byways.cluster.topology import Devices
from byways.programs import graph
from byways.programs.dtypes import size_bytes
from byways.programs.graph import Operand, ShardRef, value_ids
from byways.programs.tiling import Tiling
from byways.proxy.errors import RequestError

ON_CPU = "cpu"  # the memory kind of an array on the CPU devices beside its TPU devices


@dataclass(frozen=True, slots=True)
class Spec:
    dtype: str
    tiling: Tiling
    devices: Devices
    memory_kind: str

    @property
    def in_host_memory(self) -> bool:
        return self.memory_kind != "device"

    @property
    def shard_bytes(self) -> int:
        return size_bytes(self.dtype, self.tiling.shard_shape)


@dataclass(frozen=True, slots=True)
class Array:
    spec: Spec
    operand: Operand

    def ref(self, position: int) -> ShardRef:
        return (self.operand, position) if isinstance(self.operand, int) else self.operand[position]

    def shard(self, position: int) -> "Array":
        spec = self.spec
        if len(spec.devices) == 1:
            return self
        tiling = Tiling.replicated(spec.tiling.shard_shape, 1)
        single = Spec(spec.dtype, tiling, (spec.devices[position],), spec.memory_kind)
        return Array(single, (self.ref(position),))

    @property
    def located(self) -> graph.Located:
        spec = self.spec
        return graph.Located(self.operand, spec.tiling, spec.devices, spec.in_host_memory)


@dataclass(slots=True)
class _Value:
    shards: int
    real: bool
    users: int = 0


_DELETED = RequestError("FAILED_PRECONDITION", "Array has been deleted or donated.")


class ArrayTable:
    """The client does not read most answers, so a request that fails leaves its error here."""

    def __init__(self, free: Callable[[graph.Free], None]) -> None:
        self._free = free
        self._arrays: dict[int, Array | RequestError] = {}
        self._values: dict[int, _Value] = {}

    def __getitem__(self, handle: int) -> Array:
        array = self._arrays.get(handle, _DELETED)
        if isinstance(array, RequestError):
            raise RequestError(array.status, array.message)
        return array

    def __setitem__(self, handle: int, array: Array) -> None:
        self._arrays[handle] = array
        for value in value_ids(array.operand):
            self._values[value].users += 1

    def create(self, handle: int, spec: Spec, value: int, real: bool) -> None:
        self._values[value] = _Value(len(spec.devices), real)
        self[handle] = Array(spec, value)

    def assemble(self, spec: Spec, refs: Sequence[ShardRef]) -> Array:
        if len(refs) != len(spec.devices):
            raise ValueError(f"{len(refs)} shards are given for {len(spec.devices)} devices")
        first = refs[0][0]
        whole = tuple(refs) == graph.shard_refs(first, self._values[first].shards)
        return Array(spec, first if whole else tuple(refs))

    def poison(self, handles: Iterable[int], error: RequestError) -> None:
        for handle in handles:
            self._arrays.setdefault(handle, error)

    def is_real(self, *arrays: Array) -> bool:
        """False if any part was skipped under `--shapes-only`."""
        return all(self._values[v].real for v in value_ids(*(a.operand for a in arrays)))

    def operands(self, handles: Iterable[int]) -> list[Operand]:
        """Leaves out the arrays that could not be made."""
        return [a.operand for a in map(self._arrays.get, handles) if isinstance(a, Array)]

    def is_deleted(self, handle: int) -> bool:
        return handle not in self._arrays

    def delete(self, handles: Iterable[int]) -> None:
        unused = []
        for handle in handles:
            if isinstance(array := self._arrays.pop(handle, None), Array):
                for value in value_ids(array.operand):
                    self._values[value].users -= 1
                    if not self._values[value].users:
                        del self._values[value]
                        unused.append(value)
        if unused:
            self._free(graph.Free(tuple(unused)))

    def clear(self) -> None:
        self.delete(list(self._arrays))
