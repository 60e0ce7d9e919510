"""An embedded fleet in pytest's own process, driven through the controller's `Client`.

Its hosts run NumPy functions, so that a test can hold one up or watch what runs.
"""

import asyncio
import itertools
import threading

import numpy as np
import pytest

from byways.actors.embedded import Embedded
from byways.actors.fleet import Actors
from byways.cluster.config.schema import Config
from byways.cluster.faults import parse_fault
from byways.programs import graph
from byways.programs.compiler.cache import Cache
from byways.programs.controller.client import Client, Program
from byways.programs.controller.state import FleetSettings
from byways.programs.controller.values import buffer_of
from byways.programs.runtime import instructions as do
from byways.programs.runtime.loader import Loader
from byways.programs.tiling import Tiling, join_shards

LENGTH = 16


class NumpyProgram:
    compiled = do.Compiled([], [], "miss")
    result_bytes = temporary_bytes = 0

    def __init__(self, function):
        self.function = function

    def run(self, inputs, call_script=None):
        return [{i: self.function(*(shards[i] for shards in inputs)) for i in inputs[0]}]


class Fleet:
    """Slices of v5e-16, each on two hosts. Call its coroutines within `run`."""

    def __init__(self, slices=3, shared=False, **sections):
        fleet = {"tpu": "v5e-16", "slices": slices}
        config = Config(fleet=fleet, ray={"max_host_processes": 2 * slices}, **sections)
        self.actors = Actors(Embedded(), FleetSettings(config, Cache(None), is_shared=shared))
        for actor, nodes in zip(self.actors.slices, self.actors.nodes, strict=True):
            actor.ask("start", nodes).result()
        self.controller = self.actors.controller.actor
        self.state = self.controller.state
        self._numbers = itertools.count(1)

    def run(self, coroutine):
        return self.controller.run(asyncio.wait_for(coroutine, 60))

    def host(self, process):
        return self.actors.slices[process // 2].actor.watches[process].actor

    async def replace_dead_hosts(self):
        for actor in self.actors.slices:
            await asyncio.to_thread(actor.actor.check_hosts)

    async def connect(self, request=b""):
        client = Client(self.state, next(self._numbers))
        await client.join(request)
        return client

    def spec(self, *slices, replicated=False):
        """A vector over the first and last device of each slice, which are on different hosts."""
        devices = tuple(16 * index + offset for index in slices for offset in (0, 15))
        tiling = Tiling((LENGTH,), (len(devices),), tuple(range(len(devices))))
        if replicated:
            tiling = Tiling.replicated((LENGTH,), len(devices))
        return graph.ArraySpec("int64", tiling, devices, "device")

    def keep(self, array):
        self.state.values.retain(array)
        return array

    def upload(self, client, spec, first=0):
        data = np.arange(first, first + LENGTH)
        shards = {i: data[np.ix_(*spec.tiling.box(i))] for i in range(len(spec.devices))}
        return self.keep(client.upload(spec, shards))

    def copy(self, client, array, spec):
        return self.keep(*client.transfer([array], [spec], reshard=True))

    async def compile(self, function, spec, spread="per shard", seconds=1e-3):
        on_hosts, _ = await self.state.placement.load("work", function, spec.devices, spread)
        return Program(
            name="work",
            devices=spec.devices,
            price=graph.GangPrice(seconds),
            result_specs=(spec,),
            result_buffers=(buffer_of(spec, "from work"),),
            memory=None,
            on_hosts=on_hosts,
        )

    def call(self, client, program, *arrays):
        return self.keep(*client.execute(program, arrays, donates=False).results)

    async def read(self, client, array):
        return join_shards(array.spec.tiling, await client.read(array))

    def inject(self, client, text):
        client.simulate(graph.Inject(parse_fault(text)))

    async def sleep(self, client, seconds):
        await client.ask(graph.Sleep(round(seconds * 1e9)))

    async def until_hosts_are_empty(self):
        workers = [self.host(i).actor.worker for i in range(2 * len(self.actors.slices))]
        while any(len(worker.store) for worker in workers):
            await asyncio.sleep(0.002)


class Gate:
    """A program that really waits until the gate is opened."""

    def __init__(self):
        self.entered = threading.Event()
        self.opened = threading.Event()
        self.calls = 0

    def __call__(self, x):
        self.calls += 1
        self.entered.set()
        assert self.opened.wait(60)
        return x

    async def until_entered(self):
        await asyncio.to_thread(self.entered.wait, 60)


@pytest.fixture
def gate():
    yield (gate := Gate())
    gate.opened.set()


@pytest.fixture
def start_fleet(monkeypatch):
    monkeypatch.setattr(Loader, "load", lambda self, function: NumpyProgram(function))
    monkeypatch.setattr(Loader, "warm_up", lambda self: None)
    fleets = []

    def start(**options):
        fleets.append(Fleet(**options))
        return fleets[-1]

    yield start
    for fleet in fleets:
        fleet.actors.stop()
