"""One client's work on the fleet.

Each method does a request's whole bookkeeping at once: it checks HBM, enters the new values in the
table, instructs the hosts, and adds a node to the timeline. Only then may its caller wait.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs import graph, journal
from byways.programs.controller import shapes_only
from byways.programs.controller.callbacks import CallbackRun, Callbacks
from byways.programs.controller.errors import RequestError
from byways.programs.controller.hosts import Task, outcomes
from byways.programs.controller.ledger import Demand
from byways.programs.controller.placement import HostProgram, known_failure
from byways.programs.controller.state import FleetState
from byways.programs.controller.tenancy import Seat
from byways.programs.controller.values import Array, Value, buffer_of, inputs_of
from byways.programs.cost.memory import Buffer, Memory
from byways.programs.dtypes import STRING
from byways.programs.graph import Answer, ArraySpec, Failure, Job, place_of
from byways.programs.runtime import instructions as do
from byways.programs.runtime import ram

PriceOfCounts = Callable[[tuple[int, ...]], Awaitable[graph.GangPrice]]


@dataclass(frozen=True)
class Program:
    """A compiled program, as the controller runs it."""

    name: str
    devices: Devices
    price: graph.GangPrice
    result_specs: tuple[ArraySpec, ...]
    result_buffers: tuple[Buffer, ...]
    memory: Memory | None  # None for colocated Python, which runs beside the TPUs
    on_hosts: HostProgram | None  # None if its runs are only timed
    callbacks: Callbacks | None = None


@dataclass(frozen=True)
class Execution:
    """One run of a program. It is over, really, once all its `tasks` are."""

    results: list[Array]
    tasks: Sequence[Task] = ()
    failure: Failure | None = None  # of an input, so that it never ran
    callbacks: CallbackRun | None = None


class Client:
    """What one connection has asked of the fleet. New arrays live until they are released."""

    def __init__(self, fleet: FleetState, number: int) -> None:
        self.fleet = fleet
        self.number = number
        self.seat = Seat(tenant=graph.OWNER, slices=())
        self.compile_seconds = 0.0  # that TPUs would have taken, for all its programs
        self._hardware = fleet.config.hardware
        self._has_left = asyncio.Event()

    async def join(self, request_json: bytes) -> None:
        self.seat = await self.fleet.tenancy.admit(self.number, request_json)

    def leave(self) -> None:
        """Its values, its slices and its real work that has not started are all given up."""
        self._has_left.set()
        self.fleet.profiles.discard(self.number)
        self.fleet.placement.cancel(self.number)
        self.fleet.values.release_client(self.number)
        with self.fleet.failing_the_fleet():
            self.fleet.tenancy.leave(self.number)

    def check_own(self, devices: Devices) -> None:
        if not devices or not set(place_of(self._hardware, devices).slices) <= {*self.seat.slices}:
            raise RequestError("PERMISSION_DENIED", "Byways: those are not this client's devices.")

    def execute(self, program: Program, arguments: Sequence[Array], *, donates: bool) -> Execution:
        execution, node = self._start(program, arguments, donates=donates)
        self.simulate(node)
        self._corrupt(node, execution.results)
        return execution

    async def execute_and_count(
        self, program: Program, arguments: Sequence[Array], price: PriceOfCounts, *, donates: bool
    ) -> Execution:
        """For a program whose last result is its counts. The timeline waits for the real run."""
        execution, node = self._start(program, arguments, donates=donates)
        *results, counts = execution.results
        with contextlib.suppress(RequestError):  # it surfaces when the results are used
            if shards := await self.fetch(counts).shards():
                most = np.max(list(shards.values()), axis=0)  # a gang keeps its slowest's pace
                node = replace(node, price=await price(tuple(most.tolist())))
        self.fleet.values.discard([counts])
        self.simulate(node)
        self._corrupt(node, results)
        return replace(execution, results=results)

    def unload(self, program: Program) -> None:
        if program.on_hosts:
            self.fleet.placement.unload(program.on_hosts)

    def transfer(
        self, sources: Sequence[Array], targets: Sequence[ArraySpec], *, reshard: bool
    ) -> list[Array]:
        """Moves all of `sources` as one flow."""
        if not sources:
            return []
        moves = [
            _checked_move(source.spec, target, reshard=reshard)
            for source, target in zip(sources, targets, strict=True)
        ]
        device_lists = dict.fromkeys(target.devices for target in targets)
        devices = tuple(dict.fromkeys(device for own in device_lists for device in own))
        hbm_bytes = self._admit_arrays("a transfer", targets)
        job = Job("a transfer", place_of(self._hardware, devices), hbm_bytes)
        results = []
        copies = []
        for source, move in zip(sources, moves, strict=True):
            buffer = buffer_of(move.target, "from a transfer")
            # A copy may share its source's bytes, so it surely takes no RAM.
            value = self.fleet.values.create(
                self.number, move.target, job, buffer, is_real=source.is_real, ram_bytes=0
            )
            results.append(Array(move.target, value))
            if failure := known_failure([source]):
                _fail([value], failure)
            elif source.is_real:
                copies.append((source, move, value))
        self.fleet.placement.copy(copies)
        self.simulate(graph.Transfer(job, inputs_of(self._hardware, sources), tuple(moves)))
        return results

    def upload(self, spec: ArraySpec, shards: do.Shards, *, from_storage: bool = False) -> Array:
        """`shards` may be empty for an array that `--shapes-only` does not keep."""
        if spec.dtype == STRING and not spec.is_on_cpu:
            raise UnsupportedError("TPU devices hold no string arrays; put them on a CPU device")
        is_real = self.keeps(spec)
        if is_real and shards.keys() != set(range(len(spec.devices))):
            raise ValueError("an upload needs one shard for each device")
        hbm_bytes = self._admit_arrays("an upload", [spec])
        if is_real:
            self._check_ram("an upload", spec.global_bytes)
        job = Job("an upload", place_of(self._hardware, spec.devices), hbm_bytes)
        value = self._create(spec, job, buffer_of(spec, "from an upload"), is_real=is_real)
        if is_real:
            self.fleet.placement.store(value, shards)
        host_of = self._hardware.host_of
        copies = len({(host_of(spec.devices[i]), id(shard)) for i, shard in shards.items()})
        sent_bytes = spec.global_bytes if from_storage else copies * spec.shard_bytes
        self.simulate(graph.Upload(job, spec, sent_bytes, from_storage=from_storage))
        return Array(spec, value)

    def keeps(self, spec: ArraySpec) -> bool:
        """Whether such an array has real values."""
        return not (self.fleet.settings.shapes_only and shapes_only.is_large_array(spec))

    def donate(self, arrays: Iterable[Array]) -> None:
        """Releases their HBM, even if the client has yet to forget some views of their shards."""
        for array in arrays:
            if isinstance(array.operand, Value):
                self.fleet.values.ledger.release(array.operand.hbm)

    def wait(self, arrays: Sequence[Array], *, stored_bytes: int = 0) -> Awaitable[None]:
        """Ends once the arrays are ready both in simulated time and really."""
        self.fleet.hosts.flush()
        tasks = dict.fromkeys(home.made for array in arrays for home in array.homes())
        failure = known_failure(arrays)
        answer = self.ask(graph.Wait(inputs_of(self._hardware, arrays), stored_bytes))

        async def finish() -> None:
            await answer
            _check([failure])
            _check(await outcomes(tasks))

        return finish()

    async def wait_until_computed(self, execution: Execution) -> None:
        """Lets no simulated time pass, except for callbacks that really fired."""
        _check([execution.failure])
        if execution.callbacks:
            self.fleet.hosts.flush()
        results = await outcomes(execution.tasks)
        if (run := execution.callbacks) and run.round_trips:
            await self.ask(graph.Callbacks(round(run.round_trips), round(run.size_bytes)))
        _check(results)

    def wait_any(
        self, groups: Sequence[Sequence[Array]], deadline_ns: int | None, *, is_for_threads: bool
    ) -> Awaitable[Answer]:
        inputs = tuple(inputs_of(self._hardware, group) for group in groups)
        return self.ask(
            graph.WaitAny(groups=inputs, deadline_ns=deadline_ns, is_for_threads=is_for_threads)
        )

    def read(self, array: Array) -> Awaitable[do.Shards]:
        """One shard for each tile, or none if the array is not real."""
        shards = [array.shard(position) for position in array.spec.tiling.distinct_shards()]
        fetched = self.fetch(array)
        if not array.is_real:
            self.fleet.zero_reads += 1
        node = graph.Read(
            inputs=inputs_of(self._hardware, shards),
            value=array.ref(0)[0].number,
            size_bytes=array.spec.shard_bytes * len(shards),
        )
        answer = self.ask(node)

        async def finish() -> do.Shards:
            await answer
            return await fetched.shards()

        return finish()

    def fetch(self, array: Array) -> "Fetch":
        """Asks the hosts for an array's bytes, outside simulated time."""
        positions = array.spec.tiling.distinct_shards() if array.is_real else ()
        refs = {position: array.ref(position) for position in positions}
        failure = known_failure([array])
        tasks = [] if failure else self.fleet.placement.fetch(refs.values())
        self.fleet.hosts.flush()
        names = {position: (value.number, own) for position, (value, own) in refs.items()}
        return Fetch(names=names, tasks=tasks, failure=failure)

    def simulate(self, node: graph.Node) -> asyncio.Future[Answer]:
        if self._has_left.is_set():  # a callback of its last program may still arrive
            raise RequestError("CANCELLED", "The client has left.")
        return self.fleet.simulate(self.seat.tenant, node)

    def ask(self, node: graph.Node) -> Awaitable[Answer]:
        """Adds `node` now. Awaiting the result raises the node's failure, if it has one."""
        answered = self.simulate(node)

        async def finish() -> Answer:
            answer = await answered
            if answer.restart_cause is not None:
                self.fleet.order_restart(answer.restart_cause)
                await self._has_left.wait()  # a job that is killed catches no error
            _check([answer.failure])
            return answer

        return finish()

    def _start(
        self, program: Program, arguments: Sequence[Array], *, donates: bool
    ) -> tuple[Execution, graph.Compute]:
        fleet = self.fleet
        job = Job(program.name, place_of(self._hardware, program.devices))
        if memory := program.memory:
            demand = Demand(
                name=program.name,
                devices=program.devices,
                results=program.result_buffers,
                program_id=program.price.program_id,
                memory=memory,
                donates=donates,
                arguments=((value.hbm for value in array.values) for array in arguments),
            )
            job.hbm_bytes = self._admit(demand)
        on_hosts = program.on_hosts if all(array.is_real for array in arguments) else None
        if on_hosts:
            self._check_ram(program.name, sum(spec.global_bytes for spec in program.result_specs))
        values = [
            self._create(spec, job, buffer, is_real=on_hosts is not None)
            for spec, buffer in zip(program.result_specs, program.result_buffers, strict=True)
        ]
        results = [Array(value.spec, value) for value in values]
        inputs = inputs_of(self._hardware, arguments)
        node = graph.Compute(job, inputs, program.price, is_gang=memory is not None)
        if on_hosts is None:
            fleet.skipped_runs += 1
            execution = Execution(results)
        elif failure := known_failure(arguments):
            _fail(values, failure)
            execution = Execution(results, failure=failure)
        else:
            run = self._callback_run(program, job)
            relay = run.relay if run else None
            tasks = fleet.placement.run(self.number, on_hosts, arguments, values, relay)
            execution = Execution(results, tasks, callbacks=run)
        return execution, node

    def _corrupt(self, node: graph.Compute, results: Sequence[Array]) -> None:
        """Flips the bits that `corrupt` faults choose in a program's new results."""
        corruption = self.fleet.timeline.health.corruption
        if not (corruption.is_waiting and node.is_gang):
            return
        values = [value for array in results for value in array.values]
        is_real = all(value.is_real for value in values)
        for flip in corruption.take(node.job, [value.spec for value in values], is_real=is_real):
            value = values[flip.result]
            if value.homes:
                instruction = do.Flip(value.number, flip.position, flip.element, flip.bit)
                self.fleet.hosts.tell(value.home_of(flip.position).host, instruction)

    def _callback_run(self, program: Program, job: Job) -> CallbackRun | None:
        if program.callbacks is None:
            return None
        end = graph.Wait((graph.Input(job, job.place.slices),))
        return CallbackRun(program.callbacks, reach_end=lambda: self.ask(end))

    def _create(self, spec: ArraySpec, job: Job, buffer: Buffer, *, is_real: bool) -> Value:
        ram_bytes = spec.global_bytes if is_real else 0
        return self.fleet.values.create(
            self.number, spec, job, buffer, is_real=is_real, ram_bytes=ram_bytes
        )

    def _admit(self, demand: Demand) -> int:
        """Returns the bytes that its fullest device will hold."""
        admission = self.fleet.values.check(demand)
        if admission.verdict != "fits":
            self.fleet.record(journal.HbmWarning(demand.name, admission.verdict, admission.reason))
        if admission.overflow:
            self.fleet.record(admission.overflow)
            raise RequestError.of(Failure("RESOURCE_EXHAUSTED", admission.reason))
        return admission.fullest_bytes

    def _admit_arrays(self, name: str, specs: Iterable[ArraySpec]) -> int:
        """For the targets of an upload or a transfer, whose sources are still held."""
        buffers: dict[Devices, list[Buffer]] = defaultdict(list)
        for spec in specs:
            buffers[spec.devices].append(buffer_of(spec, f"from {name}"))
        for devices in buffers:
            self.check_own(devices)
        return max(self._admit(Demand(name, devices, own)) for devices, own in buffers.items())

    def _check_ram(self, name: str, needed_bytes: int) -> None:
        """Refuses what surely cannot fit. Each host also checks what is really free."""
        free_bytes = self.fleet.ram_bytes - self.fleet.values.ram_bytes
        if needed_bytes > free_bytes:
            raise RequestError.of(ram.shortage(name, needed_bytes, max(free_bytes, 0)))


@dataclass(frozen=True)
class Fetch:
    """An array's bytes, on their way from the hosts."""

    names: Mapping[int, do.ShardId]  # by position in the array
    tasks: Sequence[Task]
    failure: Failure | None

    async def shards(self) -> do.Shards:
        _check([self.failure])
        arrived: dict[do.ShardId, do.Shard | Failure] = {}
        for outcome in await outcomes(self.tasks):
            _check([outcome])
            if isinstance(outcome, do.Parcel):
                arrived |= outcome.unpack(only=self.names.values())
        _check(arrived.values())
        found = {position: arrived[name] for position, name in self.names.items()}
        return {i: shard for i, shard in found.items() if not isinstance(shard, Failure)}


def _check(results: Iterable[object]) -> None:
    for result in results:
        if isinstance(result, Failure):
            raise RequestError.of(result)


def _fail(values: Iterable[Value], failure: Failure) -> None:
    for value in values:
        value.failure = failure


def _checked_move(source: ArraySpec, target: ArraySpec, *, reshard: bool) -> graph.Move:
    is_same_shape = source.tiling.shape == target.tiling.shape
    if not is_same_shape or len(target.tiling.tiles) != len(target.devices):
        raise ValueError("the target of a copy does not fit its source")
    if target.dtype == STRING and (not target.is_on_cpu or source.tiling != target.tiling):
        raise UnsupportedError("string arrays can only be copied, as they are, among CPU devices")
    return graph.Move(source=source, target=target, reshard=reshard)
