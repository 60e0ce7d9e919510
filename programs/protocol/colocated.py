"""Colocated Python: functions that JAX pickles, for the hosts to run on their own shards."""

from collections.abc import Collection, Sequence

from byways.cluster.errors import UnsupportedError
from byways.programs import graph, journal
from byways.programs.compiler import shardings
from byways.programs.controller.client import Client, Program
from byways.programs.controller.errors import RequestError
from byways.programs.controller.values import Array, buffer_of
from byways.programs.protocol import devices, wire
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles
from byways.programs.protocol.messages import Message, parse
from byways.programs.runtime.instructions import MAX_VIRTUAL_DEVICES, PythonSource


class ColocatedFunction(Executable):
    """A Python function that runs on the CPUs beside some TPUs, and takes no simulated time."""

    def __init__(self, client: Client, proto: Message, program: Program) -> None:
        self._client = client
        self._program = program
        self._argument_count = len(proto.input_specs)
        self.name = proto.name
        self.device_ids = tuple(proto.devices.device_ids)
        self.result_shardings = [
            wire.read_op_sharding(spec) or shardings.REPLICATED for spec in proto.output_specs
        ]
        self.result_memory_kinds = ["device"] * len(proto.output_specs)

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        """It may have effects, so it waits until the timeline says that its arguments were made."""
        arrays = [handles[handle] for handle in arguments]
        expected = [set(self._program.devices)] * self._argument_count
        if [set(array.spec.devices) for array in arrays] != expected:
            raise RequestError("INVALID_ARGUMENT", f"these are not the arguments of {self.name}")
        arrays = list(map(self._in_own_order, arrays))
        await self._client.wait(arrays)
        return Launch(self._client.execute(self._program, arrays, donates=False).results)

    def unload(self) -> None:
        self._client.unload(self._program)

    def _in_own_order(self, array: Array) -> Array:
        """An argument may list the function's devices in another order."""
        refs = dict(zip(array.spec.devices, array.refs(), strict=True))
        return Array.assemble(array.spec, [refs[device] for device in self._program.devices])


async def load_function(handles: Handles, data: bytes) -> ColocatedFunction:
    client = handles.client
    config = client.fleet.config
    proto = parse("ifrt.CustomCallProgramProto", data)
    ids = tuple(proto.devices.device_ids)
    if not proto.type.startswith("jax_colocated_python") or not devices.is_on_cpu(
        config.hardware, ids
    ):
        raise UnsupportedError(
            f"{proto.name} is not colocated Python on CPU devices; put its arguments on "
            "colocated_python.colocated_cpu_devices(...)"
        )
    if config.hardware.devices > MAX_VIRTUAL_DEVICES:
        raise UnsupportedError(
            f"colocated Python needs a fleet of at most {MAX_VIRTUAL_DEVICES:,} devices, and this "
            f"one has {config.hardware.devices:,}; make the data in a jitted function"
        )
    tpus = devices.tpus_beside(config.hardware, ids)
    client.check_own(tpus)
    specs = tuple(map(handles.read_spec, proto.output_specs))
    if any(spec.devices != tpus for spec in specs):
        raise UnsupportedError(f"{proto.name} must leave its results on the devices it runs on")
    on_hosts = None
    if all(map(client.keeps, specs)):
        source = PythonSource(proto.serialized_program_text, tpus, config.host_map)
        on_hosts, _ = await client.fleet.placement.load(
            "a colocated function", source, tpus, "per host"
        )
    client.fleet.record(journal.Unpriced(f"{proto.name}: colocated Python takes no time"))
    program = Program(
        name=proto.name,
        devices=tpus,
        price=graph.GangPrice(compute_seconds=0),
        result_specs=specs,
        result_buffers=tuple(buffer_of(spec, f"from {proto.name}") for spec in specs),
        memory=None,
        on_hosts=on_hosts,
    )
    return ColocatedFunction(client, proto, program)
