"""The program graph: what a client has asked of the fleet, as nodes in the client's order.

A node that makes arrays has a `Job`, and the nodes that use those arrays name that job among their
inputs. Those references are the graph's edges. The graph holds no array bytes.
"""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Literal, NamedTuple

from byways.cluster.faults import Fault
from byways.cluster.network.links import Traffic
from byways.cluster.topology import Devices, Fleet
from byways.programs.dtypes import size_bytes
from byways.programs.tiling import Pieces, Tiling, identity_pieces, plan_pieces

if TYPE_CHECKING:
    import simpy

OWNER = 0  # the tenant that is the launcher, and under `byways run` the script too
ON_CPU = "cpu "  # starts the memory kind of an array on the CPU devices beside its TPU devices
SleepName = Literal["sleep", "script's CPU", "compile", "checkpoint write"]


@dataclass(frozen=True)
class Failure:
    """Stands in for an array that could not be made. It surfaces when that is awaited or read."""

    status: str  # the name of a gRPC status code
    message: str


@dataclass(frozen=True, slots=True)
class ArraySpec:
    """An array's type, how it is cut into shards, and where those lie."""

    dtype: str
    tiling: Tiling
    devices: Devices
    memory_kind: str

    @property
    def in_host_memory(self) -> bool:
        return self.memory_kind != "device"

    @property
    def is_on_cpu(self) -> bool:
        return self.memory_kind.startswith(ON_CPU)

    @property
    def shard_bytes(self) -> int:
        return size_bytes(self.dtype, self.tiling.shard_shape)

    @property
    def global_bytes(self) -> int:
        return size_bytes(self.dtype, self.tiling.shape)


@dataclass(frozen=True)
class Place:
    """Some devices, and the slices that they are on."""

    devices: Devices
    slices: tuple[int, ...]
    device_counts: tuple[int, ...]  # on each of `slices`


@lru_cache(maxsize=4096)
def place_of(fleet: Fleet, devices: Devices) -> Place:
    counts = Counter(map(fleet.slice_of, devices))
    slices = tuple(sorted(counts))
    return Place(devices=devices, slices=slices, device_counts=tuple(counts[s] for s in slices))


@dataclass(eq=False)
class Job:
    """One computation, transfer or upload, as it runs in simulated time.

    The timeline fills in the fields after `hbm_bytes`, from the moment that it is dispatched.
    """

    name: str
    place: Place
    hbm_bytes: int = 0  # that its fullest device holds meanwhile
    tenant: int = OWNER
    epoch: int = 0  # see `Health`
    dispatch_ns: int = 0  # when the client asked for it
    producers: tuple[str, ...] = ()  # the programs whose results it takes
    is_program: bool = False
    launch_ns: int = 0  # when its hosts have queued it
    start_ns: int | None = None
    end_ns: int = 0
    failure: Failure | None = None
    done: "simpy.Event" = field(init=False)  # fires once it has ended, well or not


class Input(NamedTuple):
    """An edge of the graph: the job that made some shards, and the slices that hold them."""

    job: Job
    slices: tuple[int, ...]


Inputs = tuple[Input, ...]


@dataclass(frozen=True, slots=True)
class GangPrice:
    """What one run of a program costs. It ends once both its flows between slices have."""

    compute_seconds: float
    ici_seconds: float = 0
    ici_busy_seconds: float = 0  # with what compute hides
    dcn_stall_seconds: float = 0
    hidden_traffic: Traffic | None = None  # starts with the program
    exposed_traffic: Traffic | None = None  # starts when all else is done
    flops: float = 0  # on each device
    model_flops: float = 0  # the same, without recomputation
    program_id: str = ""  # see `Price`

    @property
    def communicates(self) -> bool:
        return bool(self.ici_busy_seconds or self.dcn_stall_seconds or self.exposed_traffic)


@dataclass(frozen=True, slots=True)
class Compute:
    """One run of a program. Colocated Python, which needs no TPU, is not a gang."""

    job: Job
    inputs: Inputs
    price: GangPrice
    is_gang: bool = True


@dataclass(frozen=True, slots=True)
class Move:
    """One array's part in a `Transfer`. Unless `reshard`, shard i becomes shard i."""

    source: ArraySpec
    target: ArraySpec
    reshard: bool

    def pieces(self, fleet: Fleet) -> Pieces:
        source, target = self.source, self.target
        if not self.reshard:
            return identity_pieces(target.tiling)
        return plan_pieces(fleet, source.tiling, source.devices, target.tiling, target.devices)


@dataclass(frozen=True, slots=True)
class Transfer:
    """Copies or reshards arrays, as one flow."""

    job: Job
    inputs: Inputs
    moves: tuple[Move, ...]


@dataclass(frozen=True, slots=True)
class Upload:
    """An array arrives from the client, or from storage."""

    job: Job
    spec: ArraySpec
    sent_bytes: int  # a host gets one copy of a shard that several of its devices hold
    from_storage: bool


@dataclass(frozen=True, slots=True)
class Wait:
    """The client waits until its inputs are ready."""

    inputs: Inputs
    stored_bytes: int = 0  # that the hosts then write to storage


@dataclass(frozen=True, slots=True)
class WaitAny:
    """The client waits until one group is ready. The answer's `choice` is that group's index."""

    groups: tuple[Inputs, ...]
    deadline_ns: int | None = None  # at which the choice is None
    is_for_threads: bool = False  # and the chosen thread's own wait or read comes next


@dataclass(frozen=True, slots=True)
class Read:
    """The client fetches shards of the value numbered `value`."""

    inputs: Inputs
    value: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Callbacks:
    """The program that has just ended made these round trips to the client."""

    round_trips: int
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Sleep:
    """The client lets time pass, and then reads its clock."""

    duration_ns: int
    name: SleepName = "sleep"


@dataclass(frozen=True, slots=True)
class StartWrite:
    """The bytes of the last staging span go to storage. The answer has `write_end_ns`."""

    key: int


@dataclass(frozen=True, slots=True)
class EndWrite:
    """A write's time is up. It fails if a slice whose hosts were writing has been lost."""

    key: int


@dataclass(frozen=True, slots=True)
class Mark:
    """A span's edge or a metric, at the client's time. `key` pairs the edges of a span.

    In a storage span, bytes go to storage or come from there. In a staging span they only leave the
    devices, and a `StartWrite` follows.
    """

    kind: Literal["begin", "begin storage", "begin staging", "end", "fail", "metric"]
    name: str
    key: int = 0
    value: float | None = None
    labels: str | None = None  # a JSON object


@dataclass(frozen=True, slots=True)
class Inject:
    """The script adds a fault."""

    fault: Fault


@dataclass(frozen=True, slots=True)
class Restart:
    """With many controllers: the script has been ended, and waits to start again."""


@dataclass(frozen=True, slots=True)
class Drain:
    """The run is over: the timeline plays out all that was dispatched."""


Node = (
    Compute
    | Transfer
    | Upload
    | Wait
    | WaitAny
    | Read
    | Callbacks
    | Sleep
    | StartWrite
    | EndWrite
    | Mark
    | Inject
    | Restart
    | Drain
)


@dataclass(frozen=True, slots=True)
class Answer:
    """What the client knows once its clock has passed a node."""

    clock_ns: int
    failure: Failure | None = None
    choice: int | None = 0  # of a `WaitAny`
    write_end_ns: int = 0  # of a `StartWrite`
    restart_cause: str | None = None  # if set, the script is ended, and hears nothing
