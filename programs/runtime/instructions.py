"""What hosts are told to do, and what they send. Each host follows its instructions in order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byways.cluster.topology import Devices, HostMap
from byways.programs.compiler.cache import Cache, Lookup
from byways.programs.dtypes import numpy_dtype
from byways.programs.graph import Failure, Operand, ShardRef, Unload
from byways.programs.tiling import Shape, Tiling


@dataclass(frozen=True, slots=True)
class _Packed:
    """An array as plain bytes, since Ray moves only NumPy's own types without a copy."""

    dtype: str
    shape: Shape
    data: NDArray[np.uint8]


@dataclass(frozen=True, slots=True)
class Parcel:
    """Shards on their way between processes. Replicas that are one object travel once."""

    arrays: tuple[_Packed | Failure, ...]
    positions: Mapping[ShardRef, int]

    @classmethod
    def pack(cls, shards: Mapping[ShardRef, NDArray[Any] | Failure]) -> "Parcel":
        distinct = {id(shard): shard for shard in shards.values()}
        position = {key: i for i, key in enumerate(distinct)}
        arrays = tuple(
            a
            if isinstance(a, Failure)
            else _Packed(a.dtype.name, a.shape, np.ascontiguousarray(a).reshape(-1).view(np.uint8))
            for a in distinct.values()
        )
        return cls(arrays, {ref: position[id(shard)] for ref, shard in shards.items()})

    def unpack(self) -> dict[ShardRef, NDArray[Any] | Failure]:
        arrays = [
            a if isinstance(a, Failure) else a.data.view(numpy_dtype(a.dtype)).reshape(a.shape)
            for a in self.arrays
        ]
        return {ref: arrays[position] for ref, position in self.positions.items()}


@dataclass(frozen=True, slots=True)
class XlaSource:
    """`options` is a `CompileOptionsProto` that assigns devices 0 to `devices` - 1."""

    code: bytes
    options: bytes
    devices: int
    cache: Cache


@dataclass(frozen=True, slots=True)
class PythonSource:
    """A colocated function, as JAX pickles it."""

    pickled: bytes
    devices: Devices
    host_map: HostMap


Source = XlaSource | PythonSource


@dataclass(frozen=True, slots=True)
class Compiled:
    """The `OpSharding` of each argument and result. Empty lists mean all replicated."""

    arguments: list[bytes]
    results: list[bytes]
    lookup: Lookup


@dataclass(frozen=True, slots=True)
class HostReply:
    ticket: int
    parcel: Parcel | Failure


@dataclass(frozen=True, slots=True)
class Run:
    """Runs a program for all its devices, or those at `positions`: each alone, or `together`."""

    program: int
    inputs: tuple[Operand, ...]
    outputs: tuple[int, ...]
    positions: tuple[int, ...] | None
    together: bool


@dataclass(frozen=True, slots=True)
class Send:
    key: int
    host: int
    shards: tuple[ShardRef, ...]


@dataclass(frozen=True, slots=True)
class Receive:
    """Waits for a parcel. An upload's key is its value's id; a `Send`'s key is negative."""

    key: int
    sender: int | None = None
    values: tuple[int, ...] = ()  # that the sender's parcel has shards of


@dataclass(frozen=True, slots=True)
class Build:
    """Makes shards of `result`: shard i from the shards at positions `parts[i]` of `source`."""

    result: int
    tiling: Tiling
    source: Operand
    source_tiling: Tiling
    parts: Mapping[int, tuple[int, ...]]


@dataclass(frozen=True, slots=True)
class Confirm:
    """Tells the proxy whether these values were made."""

    ticket: int
    values: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Return:
    ticket: int
    shards: tuple[ShardRef, ...]


@dataclass(frozen=True, slots=True)
class Drop:
    values: tuple[int, ...]


Instruction = Run | Send | Receive | Build | Confirm | Return | Drop | Unload
