"""Jitted programs: the controller prices each, and has the hosts that will run it compile it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from byways.cluster.errors import UnsupportedError
from byways.cluster.network.links import Links
from byways.cluster.topology import Devices
from byways.cluster.units import size_text
from byways.programs import journal
from byways.programs.callback_messages import TABLE_OPTION, CallbackTable
from byways.programs.compiler import counters, shardings
from byways.programs.compiler.cache import Lookup
from byways.programs.controller.analysis import Analysis, analyse
from byways.programs.controller.callbacks import Callbacks
from byways.programs.controller.client import Client, Program
from byways.programs.controller.counted import CountedPrices
from byways.programs.controller.errors import RequestError
from byways.programs.controller.hosts import Task
from byways.programs.controller.placement import HostProgram, owned_positions
from byways.programs.controller.program_text import program_text
from byways.programs.controller.state import FleetState
from byways.programs.controller.values import buffer_of
from byways.programs.cost.ir import Port
from byways.programs.cost.memory import Memory
from byways.programs.graph import ON_CPU, ArraySpec, GangPrice
from byways.programs.protocol import devices, wire
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles
from byways.programs.protocol.messages import Message, message_type
from byways.programs.runtime.instructions import MAX_VIRTUAL_DEVICES, Compiled, Spread, XlaSource
from byways.programs.tiling import Tiling

_NO_TIME = GangPrice(compute_seconds=0)

_Loaded = tuple[HostProgram | None, list[Compiled]]


@dataclass(frozen=True)
class _Request:
    """What a client has asked to compile."""

    code: bytes
    options: Message  # a `CompileOptionsProto`
    device_ids: Devices  # as the client numbers them
    devices: Devices
    callbacks: Callbacks | None

    @property
    def is_on_cpu(self) -> bool:
        """On the colocated CPU devices, where it takes no simulated time and no HBM."""
        return self.device_ids != self.devices


class XlaExecutable(Executable):
    """A jitted program. If no host has compiled it, its runs are only timed."""

    def __init__(
        self,
        client: Client,
        request: _Request,
        analysis: Analysis,
        on_hosts: HostProgram | None,
        chosen: Compiled | None,
    ) -> None:
        """`chosen` has XLA's shardings, if it compiled the whole program. Else Shardy's stand."""
        self._client = client
        self._request = request
        self._analysis = analysis
        self._donated = {i for i, port in enumerate(analysis.arguments) if port.donated}
        self._calling_back: list[Task] = []
        self.name = analysis.name
        self.device_ids = request.device_ids
        self.argument_shardings = self._shardings(
            analysis.arguments, chosen.argument_shardings if chosen else None
        )
        self.result_shardings = self._shardings(
            analysis.results, chosen.result_shardings if chosen else None
        )
        self.result_memory_kinds = [port.memory_kind for port in analysis.results]
        specs = tuple(map(self._spec, analysis.results, self.result_shardings))
        sources = (f"from {self.name} {line}".rstrip() for line in analysis.result_sources)
        self._program = Program(
            name=self.name,
            devices=request.devices,
            price=_NO_TIME if request.is_on_cpu else analysis.price.gang,
            result_specs=specs,
            result_buffers=tuple(map(buffer_of, specs, sources)),
            memory=None if request.is_on_cpu else analysis.price.memory,
            on_hosts=on_hosts,
            callbacks=request.callbacks,
        )
        self._prices: CountedPrices | None = None
        self._slowest_seconds = analysis.reported_price.seconds
        self._recorded_ids: set[str] = set()
        if analysis.counted and on_hosts:
            config = client.fleet.config
            links = Links(config.hardware, config.network)
            self._prices = CountedPrices(analysis.counted, request.devices, links)
            self._program = _with_counts_result(self._program, analysis.counted.slots)

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        arrays = [handles[handle] for handle in arguments]
        shard_counts = [len(array.spec.devices) for array in arrays]
        if shard_counts != [len(self.device_ids)] * len(self._analysis.arguments):
            raise ValueError(f"these are not the arguments of {self.name}")
        donated = self._donated.difference(kept)
        if self._prices is None:
            execution = self._client.execute(self._program, arrays, donates=bool(donated))
        else:
            execution = await self._client.execute_and_count(
                self._program, arrays, self._price_of_counts, donates=bool(donated)
            )
        # The client fetches a status whether or not it waits, so that must take no simulated time.
        status = partial(self._client.wait_until_computed, execution)
        if execution.callbacks:
            self._calling_back = [task for task in self._calling_back if not task.done()]
            self._calling_back += execution.tasks
        return Launch(execution.results, donated=donated, status=status)

    def describe(self, metadata: Message) -> None:
        _write_memory(metadata.compiled_memory_stats, self._analysis.price.memory)
        metadata.donated_input_indices.donated_input_indices.extend(sorted(self._donated))
        analysis = self._analysis
        _write_layouts(
            metadata.parameter_layouts_list, analysis.arguments, analysis.argument_layouts
        )
        _write_layouts(metadata.output_layouts_list, analysis.results, analysis.result_layouts)
        if len(self.device_ids) > 1:
            _write_shardings(metadata.parameter_shardings, self.argument_shardings)
            _write_shardings(metadata.output_shardings, self.result_shardings)

    def cost_analysis(self) -> Mapping[str, float]:
        price = self._analysis.price
        return {
            "flops": price.flops,
            "bytes accessed": price.hbm_bytes,
            "optimal_seconds": price.seconds,
            "ici_seconds": price.ici_seconds,
            "dcn_seconds": price.dcn_seconds,
        }

    def text(self) -> str:
        return program_text(self._request.code)

    def unload(self) -> None:
        self._client.unload(self._program)
        if callbacks := self._request.callbacks:
            ended = asyncio.gather(*self._calling_back)
            ended.add_done_callback(lambda _: callbacks.channel.release(callbacks.table.number))

    async def _price_of_counts(self, counts: tuple[int, ...]) -> GangPrice:
        assert self._prices is not None
        if self._request.is_on_cpu:
            return _NO_TIME
        price = await asyncio.to_thread(self._prices.price, counts)
        if price.seconds > self._slowest_seconds or price.program_id not in self._recorded_ids:
            self._slowest_seconds = max(price.seconds, self._slowest_seconds)
            self._recorded_ids.add(price.program_id)
            self._client.fleet.record(journal.Repriced(self.name, price))
        return price.gang

    def _shardings(self, ports: Sequence[Port], chosen: list[bytes] | None) -> list[bytes]:
        if chosen is None:
            return [shardings.op_sharding_of(port.tensor, len(self.device_ids)) for port in ports]
        return chosen[: len(ports)] or [shardings.REPLICATED] * len(ports)  # () has one too

    def _spec(self, port: Port, sharding: bytes) -> ArraySpec:
        return ArraySpec(
            dtype=port.tensor.dtype,
            tiling=shardings.tiling_of(sharding, port.tensor.global_shape, len(self.device_ids)),
            devices=self._request.devices,
            memory_kind=ON_CPU + port.memory_kind if self._request.is_on_cpu else port.memory_kind,
        )


def _with_counts_result(program: Program, slots: int) -> Program:
    """Each device returns counts of its own. A TPU would not, so they take no HBM."""
    devices = len(program.devices)
    tiling = Tiling(shape=(devices * slots,), grid=(devices,), tiles=tuple(range(devices)))
    spec = ArraySpec("int64", tiling, program.devices, memory_kind="unpinned_host")
    return replace(
        program,
        result_specs=(*program.result_specs, spec),
        result_buffers=(*program.result_buffers, buffer_of(spec, "counts")),
    )


async def compile_program(client: Client, code: bytes, options: Message) -> XlaExecutable:
    """`options` is a `CompileOptionsProto`."""
    fleet = client.fleet
    request = _read_request(client, code, options)
    async with _compiling_early(fleet, request) as early:
        lookup, analysis = await _analyse(fleet, request)
        if not request.is_on_cpu:
            _check_against_hardware(fleet, analysis)
        on_hosts, compiled = await (early or _compile_on_hosts(fleet, request, analysis))
    if on_hosts is not None:
        on_hosts = replace(on_hosts, name=analysis.name)
    chosen = compiled[0] if compiled and analysis.shard_code is None else None
    executable = XlaExecutable(client, request, analysis, on_hosts, chosen)
    for note in _caveats(fleet, request, analysis, is_real=on_hosts is not None):
        fleet.record(note)
    tensors = (port.tensor for port in analysis.arguments)
    signature = journal.Signature(
        tenant=client.seat.tenant,
        argument_types=tuple(f"{tensor.dtype}{list(tensor.global_shape)}" for tensor in tensors),
        devices_hash=hash(request.device_ids),
        shardings_hash=hash(tuple(executable.argument_shardings)),
        code_hash=hash(code),
    )
    if not request.is_on_cpu:
        client.compile_seconds += analysis.reported_price.compile_seconds
    lookups = (lookup, *(each.lookup for each in compiled))
    fleet.record(journal.Compilation(analysis.name, signature, analysis.reported_price, lookups))
    return executable


def _read_request(client: Client, code: bytes, options: Message) -> _Request:
    hardware = client.fleet.config.hardware
    ids = _assigned_devices(options) or devices.devices_of(hardware, client.seat.slices)[:1]
    tpus = devices.tpus_beside(hardware, ids) if devices.is_on_cpu(hardware, ids) else ids
    client.check_own(tpus)
    callbacks = None
    if TABLE_OPTION in options.env_option_overrides:
        table = CallbackTable.from_json(options.env_option_overrides[TABLE_OPTION].string_field)
        callbacks = Callbacks(table, client.fleet.callback_channels[table.channel])
    return _Request(code=code, options=options, device_ids=ids, devices=tpus, callbacks=callbacks)


async def _analyse(fleet: FleetState, request: _Request) -> tuple[Lookup, Analysis]:
    activity = f"pricing a program of {size_text(len(request.code))}"
    fleet.pricing.append(activity)
    try:
        return await asyncio.to_thread(analyse, fleet.settings, request.code, request.devices)
    finally:
        fleet.pricing.remove(activity)


@contextlib.asynccontextmanager
async def _compiling_early(
    fleet: FleetState, request: _Request
) -> AsyncIterator[Awaitable[_Loaded] | None]:
    """Has a host compile the program while it is priced, if its analysis cannot change the code."""
    if (
        fleet.settings.shapes_only
        or fleet.settings.strict  # which may refuse it
        or len(request.devices) > MAX_VIRTUAL_DEVICES
        or len(owned_positions(fleet.config.host_map, request.devices)) > 1
        or counters.may_have_control_flow(request.code)
    ):
        yield None
        return
    source = _source(
        fleet, request, request.code, _cpu_options(request.options), len(request.devices)
    )
    name = f"a program of {size_text(len(request.code))}"
    loading = asyncio.create_task(fleet.placement.load(name, source, request.devices, "gang"))
    try:
        yield loading
    except BaseException:
        if not loading.cancel() and not loading.cancelled() and loading.exception() is None:
            fleet.placement.unload(loading.result()[0])
        raise


def _check_against_hardware(fleet: FleetState, analysis: Analysis) -> None:
    for refusal in analysis.refusals:
        fleet.record(journal.WouldFail(analysis.name, refusal))
    if fleet.settings.strict and analysis.refusals:
        fleet.record(journal.Repriced(analysis.name, analysis.reported_price))  # for the report
        refusal = analysis.refusals[0]
        where = f"{analysis.name} at {refusal.source}" if refusal.source else analysis.name
        raise RequestError(refusal.status, f"Byways: a TPU would refuse {where}: {refusal.message}")


def _caveats(
    fleet: FleetState, request: _Request, analysis: Analysis, *, is_real: bool
) -> Iterator[journal.Entry]:
    name = analysis.name
    if request.is_on_cpu:
        yield journal.Unpriced(f"{name}: a program on colocated CPU devices takes no time")
    elif is_real and analysis.rounded_matmul_sources and not fleet.settings.strict:
        yield journal.ExactMatmuls(name, analysis.rounded_matmul_sources)
    if request.callbacks and not is_real:
        yield journal.Unpriced(f"{name}: its host callbacks, which do not fire with no real values")


async def _compile_on_hosts(fleet: FleetState, request: _Request, analysis: Analysis) -> _Loaded:
    """Under `--shapes-only`, a program that CPUs cannot run is only timed."""
    settings = fleet.settings
    is_per_shard = analysis.shard_code is not None
    virtual_devices = 1 if is_per_shard else len(request.devices)
    if analysis.is_skipped or (settings.shapes_only and virtual_devices > MAX_VIRTUAL_DEVICES):
        return None, []
    if virtual_devices > MAX_VIRTUAL_DEVICES:
        raise UnsupportedError(
            f"{analysis.name} communicates among {virtual_devices:,} devices, and real values can "
            f"be computed for at most {MAX_VIRTUAL_DEVICES:,}; run with --shapes-only"
        )
    whole_code = analysis.counted.counting_code if analysis.counted else request.code
    options = _cpu_options(request.options, analysis)
    source = _source(fleet, request, analysis.shard_code or whole_code, options, virtual_devices)
    spread: Spread = "per shard" if is_per_shard else "gang"
    try:
        return await fleet.placement.load(analysis.name, source, request.devices, spread)
    except RequestError as error:
        if settings.shapes_only and error.status == "UNIMPLEMENTED":
            return None, []
        raise


def _source(
    fleet: FleetState, request: _Request, code: bytes, options: bytes, virtual_devices: int
) -> XlaSource:
    return XlaSource(
        code=code,
        options=options,
        devices=virtual_devices,
        cache=fleet.settings.cache,
        callbacks=len(request.callbacks.table.sites) if request.callbacks else 0,
        tpu_precision=fleet.settings.strict and not request.is_on_cpu,
    )


def _assigned_devices(options: Message) -> Devices:
    """Devices are listed replica by replica."""
    partitions = options.executable_build_options.device_assignment.computation_devices
    replicas = zip(*(partition.replica_device_ids for partition in partitions), strict=True)
    return tuple(device for replica in replicas for device in replica)


def _cpu_options(options: Message, analysis: Analysis | None = None) -> bytes:
    """The client's options, for virtual devices numbered from 0."""
    copy = message_type("CompileOptionsProto").FromString(options.SerializeToString())
    copy.parameter_is_tupled_arguments = False
    for name in [name for name in copy.env_option_overrides if not name.startswith("xla_cpu_")]:
        del copy.env_option_overrides[name]
    build = copy.executable_build_options
    propagates = build.allow_spmd_sharding_propagation_to_output  # for all results, or each
    if analysis and analysis.counted and analysis.results and propagates:
        propagates.extend([propagates[0]] * (len(analysis.results) - len(propagates)) + [False])
    if analysis and analysis.shard_code is not None:
        build.num_replicas = build.num_partitions = 1
        build.use_spmd_partitioning = build.use_shardy_partitioner = False
        build.ClearField("allow_spmd_sharding_propagation_to_parameters")
        build.ClearField("allow_spmd_sharding_propagation_to_output")
    assignment = build.device_assignment
    assignment.Clear()
    assignment.replica_count = build.num_replicas
    assignment.computation_count = build.num_partitions
    for partition in range(build.num_partitions):
        replicas = range(partition, build.num_replicas * build.num_partitions, build.num_partitions)
        assignment.computation_devices.add(replica_device_ids=replicas)
    serialized: bytes = copy.SerializeToString(deterministic=True)
    return serialized


def _write_layouts(message: Message, ports: Sequence[Port], texts: Sequence[str]) -> None:
    message.SetInParent()
    for port, text in zip(ports, texts, strict=True):
        wire.write_layout(message.layouts.add(), text, rank=len(port.tensor.global_shape))


def _write_shardings(message: Message, op_shardings: Sequence[bytes]) -> None:
    message.SetInParent()
    for sharding in op_shardings:
        message.shardings.add().ParseFromString(sharding)


def _write_memory(stats: Message, memory: Memory) -> None:
    stats.SetInParent()
    stats.argument_size_in_bytes = memory.argument_bytes
    stats.output_size_in_bytes = memory.result_bytes
    stats.alias_size_in_bytes = memory.alias_bytes
    stats.temp_size_in_bytes = memory.temporary_bytes
    stats.peak_memory_in_bytes = memory.peak_bytes
    stats.host_argument_size_in_bytes = memory.host_argument_bytes
    stats.host_output_size_in_bytes = memory.host_result_bytes
