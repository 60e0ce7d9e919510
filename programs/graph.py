"""The program graph: plain data that the proxy sends to the controller. It holds no array bytes.

A *value* is what one node leaves on a list of devices: a shard on each. Values never change, so
arrays that JAX takes apart or puts together are only lists of references to their shards.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import repeat
from typing import Any, Literal

from byways.cluster.faults import Fault
from byways.cluster.network.links import Traffic
from byways.cluster.topology import Devices
from byways.programs.tiling import Tiling
from byways.programs.timeline.events import Event

ShardRef = tuple[int, int]  # a value's id, and a position in its device list
Operand = int | tuple[ShardRef, ...]  # a whole value, or one reference per shard


def shard_refs(operand: Operand, shards: int) -> tuple[ShardRef, ...]:
    return tuple(zip(repeat(operand), range(shards))) if isinstance(operand, int) else operand


def value_ids(*operands: Operand) -> Iterator[int]:
    for operand in operands:
        if isinstance(operand, int):
            yield operand
        else:
            yield from dict.fromkeys(value for value, _ in operand)


OWNER = 0  # the tenant that is the launcher, and under `byways run` the script too
RESTART = "ABORTED"  # the status of a failure for which the launcher starts the script again


@dataclass(frozen=True, slots=True)
class Failure:
    """Stands in for shards that could not be made. It surfaces when they are awaited or read."""

    status: str  # the name of a gRPC status code
    message: str


@dataclass(frozen=True, slots=True)
class Located:
    """An operand together with how it is cut and where its shards are."""

    operand: Operand
    tiling: Tiling
    devices: Devices
    in_host_memory: bool


@dataclass(frozen=True, slots=True)
class GangPrice:
    """What one run of a program costs. It ends once both its flows between slices have."""

    compute_seconds: float
    ici_seconds: float
    ici_busy_seconds: float  # with what compute hides
    dcn_stall_seconds: float
    hidden_traffic: Traffic | None  # starts with the program
    exposed_traffic: Traffic | None  # starts when all else is done
    flops: float  # on each device

    @property
    def communicates(self) -> bool:
        return bool(self.ici_busy_seconds or self.dcn_stall_seconds or self.exposed_traffic)


@dataclass(frozen=True, slots=True)
class Load:
    """Makes a compiled program known. `per_shard`: it needs no data from other devices."""

    program: int
    name: str
    devices: Devices
    price: GangPrice
    per_shard: bool
    result_bytes: tuple[int, ...]  # of a shard of each
    colocated: bool = False  # it is Python, for the CPUs of those devices' hosts


@dataclass(frozen=True, slots=True)
class Unload:
    program: int


@dataclass(frozen=True, slots=True)
class Compute:
    """One run of a program on all its devices. Unless `real`, it is timed but not computed."""

    program: int
    inputs: tuple[Operand, ...]
    outputs: tuple[int, ...]
    real: bool
    hbm_bytes: int = 0  # that the ledger gives its fullest device meanwhile


@dataclass(frozen=True, slots=True)
class Move:
    """One array's part in a `Transfer`. Unless `reshard`, shard i becomes shard i."""

    source: Located
    result: int
    tiling: Tiling
    devices: Devices
    to_host_memory: bool
    element_bytes: float
    reshard: bool
    real: bool


@dataclass(frozen=True, slots=True)
class Transfer:
    """Copies or reshards arrays, as one flow."""

    moves: tuple[Move, ...]
    hbm_bytes: int


@dataclass(frozen=True, slots=True)
class Upload:
    """A value from the client. The proxy sends its bytes straight to the hosts."""

    result: int
    devices: Devices
    shard_bytes: int
    sent_bytes: int  # a host gets one copy of a shard that several of its devices hold
    to_host_memory: bool
    real: bool
    from_storage: bool
    hbm_bytes: int


@dataclass(frozen=True, slots=True)
class Free:
    values: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Wait:
    """The client waits until these values are ready. If not `timed`, no simulated time passes."""

    ticket: int
    operands: tuple[Operand, ...]
    timed: bool = True
    stored_bytes: int = 0  # that the hosts then write to storage


@dataclass(frozen=True, slots=True)
class WaitAny:
    """The client waits until one group is ready. The answer's detail is that group's index."""

    ticket: int
    groups: tuple[tuple[Operand, ...], ...]


@dataclass(frozen=True, slots=True)
class Read:
    """The client fetches shards. The hosts send their bytes straight to the proxy."""

    ticket: int
    shards: tuple[ShardRef, ...]
    shard_bytes: int
    timed: bool = True


@dataclass(frozen=True, slots=True)
class Sleep:
    """The client lets time pass, and then reads its clock."""

    ticket: int
    duration_ns: int


@dataclass(frozen=True, slots=True)
class Mark:
    """A span's edge or a metric, at the client's time. `key` pairs the edges of a span."""

    kind: Literal["begin", "begin storage", "end", "fail", "metric"]
    name: str
    key: int = 0
    value: float | None = None
    labels: str | None = None


@dataclass(frozen=True, slots=True)
class Drain:
    """The run is over: the timeline plays out all that was dispatched."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Inject:
    fault: Fault


@dataclass(frozen=True, slots=True)
class Restart:
    """With many controllers: the script has been ended, and waits to start again."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Inspect:
    """The answer comes at once, and its detail is a tuple of `PendingWork`."""

    ticket: int


@dataclass(frozen=True, slots=True)
class Join:
    """A tenant of `byways serve` has got its slices."""

    weight: float


@dataclass(frozen=True, slots=True)
class Leave:
    pass


@dataclass(frozen=True, slots=True)
class Idle:
    """Wall time has passed. Only under `byways serve` does that reach the timeline."""

    wall_ns: int


Ticketed = Wait | WaitAny | Read | Sleep | Restart | Drain | Inspect  # these are answered
Node = (
    Load | Unload | Compute | Transfer | Upload | Free | Mark | Inject | Join | Leave | Idle
) | Ticketed
Graph = list[tuple[int, Node]]  # each node with its tenant


@dataclass(frozen=True, slots=True)
class PendingWork:
    """The programs that are dispatched to some devices and have not ended."""

    devices: Devices
    programs: int
    running: str | None


@dataclass(frozen=True, slots=True)
class Answer:
    """The client's clock after a ticket's node, and how many hosts will also answer it."""

    ticket: int
    clock_ns: int
    failure: Failure | None
    detail: Any
    host_replies: int = 0


@dataclass(frozen=True, slots=True)
class Receipt:
    """The controller's reply to a graph. It does not wait for real execution."""

    answers: tuple[Answer, ...]
    events: tuple[Event, ...]
    clock_ns: int
