"""Requests that make, move, read and delete arrays."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from byways.cluster.errors import UnsupportedError
from byways.programs.controller.errors import RequestError
from byways.programs.controller.values import Array, ShardRef
from byways.programs.graph import ArraySpec
from byways.programs.protocol import devices, wire
from byways.programs.protocol.errors import STATUS_NAMES
from byways.programs.protocol.handles import Handles, Pending
from byways.programs.protocol.messages import Message
from byways.programs.runtime.instructions import SMALL_BYTES, Shard

# Values of `copy_semantics`.
_SHARE = 2
_DONATE = 3


class ArrayRequests:
    """Serves one client's requests about arrays. Each method is named after its request."""

    def __init__(self, handles: Handles) -> None:
        self._handles = handles
        self._client = handles.client

    async def make_array_from_host_buffer(self, request: Message, response: Message) -> None:
        [data] = await self._handles.buffers.take_uploads([request.host_buffer_handle])
        spec = self._handles.read_spec(request)
        [handle] = self._handles.for_results([request.array_handle], 1)
        shards = dict.fromkeys(range(len(spec.devices)), wire.array_from_bytes(request, data))
        self._handles.bind([handle], [self._client.upload(spec, shards)])
        response.array_handle = handle

    async def make_arrays_from_host_buffer_shards(
        self, request: Message, response: Message
    ) -> None:
        names = [
            buffer.host_buffer_handle for part in request.specs for buffer in part.host_buffers
        ]
        uploads = iter(await self._handles.buffers.take_uploads(names))
        handles = self._handles.for_results(request.array_handles, len(request.specs))
        for handle, part in zip(handles, request.specs, strict=True):
            shards: dict[int, Shard] = {}
            for buffer, served in zip(
                part.host_buffers, part.addressable_shard_indices, strict=True
            ):
                shards |= dict.fromkeys(
                    served.indices, wire.array_from_bytes(buffer, next(uploads))
                )
            array = self._client.upload(self._handles.read_spec(part.array_spec), shards)
            self._handles.bind([handle], [array])
        response.array_handles.extend(handles)

    async def make_error_arrays(self, request: Message, response: Message) -> None:
        handles = self._handles.for_results(request.array_handles, len(request.array_specs))
        status = STATUS_NAMES[request.error.code]
        self._handles.poison(handles, RequestError(status, request.error.message))
        response.array_handles.extend(handles)

    async def assemble_array_from_single_device_arrays(
        self, request: Message, response: Message
    ) -> None:
        sources = request.single_device_array_handles
        refs = [self._handles[handle].ref(0) for handle in sources]
        array = Array.assemble(self._handles.read_spec(request), refs)
        [response.array_handle] = self._derive(request, sources, [request.result_handle], [array])

    async def disassemble_into_single_device_arrays(
        self, request: Message, response: Message
    ) -> None:
        array = self._handles[request.array_handle]
        shards = list(map(array.shard, range(len(array.spec.devices))))
        handles = self._derive(request, [request.array_handle], request.result_handles, shards)
        response.array_handles.extend(handles)

    async def fully_replicated_shard(self, request: Message, response: Message) -> None:
        shard = self._handles[request.array_handle].shard(0)
        [response.array_handle] = self._derive(
            request, [request.array_handle], [request.result_handle], [shard]
        )

    async def remap_arrays(self, request: Message, response: Message) -> None:
        specs = list(map(self._handles.read_spec, request.plan.output_specs))
        inputs = [self._handles[handle] for handle in request.array_handles]
        arrays = list(map(Array.assemble, specs, _remapped(request.plan, inputs, specs)))
        handles = self._derive(request, request.array_handles, request.result_handles, arrays)
        response.array_handles.extend(handles)

    async def bitcast_arrays(self, request: Message, response: Message) -> None:
        arrays = [
            _bitcast(self._handles[handle], self._handles.read_spec(spec))
            for handle, spec in zip(request.array_handles, request.array_specs, strict=True)
        ]
        handles = self._derive(request, request.array_handles, request.result_handles, arrays)
        response.array_handles.extend(handles)

    async def copy_arrays(self, request: Message, response: Message) -> None:
        """Devices or a memory kind that the request leaves out stay as they are."""
        targets = []
        for handle in request.array_handles:
            old = devices.for_client(self._client.fleet.config.hardware, self._handles[handle].spec)
            new = replace(
                old,
                devices=tuple(request.device_ids) or old.devices,
                memory_kind=request.memory_kind or old.memory_kind,
            )
            targets.append(self._handles.own_spec(new))
        self._move(request, response, targets, reshard=False)

    async def reshard_arrays(self, request: Message, response: Message) -> None:
        targets = list(map(self._handles.read_spec, request.array_specs))
        self._move(request, response, targets, reshard=True)

    async def check_value_ready(self, request: Message, response: Message) -> Pending:
        return self._client.wait([self._handles[handle] for handle in request.value_handles])

    async def copy_to_host_buffer(self, request: Message, response: Message) -> Pending:
        array = self._handles[request.array_handle]
        reading = self._client.read(array)

        async def offer() -> None:
            arguments = (array.spec, await reading, wire.read_strides(request))
            if array.spec.global_bytes > SMALL_BYTES:
                data = await asyncio.to_thread(wire.bytes_of, *arguments)
            else:
                data = wire.bytes_of(*arguments)
            self._handles.buffers.downloads[request.host_buffer_handle] = data

        return offer()

    async def delete_array(self, request: Message, response: Message) -> None:
        self._handles.delete(request.array_handle)
        response.deletion_future_handle = self._handles.new()

    async def destruct_array(self, request: Message, response: Message) -> None:
        self._handles.delete(request.array_handle)

    async def is_array_deleted(self, request: Message, response: Message) -> None:
        response.deleted = request.array_handle not in self._handles

    def _move(
        self, request: Message, response: Message, targets: Sequence[ArraySpec], *, reshard: bool
    ) -> None:
        """An array that is already in place is shared, if the client allows that."""
        handles = self._handles.for_results(request.result_handles, len(targets))
        arrays = [self._handles[handle] for handle in request.array_handles]
        may_share = request.copy_semantics in (_SHARE, _DONATE)
        moving = [i for i, spec in enumerate(targets) if not may_share or arrays[i].spec != spec]
        moved = self._client.transfer(
            [arrays[i] for i in moving], [targets[i] for i in moving], reshard=reshard
        )
        for index, array in zip(moving, moved, strict=True):
            arrays[index] = array
        response.array_handles.extend(self._derive(request, request.array_handles, handles, arrays))

    def _derive(
        self, request: Message, sources: Sequence[int], given: Sequence[int], arrays: list[Array]
    ) -> list[int]:
        """Binds a request's results, and then deletes its sources if it donates them."""
        handles = self._handles.for_results(given, len(arrays))
        self._handles.bind(handles, arrays)
        if request.copy_semantics == _DONATE:
            self._handles.delete(sources)
        return handles


def _bitcast(array: Array, spec: ArraySpec) -> Array:
    old, new = ((each.dtype, each.tiling.shard_shape) for each in (array.spec, spec))
    if old != new:
        raise UnsupportedError(
            f"bitcasting shards in place, from {old} to {new}, is not supported; "
            "use reshape or jax.lax.bitcast_convert_type under jax.jit"
        )
    return Array(spec, array.operand)


def _remapped(plan: Message, inputs: list[Array], specs: list[ArraySpec]) -> list[list[ShardRef]]:
    """Each output's shards. A remap moves nothing, so a shard is known by its device."""
    found: list[dict[int, ShardRef]] = [{} for _ in specs]
    by_device = [list(zip(array.spec.devices, array.refs(), strict=True)) for array in inputs]
    for mapping in getattr(plan, "mappings", ()):
        pairs = by_device[mapping.in_array]
        for span in zip(mapping.from_start, mapping.from_end, mapping.from_step, strict=True):
            found[mapping.out_array].update(pairs[slice(*span)])
    for output in plan.input_devices_for_output:
        for part in output.input_devices:
            wanted = set(part.device_list.device_ids)
            found[output.out_array].update(p for p in by_device[part.in_array] if p[0] in wanted)
    return [[refs[d] for d in spec.devices] for refs, spec in zip(found, specs, strict=True)]
