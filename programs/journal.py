"""What the controller tells the launcher, which builds a run's results from it."""

from dataclasses import dataclass

from byways.programs.compiler.cache import Lookup
from byways.programs.cost.capacity import Verdict
from byways.programs.cost.memory_profile import HbmPeak
from byways.programs.cost.price import Price
from byways.programs.cost.refusals import Refusal
from byways.programs.timeline.events import Event


@dataclass(frozen=True)
class Signature:
    """What a compile depends on, so that a recompile can be explained."""

    tenant: int
    argument_types: tuple[str, ...]
    devices_hash: int
    shardings_hash: int
    code_hash: int


@dataclass(frozen=True)
class Compilation:
    """A program was compiled. `lookups` are the cache's answers for its price and executables."""

    name: str
    signature: Signature
    price: Price
    lookups: tuple[Lookup, ...]


@dataclass(frozen=True)
class Repriced:
    """A program whose cost depends on data has had its slowest run yet, or a new schedule."""

    name: str
    price: Price


@dataclass(frozen=True)
class HbmWarning:
    """A request overflowed HBM, or came too close to call."""

    name: str
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Unpriced:
    """Something ran that takes no simulated time, although it would take time on TPUs."""

    note: str


@dataclass(frozen=True)
class Assumed:
    """A price rests on a guess."""

    note: str


@dataclass(frozen=True)
class WouldFail:
    """Real TPUs would refuse this program."""

    program: str
    refusal: Refusal


@dataclass(frozen=True)
class ExactMatmuls:
    """A program multiplied in f32 on these source lines, where a TPU would round to bf16."""

    program: str
    sources: tuple[str, ...]


@dataclass(frozen=True)
class Unrepeatable:
    """Wall time has entered the timeline."""

    reason: str


@dataclass(frozen=True)
class HostCpu:
    """The CPU time of the script's busiest thread, between its last such entry and `clock_ns`."""

    tenant: int
    clock_ns: int
    cpu_ns: int


@dataclass(frozen=True)
class InjectedFault:
    """The script added a fault, which may or may not go on to strike."""

    text: str


@dataclass(frozen=True)
class ReplacedHost:
    """A real host process was lost, and its slice started another."""

    reason: str


@dataclass(frozen=True)
class Notice:
    """A line for the launcher's log."""

    text: str


Entry = (Event | Compilation | Repriced | InjectedFault | ReplacedHost | Notice | HostCpu) | (
    HbmWarning | HbmPeak | Unpriced | Assumed | WouldFail | ExactMatmuls | Unrepeatable
)


@dataclass(frozen=True)
class JournalPage:
    """The entries since the last page, and the run's totals so far."""

    entries: tuple[Entry, ...]
    clock_ns: int
    hbm_peak_bytes: tuple[int, ...]  # of each slice's fullest device
    hbm_peak_bytes_range: tuple[int, int]  # of the fleet's
    skipped_runs: int  # under `--shapes-only`
    zero_reads: int  # of results that it skipped
    restart_cause: str | None  # set while the script must be started again
    fleet_error: str | None  # set once the real fleet has broken
