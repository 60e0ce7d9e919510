"""Colocated Python: functions that JAX pickles, for the hosts to run on their own shards."""

from dataclasses import dataclass

from byways.cluster.errors import UnsupportedError
from byways.programs import graph
from byways.programs.compiler import shardings
from byways.programs.runtime.instructions import PythonSource
from byways.proxy import skipping, wire
from byways.proxy.arrays import ON_CPU, Array, Spec
from byways.proxy.compiler import MAX_VIRTUAL_DEVICES, compile_on_hosts
from byways.proxy.context import Client
from byways.proxy.errors import RequestError
from byways.proxy.protocol import parse

_FREE = graph.GangPrice(0, 0, 0, 0, None, None, 0)


@dataclass(frozen=True)
class Colocated:
    load: graph.Load
    arguments: int
    specs: tuple[Spec, ...]
    result_shardings: list[bytes]

    @property
    def memory_kinds(self) -> tuple[str, ...]:
        return ("device",) * len(self.specs)


def load_function(client: Client, data: bytes) -> Colocated:
    proto, config = parse("ifrt.CustomCallProgramProto", data), client.service.config
    devices, kind = client.locate(tuple(proto.devices.device_ids), "device")
    if not proto.type.startswith("jax_colocated_python") or kind != ON_CPU:
        raise UnsupportedError(
            f"{proto.name} is not colocated Python on CPU devices; put its arguments on "
            "colocated_python.colocated_cpu_devices(...)"
        )
    if config.hardware.devices > MAX_VIRTUAL_DEVICES:
        raise UnsupportedError(
            f"colocated Python needs a fleet of at most {MAX_VIRTUAL_DEVICES:,} devices, and this "
            f"one has {config.hardware.devices:,}; make the data in a jitted function"
        )
    specs = tuple(map(client.read_spec, proto.output_specs))
    if any(spec.devices != devices for spec in specs):
        raise UnsupportedError(
            f"{proto.name} must leave its results on the devices that it runs on"
        )
    sizes = tuple(spec.shard_bytes for spec in specs)
    load = graph.Load(client.dispatcher.new_id(), proto.name, devices, _FREE, True, sizes, True)
    source = PythonSource(proto.serialized_program_text, devices, config.host_map)
    compile_on_hosts(client.service, load, source)
    client.dispatcher.add(load)
    client.service.recorder.compiles.note_unpriced(f"{proto.name}: colocated Python takes no time")
    cuts = [wire.read_op_sharding(spec) or shardings.REPLICATED for spec in proto.output_specs]
    return Colocated(load, len(proto.input_specs), specs, cuts)


def call(client: Client, function: Colocated, arguments: list[Array], handles: list[int]) -> None:
    """It may have effects, so it waits until the timeline says that its arguments were made."""
    if [a.spec.devices for a in arguments] != [function.load.devices] * function.arguments:
        raise RequestError(
            "INVALID_ARGUMENT", f"these are not the arguments of {function.load.name}"
        )
    try:
        client.wait(arguments).result()
    except RequestError as error:
        client.arrays.poison(handles, error)
        return
    large = client.service.shapes_only and any(map(skipping.is_large_array, function.specs))
    real = client.arrays.is_real(*arguments) and not large
    outputs = tuple(client.dispatcher.new_id() for _ in handles)
    inputs = tuple(array.operand for array in arguments)
    client.dispatcher.add(graph.Compute(function.load.program, inputs, outputs, real))
    for handle, spec, value in zip(handles, function.specs, outputs, strict=True):
        client.arrays.create(handle, spec, value, real)
    if not real:
        client.service.recorder.count_skipped_run()
