"""Requests that compile, describe and run programs. Each method is named after its request."""

import hashlib
from collections.abc import Sequence

from byways.cluster.errors import UnsupportedError
from byways.programs import graph
from byways.programs.compiler import modules
from byways.programs.controller.ledger import Demand
from byways.programs.cost.memory import Memory
from byways.proxy import colocated, persistence, wire
from byways.proxy.accounts import admit
from byways.proxy.array_requests import transfer
from byways.proxy.arrays import ON_CPU, Array, Spec
from byways.proxy.colocated import Colocated
from byways.proxy.compiler import Executable, assigned_devices, compile_program
from byways.proxy.context import Client, Pending
from byways.proxy.errors import RequestError
from byways.proxy.persistence import Persistence
from byways.proxy.plugins import Reshard, read_plugin
from byways.proxy.protocol import Message, parse

_Program = Executable | Reshard | Persistence | Colocated

_CALLBACKS = (
    "host callbacks (jax.debug.print, jax.debug.callback, pure_callback, io_callback) cannot run, "
    "because open-source JAX's proxy client lacks them; return the value from the jitted function "
    "and use it outside"
)
_JIT_ON_CPU = (
    "jit cannot run on colocated CPU devices from the client; call it inside a colocated_python "
    "function, or put the array on TPU devices first"
)


class ProgramRequests:
    def __init__(self, client: Client) -> None:
        self._client, self._service = client, client.service
        self._programs: dict[int, _Program] = {}
        self._statuses: dict[int, Pending] = {}

    def compile(self, request: Message, response: Message) -> None:
        kind, code = request.program.type_name.rpartition("::")[2], request.program.data
        if request.host_callbacks:
            raise UnsupportedError(_CALLBACKS)
        program: _Program
        client = self._client
        if kind == "PluginProgram":
            program = read_plugin(code)
            response.name, devices = "plugin", program.argument_devices
        elif kind == "CustomCallProgram":
            program = colocated.load_function(client, code)
            response.name, devices = (
                program.load.name,
                client.ids_of(program.load.devices, ON_CPU)[0],
            )
        elif kind == "XlaProgram":
            options = parse(
                "ifrt.XlaCompileOptionsProto", request.compile_options.data
            ).compile_options
            devices = assigned_devices(options) or self._own_devices()[:1]
            if client.locate(devices, "device")[1] == ON_CPU:
                raise UnsupportedError(_JIT_ON_CPU)
            program = compile_program(self._service, client.tenant, code, options, devices)
            response.name = program.load.name
            client.dispatcher.add(program.load)
        else:
            raise UnsupportedError(f"programs of type {kind} are not supported; use jax.jit")
        response.loaded_executable_handle = handle = self._client.new_handle()
        self._programs[handle] = program
        response.num_devices = len(devices)
        response.device_ids.extend(devices)
        response.addressable_device_ids.extend(devices)
        response.fingerprint_value = hashlib.sha256(code).hexdigest().encode()
        if hasattr(response, "ready_future_handle"):
            response.ready_future_handle = self._client.new_handle()

    def check_future(self, request: Message, response: Message) -> Pending:
        """Compiles and deletions are complete by the time that they are answered."""
        return self._statuses.pop(request.future_handle, None)

    def loaded_executable_metadata(self, request: Message, response: Message) -> None:
        program = self._program(request)
        response.donated_input_indices.SetInParent()
        kinds = response.output_memory_kinds.memory_kind_lists.add().memory_kinds
        if not isinstance(program, Executable):
            kinds.extend(program.memory_kinds)
            for part in ("parameter_layouts", "output_layouts", "compiled_memory_stats"):
                error = RequestError("UNIMPLEMENTED", f"a plugin program has no {part}")
                error.fill(getattr(response, f"{part}_error"))
            return
        _write_memory(response.compiled_memory_stats, program.analysis.price.memory)
        kinds.extend(port.memory_kind for port in program.analysis.results)
        donated = (i for i, port in enumerate(program.analysis.arguments) if port.donated)
        response.donated_input_indices.donated_input_indices.extend(donated)
        for ports, layouts in (
            (program.analysis.arguments, response.parameter_layouts_list),
            (program.analysis.results, response.output_layouts_list),
        ):
            layouts.SetInParent()
            for port in ports:
                order = port.minor_to_major
                layouts.layouts.add(minor_to_major=order, tail_padding_alignment_in_elements=1)
        if len(program.load.devices) > 1:
            for serialized, message in (
                (program.argument_shardings, response.parameter_shardings),
                (program.result_shardings, response.output_shardings),
            ):
                message.SetInParent()
                for sharding in serialized:
                    message.shardings.add().ParseFromString(sharding)

    def loaded_executable_execute(self, request: Message, response: Message) -> None:
        program, client = self._program(request), self._client
        arguments = [client.arrays[handle] for handle in request.args_handles]
        kept = set(request.execute_options.non_donatable_input_indices)
        specs: Sequence[Spec]
        donated: set[int]
        status: Pending = None
        if isinstance(program, Persistence):
            specs, donated = program.specs, set()
            handles = client.result_handles(request.result_array_handle, len(specs))
            if specs:
                persistence.read(client, program, handles)
            else:
                status = persistence.write(client, program, arguments)
        elif isinstance(program, Colocated):
            specs, donated = program.specs, set()
            handles = client.result_handles(request.result_array_handle, len(specs))
            colocated.call(client, program, arguments, handles)
        elif isinstance(program, Reshard):
            specs = program.result_specs(arguments)
            handles = client.result_handles(request.result_array_handle, len(specs))
            transfer(client, arguments, dict(zip(handles, specs, strict=True)), reshard=True)
            donated = set(range(len(arguments) * program.donate))
        else:
            specs = program.result_specs
            handles = client.result_handles(request.result_array_handle, len(specs))
            donated = {i for i, port in enumerate(program.analysis.arguments) if port.donated}
            self._compute(program, arguments, handles, donating=bool(donated - kept))
        client.donate([request.args_handles[i] for i in sorted(donated - kept)])
        if not request.result_array_handle:  # a first run, from which the client learns the specs
            for handle, spec, sharding in zip(
                handles, specs, program.result_shardings, strict=True
            ):
                place = client.ids_of(spec.devices, spec.memory_kind)
                wire.write_spec(response.outputs.add(array_handle=handle), spec, place, sharding)
        if request.execute_options.fill_status:
            [response.status_handle] = client.result_handles([request.result_status_handle], 1)
            # The client fetches a status whether or not it waits. Only plugins' callers do wait.
            results = [client.arrays[handle] for handle in handles]
            status = status or client.wait(results, timed=not isinstance(program, Executable))
            self._statuses[response.status_handle] = status

    def loaded_executable_fetch_execute_result(
        self, request: Message, response: Message
    ) -> Pending:
        return self._statuses.pop(request.result_status_handle, None)

    def loaded_executable_cost_analysis(self, request: Message, response: Message) -> None:
        price = self._xla_program(request).analysis.price
        figures = {
            "flops": price.flops,
            "bytes accessed": price.hbm_bytes,
            "optimal_seconds": price.seconds,
            "ici_seconds": price.ici_seconds,
            "dcn_seconds": price.dcn_seconds,
        }
        wire.write_attributes(response.attributes, {k: float(v) for k, v in figures.items()})

    def loaded_executable_human_readable_program_text(
        self, request: Message, response: Message
    ) -> None:
        code = self._xla_program(request).code
        response.human_readable_program_text = modules.partitioned_text(code)

    def loaded_executable_delete(self, request: Message, response: Message) -> None:
        self._unload(request.loaded_executable_handle)
        response.future_handle = self._client.new_handle()

    def loaded_executable_is_deleted(self, request: Message, response: Message) -> None:
        response.is_deleted = request.loaded_executable_handle not in self._programs

    def loaded_executable_destruct(self, request: Message, response: Message) -> None:
        self._unload(request.loaded_executable_handle)

    def get_default_device_assignment(self, request: Message, response: Message) -> None:
        replicas, partitions = request.num_replicas, request.num_partitions
        assignment = response.device_assignment
        assignment.replica_count, assignment.computation_count = replicas, partitions
        for partition in range(partitions):
            devices = self._own_devices()[partition : replicas * partitions : partitions]
            assignment.computation_devices.add(replica_device_ids=devices)

    def close(self) -> None:
        for handle in list(self._programs):
            self._unload(handle)

    def _own_devices(self) -> tuple[int, ...]:
        each = self._service.config.hardware.shape.devices
        return tuple(own * each + i for own in self._client.slices for i in range(each))

    def _compute(
        self, program: Executable, arguments: list[Array], handles: list[int], donating: bool
    ) -> None:
        client, memory, devices = self._client, program.analysis.price.memory, program.load.devices
        if [len(a.spec.devices) for a in arguments] != [len(devices)] * len(
            program.analysis.arguments
        ):
            raise ValueError(f"these are not the arguments of {program.load.name}")
        scratch = memory.alias_bytes * donating, memory.temporary_bytes, memory.largest_temporaries
        demand = Demand(program.load.name, devices, program.result_buffers, *scratch)
        hbm_bytes = admit(self._service, demand)
        real = program.real and client.arrays.is_real(*arguments)
        outputs = tuple(client.dispatcher.new_id() for _ in handles)
        inputs = tuple(array.operand for array in arguments)
        client.dispatcher.add(graph.Compute(program.load.program, inputs, outputs, real, hbm_bytes))
        for handle, spec, value in zip(handles, program.result_specs, outputs, strict=True):
            client.arrays.create(handle, spec, value, real)
        for value, buffer in zip(outputs, program.result_buffers, strict=True):
            self._service.ledger.hold(value, devices, buffer)
        if not real:
            self._service.recorder.count_skipped_run()

    def _unload(self, handle: int) -> None:
        if isinstance(program := self._programs.pop(handle, None), Executable | Colocated):
            self._client.dispatcher.add(graph.Unload(program.load.program))

    def _program(self, request: Message) -> _Program:
        if request.loaded_executable_handle not in self._programs:
            raise RequestError("FAILED_PRECONDITION", "The executable has been deleted.")
        return self._programs[request.loaded_executable_handle]

    def _xla_program(self, request: Message) -> Executable:
        if not isinstance(program := self._program(request), Executable):
            raise UnsupportedError("a plugin program has no text or cost; see the run's trace")
        return program


def _write_memory(stats: Message, memory: Memory) -> None:
    stats.SetInParent()
    stats.argument_size_in_bytes = memory.argument_bytes
    stats.output_size_in_bytes = memory.result_bytes
    stats.alias_size_in_bytes = memory.alias_bytes
    stats.temp_size_in_bytes = memory.temporary_bytes
    stats.peak_memory_in_bytes = memory.peak_bytes
    stats.host_argument_size_in_bytes = memory.host_argument_bytes
    stats.host_output_size_in_bytes = memory.host_result_bytes
