"""What the controller tells hosts, and what they report back. Values go by their numbers here.

An instruction with a `task` number is answered by one `Completion`.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from byways.cluster.topology import Devices, HostMap
from byways.programs.compiler.cache import Cache, Lookup
from byways.programs.dtypes import numpy_dtype
from byways.programs.graph import Failure
from byways.programs.tiling import Shape, Tiling

Shard = NDArray[Any]
Shards = Mapping[int, Shard]  # by position in a value's list of devices
ShardId = tuple[int, int]  # a value's number, and a position
OperandId = int | tuple[ShardId, ...]  # a whole value, or one shard for each device

HOST_LOST = Failure(
    "DATA_LOSS", "a real host process was lost, and this array with it; that was no simulated fault"
)

MAX_VIRTUAL_DEVICES = 2048  # XLA:CPU refuses more
SMALL_BYTES = 2**16  # up to this size, a message costs more than its bytes do


class Mailbox(Protocol):
    """A way to call another actor without waiting. Calls arrive in order."""

    def tell(self, method: str, *arguments: Any) -> None: ...


@dataclass(frozen=True)
class _Packed:
    """An array as plain bytes, since Ray moves only NumPy's own types without a copy."""

    dtype: str
    shape: Shape
    data: bytes | NDArray[np.uint8]

    @classmethod
    def of(cls, shard: Shard) -> "_Packed":
        if shard.nbytes <= SMALL_BYTES:
            return cls(shard.dtype.name, shard.shape, shard.tobytes())
        data = np.ascontiguousarray(shard).reshape(-1).view(np.uint8)
        return cls(shard.dtype.name, shard.shape, data)

    def array(self) -> Shard:
        return np.frombuffer(self.data, numpy_dtype(self.dtype)).reshape(self.shape)


@dataclass(frozen=True)
class Parcel:
    """Shards on their way between processes. Replicas that are one object travel once."""

    arrays: tuple[_Packed | Failure, ...]
    indices: Mapping[ShardId, int]  # into `arrays`

    @classmethod
    def pack(cls, shards: Mapping[ShardId, Shard | Failure]) -> "Parcel":
        distinct = {id(shard): shard for shard in shards.values()}
        index_of = {key: index for index, key in enumerate(distinct)}
        return cls(
            arrays=tuple(s if isinstance(s, Failure) else _Packed.of(s) for s in distinct.values()),
            indices={name: index_of[id(shard)] for name, shard in shards.items()},
        )

    def unpack(self, only: Iterable[ShardId] | None = None) -> dict[ShardId, Shard | Failure]:
        names = self.indices if only is None else [name for name in only if name in self.indices]
        packed = {self.indices[name]: self.arrays[self.indices[name]] for name in names}
        arrays = {
            i: each if isinstance(each, Failure) else each.array() for i, each in packed.items()
        }
        return {name: arrays[self.indices[name]] for name in names}


@dataclass(frozen=True)
class XlaSource:
    """A StableHLO program. `options` is a `CompileOptionsProto` for devices 0 to `devices` - 1."""

    code: bytes
    options: bytes
    devices: int
    cache: Cache
    callbacks: int = 0  # how many host callbacks its code has
    tpu_precision: bool = False  # multiply f32 in bf16, as a TPU does by default


@dataclass(frozen=True)
class PythonSource:
    """A colocated function, as JAX pickles it."""

    pickled: bytes
    devices: Devices
    host_map: HostMap


Source = XlaSource | PythonSource

# How a program's work is laid on hosts:
#   "gang": one host runs it for all its devices, since they communicate.
#   "per shard": each host runs it once for each of its own devices.
#   "per host": each host runs it once, on all its own shards.
Spread = Literal["gang", "per shard", "per host"]


@dataclass(frozen=True)
class Compiled:
    """The `OpSharding` that XLA chose for each argument and result. None listed: all replicated."""

    argument_shardings: list[bytes]
    result_shardings: list[bytes]
    lookup: Lookup


@dataclass(frozen=True)
class Load:
    """Compiles a program."""

    task: int
    program: int
    source: Source


@dataclass(frozen=True)
class Unload:
    """Forgets a program. Runs of it that are queued still happen."""

    program: int


@dataclass(frozen=True)
class Store:
    """Keeps uploaded shards."""

    task: int
    parcel: Parcel


@dataclass(frozen=True)
class Run:
    """Runs a program for the devices at `positions`, after the client's earlier runs."""

    task: int
    client: int
    program: int
    inputs: tuple[OperandId, ...]
    outputs: tuple[int, ...]
    positions: tuple[int, ...]
    spread: Spread
    calls_back: bool = False


@dataclass(frozen=True)
class Build:
    """Makes shards of `result`: shard i from the shards of `source` at positions `parts[i]`."""

    task: int
    result: int
    tiling: Tiling
    source: OperandId
    source_tiling: Tiling
    parts: Mapping[int, tuple[int, ...]]


@dataclass(frozen=True)
class Flip:
    """Flips one bit of a new value's shard, before anything reads it."""

    value: int
    position: int
    element: int  # in row-major order
    bit: int


@dataclass(frozen=True)
class Send:
    """Sends shards to another host as soon as they are made, as a `Delivery` with this key."""

    key: int
    sender: int
    receiver: int
    shards: tuple[ShardId, ...]


@dataclass(frozen=True)
class Receive:
    """Says which shards the `Delivery` with this key will bring."""

    key: int
    sender: int
    shards: tuple[ShardId, ...]


@dataclass(frozen=True)
class Delivery:
    """Shards from another host. It may arrive before its `Receive`."""

    key: int
    sender: int
    parcel: Parcel


@dataclass(frozen=True)
class Return:
    """Sends shards to the controller as soon as they are made."""

    task: int
    shards: tuple[ShardId, ...]


@dataclass(frozen=True)
class Drop:
    """Forgets values. Work that is queued keeps the shards that it needs."""

    values: tuple[int, ...]


@dataclass(frozen=True)
class Cancel:
    """Drops the runs of a client that has left, unless they have started."""

    client: int


@dataclass(frozen=True)
class CallbackResult:
    """Answers a `CallbackRequest` with pickled results."""

    number: int
    results: bytes | Failure


@dataclass(frozen=True)
class Meet:
    """Introduces another host. Each incarnation of a host has a number of its own."""

    incarnation: int
    mailbox: Mailbox


@dataclass(frozen=True)
class Forget:
    """Another host has died, so its deliveries will not come."""

    incarnation: int


Instruction = (Load | Unload | Store | Run | Build | Drop | Cancel | CallbackResult) | (
    Send | Receive | Delivery | Return | Meet | Forget | Flip
)

Outcome = Compiled | Parcel | Failure | None  # of a `Load`, a `Return`, any task, and the rest


@dataclass(frozen=True)
class Completion:
    """A host's report that a task has ended."""

    task: int
    outcome: Outcome


@dataclass(frozen=True)
class CallbackRequest:
    """A host's report that a run has reached a callback, and waits for its results."""

    task: int
    number: int
    index: int  # in the program's table
    arguments: bytes  # pickled


Report = Completion | CallbackRequest
