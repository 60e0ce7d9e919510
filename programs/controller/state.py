"""Everything that the controller knows about one fleet. It all lives on one event loop."""

import asyncio
import contextlib
import traceback
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError
from byways.cluster.slice_map import SliceMap
from byways.programs import graph, journal
from byways.programs.compiler.cache import Cache
from byways.programs.controller.callbacks import CallbackChannel
from byways.programs.controller.errors import RequestError
from byways.programs.controller.hosts import HostAddress, Hosts
from byways.programs.controller.placement import Placement
from byways.programs.controller.profiles import Profiles
from byways.programs.controller.tenancy import ManyTenants, OneScript, Tenancy
from byways.programs.controller.values import ValueTable
from byways.programs.graph import Answer, Failure
from byways.programs.timeline.events import Event, fault_row
from byways.programs.timeline.flows import Advance
from byways.programs.timeline.health import Resources

_PAGE_WALL_SECONDS = 0.2  # the longest that an entry waits for the launcher to take it


@dataclass(frozen=True)
class FleetSettings:
    """How a fleet is to run."""

    config: Config
    cache: Cache
    shapes_only: bool = False
    strict: bool = False  # refuse what TPUs would, and multiply as they do
    is_shared: bool = False  # among the tenants of `byways serve`


class FleetState:
    """Owns the pool, the slice map, the values and their ledger, the hosts and the timeline."""

    def __init__(self, settings: FleetSettings, advance_network: Advance) -> None:
        self.settings = settings
        self.config = config = settings.config
        self._entries: list[journal.Entry] = []
        self._has_news = asyncio.Event()
        self._answers: set[asyncio.Future[Answer]] = set()
        self.profiles = Profiles(config.hardware)
        self.hosts = Hosts(config.controller.max_batch_nodes)
        self.placement = Placement(config.host_map, self.hosts)
        self.values = ValueTable(config.hardware, self.placement.drop)
        self.slice_map = SliceMap(config.fleet.slices, config.recovery.spare_slices)
        resources = Resources(slice_map=self.slice_map, memory=self.values)
        kind = ManyTenants if settings.is_shared else OneScript
        self.tenancy: Tenancy = kind(config, advance_network, resources, self.record)
        self.timeline = self.tenancy.timeline
        self.callback_channels: dict[str, CallbackChannel] = defaultdict(CallbackChannel)
        self.pricing: list[str] = []  # an activity for each program that is being priced
        self.ram_bytes = 0  # of all the machines that hosts are on
        self.skipped_runs = 0
        self.zero_reads = 0
        self.restart_cause: str | None = None
        self.failure: Failure | None = None  # set once the real fleet has broken or ended
        self._clockwork = asyncio.create_task(self._keep_time())

    def add_host(self, address: HostAddress, replaces_because: str | None) -> None:
        if lost := self.hosts.add(address):
            self.values.lose_host(lost)
            self.record(journal.ReplacedHost(replaces_because or "it was replaced"))
        addresses = (host.address for host in self.hosts.all())
        self.ram_bytes = sum({each.node: each.node_ram_bytes for each in addresses}.values())

    def simulate(self, tenant: int, node: graph.Node) -> asyncio.Future[Answer]:
        """Adds `node` to the timeline now. The answer comes once the tenant's clock is past it."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._answers.add(answer)

        def settle(given: Answer) -> None:
            self._answers.discard(answer)
            if not answer.done():
                answer.set_result(given)

        if self.failure:
            settle(Answer(self.timeline.clock_ns, self.failure))
        else:
            with self.failing_the_fleet():
                self.timeline.add(tenant, node, settle)
        return answer

    def check_working(self) -> None:
        if self.failure:
            raise RequestError.of(self.failure)

    def fail(self, reason: str) -> None:
        """Ends every wait, now and from now on. The first reason stands."""
        if self.failure:
            return
        self.failure = Failure("UNAVAILABLE", reason)
        self._clockwork.cancel()
        self.hosts.fail(self.failure)
        for answer in self._answers:
            if not answer.done():
                answer.set_result(Answer(self.timeline.clock_ns, self.failure))
        self._answers.clear()
        self._has_news.set()

    @contextlib.contextmanager
    def failing_the_fleet(self) -> Iterator[None]:
        """For work on the timeline, which an error would leave half done."""
        try:
            yield
        except FleetError as error:
            self.fail(str(error))
        except Exception:
            self.fail(f"the timeline hit a bug; please report it:\n{traceback.format_exc()}")

    def order_restart(self, cause: str) -> None:
        """The launcher will end the script, and start it again."""
        self.restart_cause = cause
        self._has_news.set()

    async def restart(self) -> None:
        answer = await self.simulate(graph.OWNER, graph.Restart())
        if answer.failure:
            raise FleetError(answer.failure.message)
        self.restart_cause = None

    async def finish(self) -> journal.JournalPage:
        await self.simulate(graph.OWNER, graph.Drain())
        if peak := self.values.ledger.peak(value.hbm for value in self.values):
            self.record(peak)
        page = self.take_page()
        self.fail("the fleet that held this array or program has ended")
        return page

    def record(self, entry: journal.Entry) -> None:
        self._entries.append(entry)
        self.profiles.add(entry)
        if not isinstance(entry, Event) or entry.kind in ("metric", "fault"):
            self._has_news.set()

    async def next_page(self) -> journal.JournalPage:
        """Waits a while, unless there is something that should not be lost with this process."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), _PAGE_WALL_SECONDS)
        return self.take_page()

    def hurry_page(self) -> None:
        self._has_news.set()

    def activity(self) -> str | None:
        """The real work that has been waited for longest, in words for the user."""
        return self.hosts.oldest_activity() or next(iter(self.pricing), None)

    def take_page(self) -> journal.JournalPage:
        self._has_news.clear()
        entries, self._entries = self._entries, []
        return journal.JournalPage(
            entries=tuple(entries),
            clock_ns=self.timeline.clock_ns,
            hbm_peak_bytes=self.values.ledger.slice_peaks_bytes(),
            hbm_peak_bytes_range=self.values.ledger.peak_bytes_range,
            skipped_runs=self.skipped_runs,
            zero_reads=self.zero_reads,
            restart_cause=self.restart_cause,
            fleet_error=self.failure.message if self.failure else None,
        )

    def describe(self) -> dict[str, Any]:
        """What `byways status` shows."""
        fleet = self.config.hardware
        devices: list[dict[str, Any]] = [
            {"slice": fleet.slice_of(device), "pending": 0, "running": None, "hbm_bytes": used}
            for device, used in enumerate(self.values.ledger.used_bytes.tolist())
        ]
        for work in self.timeline.jobs.pending_work():
            for device in work.devices:
                devices[device]["pending"] += work.programs
                devices[device]["running"] = work.running or devices[device]["running"]
        return {
            "schema": 1,
            "fleet": fleet.describe(),
            "tpu": self.config.fleet.tpu,
            "slices": fleet.slices,
            "shapes_only": self.settings.shapes_only,
            "physical_slices": list(map(self.slice_map.physical, range(fleet.slices))),
            "simulated_seconds": self.timeline.clock_ns / 1e9,
            **self.tenancy.describe(),
            "hbm_capacity_bytes": fleet.chip.usable_hbm_bytes,
            "devices": devices,
            "faults": list(map(fault_row, self.timeline.health.in_force)),
        }

    async def _keep_time(self) -> None:
        with self.failing_the_fleet():
            await self.tenancy.keep_time()
