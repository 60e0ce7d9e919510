"""Requests that compile, describe and run programs."""

import asyncio
import hashlib
from collections.abc import Awaitable

from byways.cluster.errors import UnsupportedError
from byways.programs.controller.errors import RequestError
from byways.programs.protocol import colocated, devices, wire
from byways.programs.protocol.errors import as_request_error, write_status
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles, Pending
from byways.programs.protocol.messages import Message, parse
from byways.programs.protocol.plugins import read_plugin
from byways.programs.protocol.xla_executable import compile_program

_CALLBACKS = (
    "host callbacks (jax.debug.print, jax.debug.callback, pure_callback, io_callback) need Byways "
    "in the script's process, since open-source JAX's proxy client lacks them; start the script "
    "with `byways run --server HOST:PORT`"
)


class ProgramRequests:
    """Serves one client's requests about programs. Each method is named after its request."""

    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._client = handles.client
        self._hardware = handles.client.fleet.config.hardware
        self._executables: dict[int, Executable] = {}
        self._statuses: dict[int, asyncio.Future[RequestError | None]] = {}  # of runs, by handle

    async def compile(self, request: Message, response: Message) -> Pending:
        """Nothing can use the program before the answer, so later requests need not wait."""

        async def finish() -> None:
            executable = await self._compile(request)
            response.loaded_executable_handle = handle = self._handles.new()
            self._executables[handle] = executable
            response.name = executable.name
            response.num_devices = len(executable.device_ids)
            response.device_ids.extend(executable.device_ids)
            response.addressable_device_ids.extend(executable.device_ids)
            response.fingerprint_value = hashlib.sha256(request.program.data).hexdigest().encode()
            if hasattr(response, "ready_future_handle"):
                response.ready_future_handle = self._handles.new()

        return finish()

    async def check_future(self, request: Message, response: Message) -> Pending:
        """Compiles and deletions are complete by the time that they are answered."""
        return self._take_status(request.future_handle)

    async def loaded_executable_metadata(self, request: Message, response: Message) -> None:
        executable = self._executable(request)
        response.donated_input_indices.SetInParent()
        kinds = response.output_memory_kinds.memory_kind_lists.add().memory_kinds
        kinds.extend(executable.result_memory_kinds)
        executable.describe(response)

    async def loaded_executable_execute(self, request: Message, response: Message) -> None:
        handles = self._handles
        try:
            executable = self._executable(request)
            count = len(executable.result_shardings)
            result_handles = handles.for_results(request.result_array_handle, count)
            kept = set(request.execute_options.non_donatable_input_indices)
            launch = await executable.launch(handles, request.args_handles, kept)
        except Exception as error:
            if request.result_status_handle:  # after a first run, the client reads only this
                failed = self._statuses[request.result_status_handle] = asyncio.Future()
                failed.set_result(as_request_error(error))
            raise
        handles.bind(result_handles, launch.results)
        donated = [request.args_handles[position] for position in sorted(launch.donated)]
        self._client.donate(handles.intact(donated))
        handles.delete(donated)
        if not request.result_array_handle:  # a first run, from which the client learns the specs
            described = zip(
                result_handles, launch.results, executable.result_shardings, strict=True
            )
            for handle, array, sharding in described:
                spec = devices.for_client(self._hardware, array.spec)
                wire.write_spec(response.outputs.add(array_handle=handle), spec, sharding)
        if request.execute_options.fill_status:
            [response.status_handle] = handles.for_results([request.result_status_handle], 1)
            self._statuses[response.status_handle] = self._start_status(launch)

    async def loaded_executable_fetch_execute_result(
        self, request: Message, response: Message
    ) -> Pending:
        return self._take_status(request.result_status_handle)

    async def loaded_executable_cost_analysis(self, request: Message, response: Message) -> None:
        try:
            figures = self._executable(request).cost_analysis()
        except (RequestError, UnsupportedError) as error:
            write_status(response.status, error)  # the client aborts on one in the envelope
        else:
            wire.write_attributes(response.attributes, {k: float(v) for k, v in figures.items()})

    async def loaded_executable_human_readable_program_text(
        self, request: Message, response: Message
    ) -> None:
        text = self._executable(request).text
        response.human_readable_program_text = await asyncio.to_thread(text)

    async def loaded_executable_delete(self, request: Message, response: Message) -> None:
        self._unload(request.loaded_executable_handle)
        response.future_handle = self._handles.new()

    async def loaded_executable_is_deleted(self, request: Message, response: Message) -> None:
        response.is_deleted = request.loaded_executable_handle not in self._executables

    async def loaded_executable_destruct(self, request: Message, response: Message) -> None:
        self._unload(request.loaded_executable_handle)

    async def get_default_device_assignment(self, request: Message, response: Message) -> None:
        own = devices.devices_of(self._hardware, self._client.seat.slices)
        assignment = response.device_assignment
        assignment.replica_count = replicas = request.num_replicas
        assignment.computation_count = partitions = request.num_partitions
        for partition in range(partitions):
            ids = own[partition : replicas * partitions : partitions]
            assignment.computation_devices.add(replica_device_ids=ids)

    def close(self) -> None:
        for status in self._statuses.values():
            status.cancel()
        for handle in list(self._executables):
            self._unload(handle)

    async def _compile(self, request: Message) -> Executable:
        if request.host_callbacks:
            raise UnsupportedError(_CALLBACKS)
        code = request.program.data
        match request.program.type_name.rpartition("::")[2]:
            case "XlaProgram":
                options = parse("ifrt.XlaCompileOptionsProto", request.compile_options.data)
                return await compile_program(self._client, code, options.compile_options)
            case "PluginProgram":
                return read_plugin(code)
            case "CustomCallProgram":
                return await colocated.load_function(self._handles, code)
            case kind:
                raise UnsupportedError(f"programs of type {kind} are not supported; use jax.jit")

    def _start_status(self, launch: Launch) -> asyncio.Future[RequestError | None]:
        ending = launch.status() if launch.status else self._client.wait(launch.results)
        return asyncio.ensure_future(_error_of(ending))

    def _take_status(self, handle: int) -> Pending:
        if (status := self._statuses.pop(handle, None)) is None:
            return None

        async def finish() -> None:
            if error := await status:
                raise error

        return finish()

    def _unload(self, handle: int) -> None:
        if executable := self._executables.pop(handle, None):
            executable.unload()

    def _executable(self, request: Message) -> Executable:
        if request.loaded_executable_handle not in self._executables:
            raise RequestError("FAILED_PRECONDITION", "The executable has been deleted.")
        return self._executables[request.loaded_executable_handle]


async def _error_of(ending: Awaitable[object]) -> RequestError | None:
    try:
        await ending
    except Exception as error:
        return as_request_error(error)
    return None
