"""The table of values and the hosts, under deaths, departures and simulated faults."""

import asyncio
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

from byways.cluster.errors import FleetError
from byways.programs import graph, journal
from byways.programs.controller.errors import RequestError

DATA = list(range(16))


async def status_of(awaitable):
    with pytest.raises(RequestError) as raised:
        await awaitable
    return raised.value.status


def test_an_intact_array_can_be_copied_again_to_a_host_that_was_replaced(start_fleet):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        x = fleet.upload(client, fleet.spec(0))
        first = fleet.copy(client, x, fleet.spec(1))
        await client.wait([first])
        fleet.host(2).kill()
        await fleet.replace_dead_hosts()
        assert await status_of(fleet.read(client, first)) == "DATA_LOSS"
        assert list(await fleet.read(client, first.shard(1))) == DATA[8:]  # on the other host
        assert list(await fleet.read(client, fleet.copy(client, x, fleet.spec(1)))) == DATA

    fleet.run(scenario())


def test_a_replacement_gets_the_programs_and_the_lost_hbm_is_free(start_fleet):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        double = await fleet.compile(lambda x: 2 * x, fleet.spec(0), "gang")
        await client.wait([fleet.call(client, double, fleet.upload(client, fleet.spec(0)))])
        fleet.host(0).kill()
        await fleet.replace_dead_hosts()
        assert not fleet.state.values.ledger.used_bytes.any()
        result = fleet.call(client, double, fleet.upload(client, fleet.spec(0)))
        assert list(await fleet.read(client, result)) == [2 * n for n in DATA]

    fleet.run(scenario())


def test_a_death_fails_only_the_waits_that_need_that_host(start_fleet, gate):
    fleet = start_fleet(shared=True)

    async def scenario():
        waits = []
        for index in range(2):
            client = await fleet.connect(b'{"slices": 1, "exclusive": true}')
            held = await fleet.compile(gate, fleet.spec(index), "gang")
            result = fleet.call(client, held, fleet.upload(client, fleet.spec(index)))
            waits.append(asyncio.ensure_future(fleet.read(client, result)))
        await gate.until_entered()
        fleet.host(0).kill()
        await fleet.replace_dead_hosts()
        assert await status_of(waits[0]) == "DATA_LOSS"
        gate.opened.set()
        assert list(await waits[1]) == DATA

    fleet.run(scenario())


def test_a_host_serves_bytes_while_it_runs_a_program(start_fleet, gate):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        spec = fleet.spec(0)
        increment = await fleet.compile(lambda x: x + 1, spec)
        held = await fleet.compile(gate, spec)
        quick = fleet.call(client, increment, fleet.upload(client, spec, first=-1))
        slow = fleet.call(client, held, quick)
        assert list(await fleet.read(client, quick)) == DATA
        assert list(await fleet.read(client, fleet.copy(client, quick, fleet.spec(1)))) == DATA
        assert not any(home.made.done() for home in slow.homes())

    fleet.run(scenario())


def test_the_queued_runs_of_a_tenant_that_has_left_are_dropped(start_fleet, gate):
    fleet = start_fleet(shared=True)

    async def scenario():
        leaver, stayer = await fleet.connect(), await fleet.connect()
        spec = fleet.spec(0)
        held = await fleet.compile(gate, spec, "gang")
        x = fleet.upload(leaver, spec)
        for _ in range(50):
            fleet.call(leaver, held, x)
        await gate.until_entered()
        leaver.leave()
        same = await fleet.compile(lambda x: x, spec, "gang")
        gate.opened.set()
        result = fleet.call(stayer, same, fleet.upload(stayer, spec))
        assert list(await fleet.read(stayer, result)) == DATA
        assert gate.calls == len(spec.devices)  # the one run that had started

    fleet.run(scenario())


def test_a_lost_slice_is_empty_and_the_others_keep_their_shards(start_fleet):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        await client.wait([wide := fleet.upload(client, fleet.spec(0, 1))])
        before = fleet.state.values.held_bytes(0)
        fleet.inject(client, "slice-down slice=1 for=5s")
        fleet.upload(client, fleet.spec(1))  # while it is away
        await fleet.sleep(client, 6)
        assert [fleet.state.values.held_bytes(index) for index in (0, 1)] == [before, 0]
        fleet.state.values.release([wide])
        assert not fleet.state.values.ledger.used_bytes.any()

    fleet.run(scenario())


def test_what_cannot_fit_in_real_memory_is_refused(start_fleet):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        fleet.state.ram_bytes = 200
        first = fleet.upload(client, fleet.spec(0))
        with pytest.raises(RequestError, match=r"real memory.*--shapes-only"):
            fleet.upload(client, fleet.spec(0))
        fleet.state.values.release([first])
        assert list(await fleet.read(client, fleet.upload(client, fleet.spec(0)))) == DATA

    fleet.run(scenario())


def test_a_broken_fleet_ends_every_wait(start_fleet, gate):
    fleet = start_fleet()

    async def scenario():
        client = await fleet.connect()
        held = await fleet.compile(gate, fleet.spec(0))
        x = fleet.upload(client, fleet.spec(0))
        waiting = asyncio.ensure_future(client.wait([fleet.call(client, held, x)]))
        await gate.until_entered()
        fleet.actors.network.kill()
        assert await status_of(client.wait([fleet.copy(client, x, fleet.spec(1))])) == "UNAVAILABLE"
        assert await status_of(waiting) == "UNAVAILABLE"
        assert "the network actor was lost" in fleet.state.take_page().fleet_error

    fleet.run(scenario())


def test_a_host_is_replaced_five_times_and_no_more(start_fleet):
    fleet = start_fleet(slices=1)
    owner = fleet.actors.slices[0].actor
    for _ in range(5):
        fleet.host(1).kill()
        owner.check_hosts()
    fleet.host(1).kill()
    with pytest.raises(FleetError, match="after 5 replacements"):
        owner.check_hosts()
    entries = fleet.controller.next_page().entries
    assert sum(isinstance(entry, journal.ReplacedHost) for entry in entries) == 5


@dataclass
class Tracked:
    """An array, its right value, and whether anything may have happened to it."""

    array: object
    expected: np.ndarray
    slices: tuple
    is_sure: bool
    was_read: bool = False


@dataclass
class Tenant:
    client: object
    arrays: list = field(default_factory=list)


class Chaos:
    """Does seeded things to a shared fleet, and checks every answer against NumPy."""

    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.random = random.Random(seed)
        self.tenants = []
        self.reads = []
        self.is_calm = True  # no slice is down, and no host is dead
        self.deaths = [0] * 6

    def some_slices(self):
        return tuple(self.random.sample(range(3), self.random.choice([1, 1, 2])))

    def track(self, tenant, array, expected, slices, *sources):
        is_sure = self.is_calm and all(source.is_sure for source in sources)
        tenant.arrays.append(Tracked(array, expected, slices, is_sure))

    async def join(self, tenant):
        self.tenants.append(Tenant(await self.fleet.connect()))

    async def leave(self, tenant):
        self.tenants.remove(tenant)
        for tracked in tenant.arrays:
            tracked.is_sure = False
        tenant.client.leave()

    async def upload(self, tenant):
        slices, first = self.some_slices(), self.random.randrange(100)
        spec = self.fleet.spec(*slices, replicated=self.random.random() < 0.3)
        array = self.fleet.upload(tenant.client, spec, first)
        self.track(tenant, array, np.arange(first, first + 16), slices)

    async def compute(self, tenant, x):
        y = self.random.choice([y for y in tenant.arrays if y.array.spec == x.array.spec])
        spread = self.random.choice(["gang", "per shard"])
        compiling = asyncio.ensure_future(self.fleet.compile(np.add, x.array.spec, spread))
        if not self.is_calm:
            await self.fleet.replace_dead_hosts()
        program = await compiling
        result = self.fleet.call(tenant.client, program, x.array, y.array)
        tenant.client.unload(program)
        self.track(tenant, result, x.expected + y.expected, x.slices, x, y)

    async def copy(self, tenant, x):
        slices = self.some_slices()
        spec = self.fleet.spec(*slices, replicated=self.random.random() < 0.3)
        self.track(tenant, self.fleet.copy(tenant.client, x.array, spec), x.expected, slices, x)

    async def free(self, tenant, x):
        tenant.arrays = [other for other in tenant.arrays if other is not x]
        x.is_sure = False
        self.fleet.state.values.release([x.array])

    async def read(self, tenant, x):
        """The answer may come at any later point."""
        reading = tenant.client.read(x.array)

        async def check():
            try:
                shards = await reading
            except RequestError as error:
                assert not x.is_sure, error.message  # noqa: PT017
                assert error.status in ("DATA_LOSS", "CANCELLED")  # noqa: PT017
                return "failed"
            for position, shard in shards.items():
                assert list(shard) == list(x.expected[np.ix_(*x.array.spec.tiling.box(position))])
            x.was_read = True
            return "read"

        self.reads.append(asyncio.ensure_future(check()))

    def strike(self, index):
        self.is_calm = False
        for tenant in self.tenants:
            for tracked in tenant.arrays:
                tracked.is_sure &= tracked.was_read and index not in tracked.slices

    async def lose_slice(self, tenant):
        self.strike(index := self.random.randrange(3))
        self.fleet.state.timeline.health.strike(
            graph.Fault(f"slice-down slice={index}", "slice-down", for_seconds=1e-3, slice=index)
        )

    async def kill_host(self, tenant):
        if self.deaths[process := self.random.randrange(6)] < 5:
            self.deaths[process] += 1
            self.strike(process // 2)
            self.fleet.host(process).kill()

    async def settle(self, tenant=None):
        await self.fleet.replace_dead_hosts()
        await asyncio.gather(*(self.fleet.sleep(each.client, 1) for each in self.tenants))
        await asyncio.gather(*self.reads)
        self.is_calm = True

    async def play(self, steps):
        plain = {self.join: 1, self.leave: 1, self.upload: 6, self.settle: 4}
        plain |= {self.lose_slice: 1, self.kill_host: 1}
        on_array = {self.compute: 8, self.copy: 8, self.free: 3, self.read: 10}
        for _ in range(steps):
            if not self.tenants:
                await self.join(None)
            tenant = self.random.choice(self.tenants)
            weights = plain | on_array if tenant.arrays else plain
            [action] = self.random.choices(list(weights), list(weights.values()))
            await action(tenant, *[self.random.choice(tenant.arrays)] if action in on_array else [])
        await self.settle()
        for tenant in self.tenants:
            for tracked in tenant.arrays:
                await self.read(tenant, tracked)
        await self.settle()
        for tenant in list(self.tenants):
            await self.leave(tenant)
        return [read.result() for read in self.reads]


def test_any_mix_of_work_faults_deaths_and_tenants(start_fleet):
    outcomes = []
    for seed in range(12):
        fleet = start_fleet(shared=True)
        outcomes += fleet.run(Chaos(fleet, seed).play(120))
        assert fleet.state.failure is None
        assert not fleet.state.values.ledger.used_bytes.any()
        assert (list(fleet.state.values), fleet.state.values.ram_bytes) == ([], 0)
        fleet.run(fleet.until_hosts_are_empty())
        fleet.actors.stop()
    assert min(outcomes.count("read"), outcomes.count("failed")) > 50
