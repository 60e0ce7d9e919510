"""Prices a program, and has the hosts that will run it compile it."""

from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass
from threading import Thread
from typing import Any

from byways.cluster.errors import UnsupportedError
from byways.cluster.network.links import Links
from byways.cluster.topology import Devices
from byways.programs import graph
from byways.programs.cost.ir import Port, Program
from byways.programs.cost.memory import Buffer
from byways.programs.cost.price import Price, price_program
from byways.programs.placement import owned_positions, running_hosts
from byways.programs.xla import modules, shardings
from byways.programs.xla.per_shard import single_shard_code
from byways.programs.xla.reader import read_program
from byways.proxy import skipping
from byways.proxy.accounts import buffer_for
from byways.proxy.arrays import Spec
from byways.proxy.context import Service
from byways.proxy.protocol import Message, message_type

_MAX_VIRTUAL_DEVICES = 2048  # XLA:CPU refuses more

_PortShardings = tuple[list[bytes], list[bytes]]  # of the arguments, and of the results


@dataclass(frozen=True)
class Executable:
    """Unless `real`, no host has compiled it, and its runs are only timed."""

    load: graph.Load
    code: bytes
    arguments: tuple[Port, ...]
    results: tuple[Port, ...]
    price: Price
    argument_shardings: list[bytes]
    result_shardings: list[bytes]
    result_specs: tuple[Spec, ...]
    result_buffers: tuple[Buffer, ...]
    real: bool


def assigned_devices(options: Message) -> Devices:
    """`options` is a `CompileOptionsProto`. Devices are listed replica by replica."""
    partitions = options.executable_build_options.device_assignment.computation_devices
    replicas = zip(*(partition.replica_device_ids for partition in partitions), strict=True)
    return tuple(device for replica in replicas for device in replica) or (0,)


def compile_program(service: Service, code: bytes, options: Message) -> Executable:
    config, devices = service.config, assigned_devices(options)
    with modules.open_module(code) as module:
        program = read_program(module)
        price = price_program(program, devices, Links(config.hardware, config.network))
        real = not (service.shapes_only and skipping.is_large_program(program, price))
        spread = len(owned_positions(config.host_map, devices)) > 1
        shard_code = single_shard_code(module, program) if real and spread else None
    number = service.dispatcher.new_id()
    load = graph.Load(
        number,
        program.name,
        devices,
        price.gang,
        shard_code is not None,
        tuple(port.tensor.size_bytes for port in program.results),
    )
    chosen = None
    try:
        chosen = _compile_on_hosts(service, load, shard_code or code, options) if real else None
    except UnsupportedError:
        if not service.shapes_only:
            raise
    arguments, results = _shardings(program, None if load.per_shard else chosen)
    specs = tuple(
        Spec(
            port.tensor.dtype,
            shardings.tiling_of(sharding, port.tensor.global_shape, len(devices)),
            devices,
            port.memory_kind,
        )
        for port, sharding in zip(program.results, results, strict=True)
    )
    ports = program.arguments, program.results
    sources = {tensor: op.source for op in program.body.ops for tensor in op.outputs}
    buffers = tuple(
        buffer_for(spec, f"from {program.name} {sources.get(tensor, '')}".rstrip())
        for spec, tensor in zip(specs, program.body.results, strict=True)
    )
    real = chosen is not None
    return Executable(load, code, *ports, price, arguments, results, specs, buffers, real)


def _compile_on_hosts(
    service: Service, load: graph.Load, code: bytes, options: Message
) -> _PortShardings:
    devices = 1 if load.per_shard else len(load.devices)
    if devices > _MAX_VIRTUAL_DEVICES:
        raise UnsupportedError(
            f"{load.name} communicates among {devices:,} devices, and real values can be computed "
            f"for at most {_MAX_VIRTUAL_DEVICES:,}; run with --shapes-only"
        )
    hosts = running_hosts(service.config.host_map, load.devices, load.per_shard)
    arguments = hosts, load.program, code, _cpu_options(options, load.per_shard), devices
    compiled: Future[Any] = Future()

    def run() -> None:
        try:
            compiled.set_result(service.backend.compile(*arguments))
        except Exception as error:
            compiled.set_exception(error)

    # A compile has no deadline, so wait for it or for a frozen host's heartbeat to fail.
    Thread(target=run, daemon=True).start()
    wait([compiled, service.dispatcher.failure], return_when=FIRST_COMPLETED)
    if not compiled.done():
        raise service.dispatcher.failure.result()
    chosen: _PortShardings = compiled.result()
    return chosen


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
    serialized: bytes = copy.SerializeToString()
    return serialized


def _shardings(program: Program, chosen: _PortShardings | None) -> _PortShardings:
    """XLA's choice if it compiled the whole program, or else Shardy's."""

    def side(ports: tuple[Port, ...], index: int) -> list[bytes]:
        if chosen is None:
            return [shardings.op_sharding_of(port.tensor, program.devices) for port in ports]
        return chosen[index] or [shardings.REPLICATED] * len(ports)

    return side(program.arguments, 0), side(program.results, 1)
