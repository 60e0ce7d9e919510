"""Whose fleet it is: one script's, or that of the tenants of `byways serve`."""

import asyncio
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, Protocol

from pydantic import TypeAdapter, ValidationError

from byways.cluster.config.schema import Config
from byways.cluster.errors import ConfigError
from byways.programs import graph, journal
from byways.programs.controller.errors import RequestError
from byways.programs.controller.pool import Ask, Pool, TenantRequest
from byways.programs.timeline.events import Event
from byways.programs.timeline.flows import Advance
from byways.programs.timeline.health import Resources
from byways.programs.timeline.shared_timeline import SharedTimeline
from byways.programs.timeline.timeline import Timeline

_TICK_WALL_SECONDS = 0.01
_IDLE_TICK_WALL_SECONDS = 0.5
_REQUEST = TypeAdapter(TenantRequest)

Record = Callable[[Event | journal.Notice], None]


@dataclass(frozen=True)
class Seat:
    """A client's place in the fleet: the tenant whose clock it moves, and its slices."""

    tenant: int
    slices: tuple[int, ...]


class Tenancy(Protocol):
    """Admits clients, and decides what they share."""

    timeline: Timeline
    max_upload_bytes: float  # of one shard

    async def admit(self, client: int, request_json: bytes) -> Seat:
        """Waits until the client has slices. A stock client's request is empty."""

    def leave(self, client: int) -> None:
        """Also for a client that is still waiting, or that never asked."""

    def check_may_inject(self) -> None: ...

    def describe(self) -> dict[str, Any]:
        """Its part of `byways status`."""

    async def keep_time(self) -> None:
        """Runs for as long as wall time has to reach the timeline."""


class OneScript:
    """`byways run` and `byways.start`: any client is the script, and has the whole fleet."""

    max_upload_bytes = math.inf

    def __init__(
        self, config: Config, advance: Advance, resources: Resources, record: Record
    ) -> None:
        self.timeline = Timeline(config, advance, resources, record)
        self._seat = Seat(tenant=graph.OWNER, slices=tuple(range(config.fleet.slices)))

    async def admit(self, client: int, request_json: bytes) -> Seat:
        return self._seat

    def leave(self, client: int) -> None:
        """What it has dispatched still plays out."""

    def check_may_inject(self) -> None:
        """It may."""

    def describe(self) -> dict[str, Any]:
        return {"serving": False, "tenants": [], "queue": []}

    async def keep_time(self) -> None:
        """Wall time never enters this timeline."""


class ManyTenants:
    """`byways serve`: each client is a tenant, which borrows slices from the pool."""

    def __init__(
        self, config: Config, advance: Advance, resources: Resources, record: Record
    ) -> None:
        self._config = config
        self._record = record
        self._pool = Pool(config.fleet.slices)
        self._granted: dict[int, asyncio.Event] = {}  # of those that wait
        self._shared = SharedTimeline(config, advance, resources, record)
        self.timeline: Timeline = self._shared
        self.max_upload_bytes: float = config.tenants.max_upload_bytes

    async def admit(self, client: int, request_json: bytes) -> Seat:
        try:
            admitted = self._pool.ask(client, self._ask(client, request_json))
        except (ConfigError, ValidationError, ValueError) as error:
            # On any other status, JAX would try again.
            raise RequestError("RESOURCE_EXHAUSTED", f"Byways: {error}") from None
        granted = self._granted[client] = asyncio.Event()
        self._grant(admitted)
        if not granted.is_set():
            place = len(self._pool.queue)
            self._record(journal.Notice(f"Tenant {client} waits for slices, in place {place}"))
        await granted.wait()
        return Seat(tenant=client, slices=self._pool.leases[client].slices)

    def leave(self, client: int) -> None:
        self._granted.pop(client, None)
        if client in self._pool.leases:
            self._shared.leave(client)
            self._record(journal.Notice(f"Tenant {client} has left"))
        self._grant(self._pool.leave(client))

    def check_may_inject(self) -> None:
        raise RequestError(
            "INVALID_ARGUMENT",
            "a tenant's fault would strike the others; pass --fault to `byways serve`, or use a "
            "fleet of your own",
        )

    def describe(self) -> dict[str, Any]:
        device_ns = self.timeline.jobs.device_ns_by_tenant
        tenants = [
            {"id": tenant, **asdict(lease.ask)}
            | {"slices": lease.slices, "device_seconds": device_ns[tenant] / 1e9}
            for tenant, lease in self._pool.leases.items()
        ]
        queue = [{"id": tenant, **asdict(ask)} for tenant, ask in self._pool.queue.items()]
        return {"serving": True, "tenants": tenants, "queue": queue}

    async def keep_time(self) -> None:
        while True:
            await asyncio.sleep(
                _TICK_WALL_SECONDS if self._pool.leases else _IDLE_TICK_WALL_SECONDS
            )
            self._shared.tick()

    def _ask(self, client: int, request_json: bytes) -> Ask:
        request = _REQUEST.validate_python(json.loads(request_json or b"{}"))
        settings = self._config.tenants
        default = Ask(
            name=f"client {client}",
            slices=settings.slices or self._config.fleet.slices,
            exclusive=settings.exclusive,
        )
        return request.over(default)

    def _grant(self, admitted: list[int]) -> None:
        for tenant in admitted:
            lease = self._pool.leases[tenant]
            self._shared.join(tenant, lease.ask.weight)
            name = lease.ask.name[:80]
            self._record(
                journal.Notice(f"Tenant {tenant}, {name}, has slices {list(lease.slices)}")
            )
            self._granted.pop(tenant).set()
