"""The configuration's keys, types and defaults. `ray_config.yaml` explains each key."""

from functools import cached_property
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from byways.cluster.config.section import Section
from byways.cluster.faults import parse_fault
from byways.cluster.network.fabric import MAX_PLANES
from byways.cluster.network.transports import Transport, TransportName
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet, HostMap
from byways.cluster.units import IN_BYTES, IN_DOLLARS, IN_GBPS, IN_MICROSECONDS, IN_SECONDS

MAX_SLICES = 64  # each slice takes at least two real processes
MAX_DEVICES = 65_536


def _slice_name(name: str) -> str:
    parse_slice(name)
    return name.lower()


def _ray_address(address: str) -> str:
    host, _, port = address.rpartition(":")
    if address in ("auto", "local") or (host and "/" not in host and port.isdigit()):
        return address
    raise ValueError("expected HOST:PORT of the Ray head (its port is usually 6379), auto or local")


def _fault(text: str) -> str:
    parse_fault(text)
    return text


_Count = Annotated[int, Field(ge=1)]
_Spares = Annotated[int, Field(ge=0)]
_Microseconds = Annotated[float, IN_MICROSECONDS, Field(ge=0, le=1e9)]
_Seconds = Annotated[float, IN_SECONDS, Field(ge=0, le=1e9)]
_Rate = Annotated[float, IN_GBPS, Field(ge=1e-3, le=1e9)]
_Price = Annotated[float, IN_DOLLARS, Field(ge=0, le=1e6)]
_Timeout = Annotated[float, IN_SECONDS, Field(ge=1, le=1e6)]


class RayConfig(Section):
    """The real processes. Nothing here changes simulated time."""

    address: Annotated[str, AfterValidator(_ray_address)] | None = None
    max_host_processes: _Count = 8
    start_timeout_wall_seconds: _Timeout = 180
    heartbeat_timeout_wall_seconds: _Timeout = 10


class FleetConfig(Section):
    """The emulated TPUs, and their price."""

    tpu: Annotated[str, AfterValidator(_slice_name)] = "v5e-8"
    slices: Annotated[_Count, Field(le=MAX_SLICES)] = 1
    usd_per_chip_hour: _Price | None = None  # None: on demand

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        devices = parse_slice(self.tpu).devices * self.slices
        if devices > MAX_DEVICES:
            raise ValueError(f"that is {devices:,} devices, and at most {MAX_DEVICES:,} are valid")
        return self


class NetworkConfig(Section):
    """The rates and latencies of ICI and DCN, and the fabric between slices."""

    ici_link_gbps: _Rate | None = None  # None: the chip's own
    ici_hop_latency_us: _Microseconds = 1  # published rule of thumb: "How to Scale Your Model"
    dcn_gbps_per_chip: _Rate | None = None  # None: the chip's own
    dcn_latency_us: _Microseconds = 50  # assumed
    client_gbps: _Rate = 100  # assumed
    storage_gbps: _Rate = 200  # assumed
    twisted_ici: bool = False
    transport: TransportName = "mrc"
    level: Literal["flow", "packet"] = "flow"
    planes: Annotated[_Count, Field(le=MAX_PLANES)] | None = None  # None: 8, or 1 for a single path
    hosts_per_leaf: Annotated[_Count, Field(le=2048)] = 32  # assumed
    spines: Annotated[_Count, Field(le=2048)] = 32  # assumed
    reconvergence_seconds: _Seconds = Transport.reconvergence_seconds
    roce_timeout_seconds: Annotated[_Seconds, Field(ge=1e-6)] = Transport.roce_timeout_seconds


class ControllerConfig(Section):
    """How the emulated controller dispatches and schedules, and what that costs."""

    dispatch_us: _Microseconds = 50  # assumed
    # Fitted: the line through the Pathways paper's two shortest computations that hide the
    # controller, 2.3 ms on 16 hosts and 35 ms on 512 (arXiv 2203.12533, figure 6).
    schedule_us: _Microseconds = 1245
    schedule_us_per_host: _Microseconds = 66
    read_back_us: _Microseconds = 0  # assumed; docs/accuracy.md has the one measurement
    max_batch_nodes: _Count | None = None
    mode: Literal["single", "multi"] = "single"
    parallel_dispatch: bool = True
    gang_scheduling: bool = True


class RecoveryConfig(Section):
    """The spares, and the delays that follow a fault. All are assumed."""

    spare_slices: _Spares = 0
    spare_cubes: _Spares = 0
    provision_seconds: _Seconds = 60
    recompile_seconds: _Seconds = 30
    cube_swap_seconds: _Seconds = 10
    stall_timeout_seconds: _Seconds = 60
    restart_seconds: _Seconds = 300
    max_restarts: _Spares = 1000


class TenantsConfig(Section):
    """The limits of `byways serve`, and what a tenant gets if it asks for nothing."""

    slices: _Count | None = None  # None: all
    exclusive: bool = False
    max_upload_bytes: Annotated[int, IN_BYTES, Field(ge=1)] = 4 * 2**30


class CacheConfig(Section):
    """Where compiled programs and their prices are kept between runs."""

    dir: Annotated[str, Field(min_length=1)] | None = None  # None: in the user's cache folder
    max_bytes: Annotated[int, IN_BYTES, Field(ge=0)] = 2 * 2**30


class Config(Section):
    """All the settings of a fleet."""

    version: Literal[1] = 1
    ray: RayConfig = RayConfig()
    fleet: FleetConfig = FleetConfig()
    network: NetworkConfig = NetworkConfig()
    controller: ControllerConfig = ControllerConfig()
    recovery: RecoveryConfig = RecoveryConfig()
    tenants: TenantsConfig = TenantsConfig()
    cache: CacheConfig = CacheConfig()
    faults: tuple[Annotated[str, AfterValidator(_fault)], ...] = ()
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0

    @cached_property
    def hardware(self) -> Fleet:
        return Fleet(parse_slice(self.fleet.tpu), self.fleet.slices)

    @cached_property
    def host_map(self) -> HostMap:
        return HostMap(self.hardware, self.ray.max_host_processes)
