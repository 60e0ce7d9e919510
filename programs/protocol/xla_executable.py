"""Jitted programs: the controller prices each, and has the hosts that will run it compile it."""

import asyncio
from collections.abc import Collection, Mapping, Sequence
from functools import partial

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs import journal
from byways.programs.compiler import modules, shardings
from byways.programs.controller.analysis import Analysis, analyse
from byways.programs.controller.client import Client, Program
from byways.programs.controller.errors import RequestError
from byways.programs.controller.placement import HostProgram
from byways.programs.controller.values import buffer_of
from byways.programs.cost.ir import Port
from byways.programs.cost.memory import Memory
from byways.programs.graph import ArraySpec
from byways.programs.protocol import devices
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles
from byways.programs.protocol.messages import Message, message_type
from byways.programs.runtime.instructions import MAX_VIRTUAL_DEVICES, Compiled, XlaSource

_JIT_ON_CPU = (
    "jit cannot run on colocated CPU devices from the client; call it inside a colocated_python "
    "function, or put the array on TPU devices first"
)


class XlaExecutable(Executable):
    """A jitted program. If no host has compiled it, its runs are only timed."""

    def __init__(
        self,
        client: Client,
        code: bytes,
        device_ids: Devices,
        analysis: Analysis,
        on_hosts: HostProgram | None,
        chosen: Compiled | None,
    ) -> None:
        """`chosen` has XLA's shardings, if it compiled the whole program. Else Shardy's stand."""
        self._client = client
        self._code = code
        self._analysis = analysis
        self._donated = {i for i, port in enumerate(analysis.arguments) if port.donated}
        self.name = analysis.name
        self.device_ids = device_ids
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
            devices=device_ids,
            price=analysis.price.gang,
            result_specs=specs,
            result_buffers=tuple(map(buffer_of, specs, sources)),
            memory=analysis.price.memory,
            on_hosts=on_hosts,
        )

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        arrays = [handles[handle] for handle in arguments]
        shard_counts = [len(array.spec.devices) for array in arrays]
        if shard_counts != [len(self.device_ids)] * len(self._analysis.arguments):
            raise ValueError(f"these are not the arguments of {self.name}")
        donated = self._donated.difference(kept)
        execution = self._client.execute(self._program, arrays, donates=bool(donated))
        # The client fetches a status whether or not it waits, so that must take no simulated time.
        status = partial(self._client.wait_until_computed, execution)
        return Launch(execution.results, donated=donated, status=status)

    def describe(self, metadata: Message) -> None:
        _write_memory(metadata.compiled_memory_stats, self._analysis.price.memory)
        metadata.donated_input_indices.donated_input_indices.extend(sorted(self._donated))
        _write_layouts(metadata.parameter_layouts_list, self._analysis.arguments)
        _write_layouts(metadata.output_layouts_list, self._analysis.results)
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
        return modules.partitioned_text(self._code)

    def unload(self) -> None:
        self._client.unload(self._program)

    def _shardings(self, ports: Sequence[Port], chosen: list[bytes] | None) -> list[bytes]:
        if chosen is None:
            return [shardings.op_sharding_of(port.tensor, len(self.device_ids)) for port in ports]
        return chosen or [shardings.REPLICATED] * len(ports)

    def _spec(self, port: Port, sharding: bytes) -> ArraySpec:
        return ArraySpec(
            dtype=port.tensor.dtype,
            tiling=shardings.tiling_of(sharding, port.tensor.global_shape, len(self.device_ids)),
            devices=self.device_ids,
            memory_kind=port.memory_kind,
        )


async def compile_program(client: Client, code: bytes, options: Message) -> XlaExecutable:
    """`options` is a `CompileOptionsProto`."""
    fleet = client.fleet
    hardware = fleet.config.hardware
    ids = _assigned_devices(options) or devices.devices_of(hardware, client.seat.slices)[:1]
    if devices.is_on_cpu(hardware, ids):
        raise UnsupportedError(_JIT_ON_CPU)
    client.check_own(ids)
    lookup, analysis = await asyncio.to_thread(analyse, fleet.settings, code, ids)
    on_hosts, compiled = await _compile_on_hosts(client, code, options, ids, analysis)
    chosen = compiled[0] if compiled and analysis.shard_code is None else None
    executable = XlaExecutable(client, code, ids, analysis, on_hosts, chosen)
    tensors = (port.tensor for port in analysis.arguments)
    signature = journal.Signature(
        tenant=client.seat.tenant,
        argument_types=tuple(f"{tensor.dtype}{list(tensor.global_shape)}" for tensor in tensors),
        devices_hash=hash(ids),
        shardings_hash=hash(tuple(executable.argument_shardings)),
        code_hash=hash(code),
    )
    lookups = (lookup, *(each.lookup for each in compiled))
    fleet.record(journal.Compilation(analysis.name, signature, analysis.price, lookups))
    return executable


async def _compile_on_hosts(
    client: Client, code: bytes, options: Message, ids: Devices, analysis: Analysis
) -> tuple[HostProgram | None, list[Compiled]]:
    """Under `--shapes-only`, a program that CPUs cannot run is only timed."""
    settings = client.fleet.settings
    is_per_shard = analysis.shard_code is not None
    virtual_devices = 1 if is_per_shard else len(ids)
    if analysis.is_skipped or (settings.shapes_only and virtual_devices > MAX_VIRTUAL_DEVICES):
        return None, []
    if virtual_devices > MAX_VIRTUAL_DEVICES:
        raise UnsupportedError(
            f"{analysis.name} communicates among {virtual_devices:,} devices, and real values can "
            f"be computed for at most {MAX_VIRTUAL_DEVICES:,}; run with --shapes-only"
        )
    source = XlaSource(
        code=analysis.shard_code or code,
        options=_cpu_options(options, is_per_shard=is_per_shard),
        devices=virtual_devices,
        cache=settings.cache,
    )
    try:
        return await client.fleet.placement.load(
            source, ids, "per shard" if is_per_shard else "gang"
        )
    except RequestError as error:
        if settings.shapes_only and error.status == "UNIMPLEMENTED":
            return None, []
        raise


def _assigned_devices(options: Message) -> Devices:
    """Devices are listed replica by replica."""
    partitions = options.executable_build_options.device_assignment.computation_devices
    replicas = zip(*(partition.replica_device_ids for partition in partitions), strict=True)
    return tuple(device for replica in replicas for device in replica)


def _cpu_options(options: Message, *, is_per_shard: bool) -> bytes:
    """The client's options, for virtual devices numbered from 0."""
    copy = message_type("CompileOptionsProto").FromString(options.SerializeToString())
    copy.parameter_is_tupled_arguments = False
    for name in [name for name in copy.env_option_overrides if not name.startswith("xla_cpu_")]:
        del copy.env_option_overrides[name]
    build = copy.executable_build_options
    if is_per_shard:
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


def _write_layouts(message: Message, ports: Sequence[Port]) -> None:
    message.SetInParent()
    for port in ports:
        message.layouts.add(
            minor_to_major=port.minor_to_major, tail_padding_alignment_in_elements=1
        )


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
