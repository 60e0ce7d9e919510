"""Prices a program, and has the hosts that will run it compile it."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from threading import Thread

from byways._report.compiles import Signature
from byways.cluster.errors import UnsupportedError
from byways.cluster.network.links import Links
from byways.cluster.topology import Devices
from byways.programs import graph
from byways.programs.compiler import modules, shardings
from byways.programs.compiler.cache import Lookup
from byways.programs.compiler.per_shard import single_shard_code
from byways.programs.compiler.reader import read_program
from byways.programs.controller.placement import owned_positions, running_hosts
from byways.programs.cost.ir import Port
from byways.programs.cost.memory import Buffer
from byways.programs.cost.price import Price, price_program
from byways.programs.runtime.instructions import Compiled, Source, XlaSource
from byways.proxy import skipping
from byways.proxy.accounts import buffer_for
from byways.proxy.arrays import Spec
from byways.proxy.context import Service
from byways.proxy.protocol import Message, message_type

MAX_VIRTUAL_DEVICES = 2048  # XLA:CPU refuses more


@dataclass(frozen=True)
class Analysis:
    """What is learnt from a program's code. The cache keeps it."""

    name: str
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    result_sources: tuple[str, ...]
    price: Price
    is_skipped: bool  # by `--shapes-only`
    shard_code: bytes | None  # for one device, if it spans processes and needs no communication


@dataclass(frozen=True)
class Executable:
    """Unless `real`, no host has compiled it, and its runs are only timed."""

    load: graph.Load
    code: bytes
    analysis: Analysis
    argument_shardings: list[bytes]
    result_shardings: list[bytes]
    result_specs: tuple[Spec, ...]
    result_buffers: tuple[Buffer, ...]
    real: bool


def assigned_devices(options: Message) -> Devices:
    """`options` is a `CompileOptionsProto`. Devices are listed replica by replica."""
    partitions = options.executable_build_options.device_assignment.computation_devices
    replicas = zip(*(partition.replica_device_ids for partition in partitions), strict=True)
    return tuple(device for replica in replicas for device in replica)


def compile_program(
    service: Service, tenant: int, code: bytes, options: Message, devices: Devices
) -> Executable:
    lookup, analysis = _analyse(service, code, devices)
    name, per_shard = analysis.name, analysis.shard_code is not None
    sizes = tuple(port.tensor.size_bytes for port in analysis.results)
    number = service.dispatcher.new_id()
    load = graph.Load(number, name, devices, analysis.price.gang, per_shard, sizes)
    compiled = _compile_for_cpu(service, load, analysis, code, options)
    chosen = None if per_shard or not compiled else compiled[0]
    arguments = _shardings(analysis.arguments, len(devices), chosen.arguments if chosen else None)
    results = _shardings(analysis.results, len(devices), chosen.results if chosen else None)
    specs = tuple(
        Spec(
            port.tensor.dtype,
            shardings.tiling_of(sharding, port.tensor.global_shape, len(devices)),
            devices,
            port.memory_kind,
        )
        for port, sharding in zip(analysis.results, results, strict=True)
    )
    buffers = tuple(
        buffer_for(spec, f"from {name} {source}".rstrip())
        for spec, source in zip(specs, analysis.result_sources, strict=True)
    )
    types = tuple(f"{p.tensor.dtype}{list(p.tensor.global_shape)}" for p in analysis.arguments)
    signature = Signature(tenant, hash(devices), types, hash(tuple(arguments)), hash(code))
    lookups = [lookup, *(each.lookup for each in compiled)]
    service.recorder.compiles.add(name, signature, analysis.price, lookups)
    return Executable(load, code, analysis, arguments, results, specs, buffers, bool(compiled))


def compile_on_hosts(service: Service, load: graph.Load, source: Source) -> list[Compiled]:
    hosts = running_hosts(service.config.host_map, load.devices, load.per_shard)
    compiled: Future[list[Compiled]] = Future()

    def run() -> None:
        try:
            compiled.set_result(service.backend.compile(hosts, load.program, source))
        except Exception as error:
            compiled.set_exception(error)

    # A compile has no deadline, so wait for it or for a frozen host's heartbeat to fail.
    Thread(target=run, daemon=True).start()
    either: list[Future[object]] = [compiled, service.dispatcher.failure]  # type: ignore[list-item]
    wait(either, return_when=FIRST_COMPLETED)
    if not compiled.done():
        raise service.dispatcher.failure.result()
    return compiled.result()


def _analyse(service: Service, code: bytes, devices: Devices) -> tuple[Lookup, Analysis]:
    config = service.config
    spread = len(owned_positions(config.host_map, devices)) > 1
    key = "price", code, devices, config.hardware, config.network, spread, service.shapes_only
    lookup, fields = service.cache.get(*key)
    if fields is not None:
        return lookup, Analysis(**fields)
    with modules.open_module(code) as module:
        program = read_program(module)
        price = price_program(program, devices, Links(config.hardware, config.network))
        skipped = service.shapes_only and skipping.is_large_program(program, price)
        shard_code = single_shard_code(module, program) if spread and not skipped else None
    lines = {tensor: op.source for op in program.body.ops for tensor in op.outputs}
    sources = tuple(lines.get(tensor, "") for tensor in program.body.results)
    ports = program.arguments, program.results
    analysis = Analysis(program.name, *ports, sources, price, skipped, shard_code)
    service.cache.put(vars(analysis), *key)
    return lookup, analysis


def _compile_for_cpu(
    service: Service, load: graph.Load, analysis: Analysis, code: bytes, options: Message
) -> list[Compiled]:
    """Empty if its runs will only be timed."""
    if analysis.is_skipped:
        return []
    devices, cpu_options = (
        1 if load.per_shard else len(load.devices),
        _cpu_options(options, load.per_shard),
    )
    try:
        if devices > MAX_VIRTUAL_DEVICES:
            raise UnsupportedError(
                f"{load.name} communicates among {devices:,} devices, and real values can be "
                f"computed for at most {MAX_VIRTUAL_DEVICES:,}; run with --shapes-only"
            )
        source = XlaSource(analysis.shard_code or code, cpu_options, devices, service.cache)
        return compile_on_hosts(service, load, source)
    except UnsupportedError:
        if not service.shapes_only:
            raise
        return []


def _cpu_options(options: Message, per_shard: bool) -> bytes:
    """The client's options, for virtual devices numbered from 0."""
    copy = message_type("CompileOptionsProto").FromString(options.SerializeToString())
    copy.parameter_is_tupled_arguments = False
    for name in [name for name in copy.env_option_overrides if not name.startswith("xla_cpu_")]:
        del copy.env_option_overrides[name]
    build = copy.executable_build_options
    if per_shard:
        build.num_replicas = build.num_partitions = 1
        build.use_spmd_partitioning = build.use_shardy_partitioner = False
        build.ClearField("allow_spmd_sharding_propagation_to_parameters")
        build.ClearField("allow_spmd_sharding_propagation_to_output")
    assignment = build.device_assignment
    assignment.Clear()
    assignment.replica_count, assignment.computation_count = (
        build.num_replicas,
        build.num_partitions,
    )
    for partition in range(build.num_partitions):
        devices = range(partition, build.num_replicas * build.num_partitions, build.num_partitions)
        assignment.computation_devices.add(replica_device_ids=devices)
    serialized: bytes = copy.SerializeToString(deterministic=True)
    return serialized


def _shardings(ports: tuple[Port, ...], devices: int, chosen: list[bytes] | None) -> list[bytes]:
    """XLA's choice if it compiled the whole program, or else Shardy's."""
    if chosen is None:
        return [shardings.op_sharding_of(port.tensor, devices) for port in ports]
    return chosen or [shardings.REPLICATED] * len(ports)
