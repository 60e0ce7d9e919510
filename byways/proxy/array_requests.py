"""Requests that make, move, read and delete arrays. Each method is named after its request."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import grpc
import numpy as np
from numpy.typing import NDArray

from byways.cluster.errors import UnsupportedError
from byways.programs import graph
from byways.programs.controller.placement import owned_positions
from byways.programs.dtypes import STRING, TOKEN, bits, numpy_dtype
from byways.programs.runtime.instructions import Parcel
from byways.programs.tiling import cut_box
from byways.proxy import skipping, wire
from byways.proxy.accounts import admit_arrays, buffer_for
from byways.proxy.arrays import ON_CPU, Array, Spec
from byways.proxy.context import Client, Pending, then
from byways.proxy.dispatcher import Outcome
from byways.proxy.errors import RequestError
from byways.proxy.protocol import Message

_SHARE, _DONATE = 2, 3  # values of `copy_semantics`


def transfer(
    client: Client, sources: Sequence[Array], targets: Mapping[int, Spec], reshard: bool
) -> None:
    """Moves `sources` as one flow. `targets` gives each result's handle and place."""
    for source, spec in zip(sources, targets.values(), strict=True):
        _check_move(source.spec, spec)
    hbm_bytes = admit_arrays(client, "a transfer", targets.values())
    moves = []
    for source, (handle, spec) in zip(sources, targets.items(), strict=True):
        value, real = client.dispatcher.new_id(), client.arrays.is_real(source)
        client.arrays.create(handle, spec, value, real)
        client.service.ledger.hold(value, spec.devices, buffer_for(spec, "from a transfer"))
        place = (spec.tiling, spec.devices, spec.in_host_memory)
        moves.append(graph.Move(source.located, value, *place, bits(spec.dtype) / 8, reshard, real))
    if moves:
        client.dispatcher.add(graph.Transfer(tuple(moves), hbm_bytes))


def _check_move(source: Spec, target: Spec) -> None:
    if source.tiling.shape != target.tiling.shape or len(target.tiling.tiles) != len(
        target.devices
    ):
        raise ValueError("the target of a copy does not fit its source")
    if target.dtype == STRING and (target.memory_kind != ON_CPU or source.tiling != target.tiling):
        raise UnsupportedError("string arrays can only be copied, as they are, among CPU devices")


def upload(
    client: Client,
    handle: int,
    spec: Spec,
    shards: Mapping[int, NDArray[Any]],
    stored_bytes: int = 0,
) -> None:
    """With `stored_bytes`, the hosts read that much from storage, and the client sends nothing."""
    service, value = client.service, client.dispatcher.new_id()
    if spec.dtype == STRING and spec.memory_kind != ON_CPU:
        raise UnsupportedError("TPU devices hold no string arrays; put them on jax.devices('cpu')")
    real = not (service.shapes_only and skipping.is_large_array(spec))
    if real and shards.keys() != set(range(len(spec.devices))):
        raise ValueError("an upload needs one shard for each device")
    hbm_bytes = admit_arrays(client, "an upload", [spec])
    service.ledger.hold(value, spec.devices, buffer_for(spec, "from an upload"))
    host_of = service.config.hardware.host_of
    copies = len({(host_of(spec.devices[i]), id(shard)) for i, shard in shards.items()})
    owners = owned_positions(service.config.host_map, spec.devices) if real else {}
    parcels = {
        host: Parcel.pack({(value, i): shards[i] for i in positions})
        for host, positions in owners.items()
    }
    sizes = spec.shard_bytes, stored_bytes or copies * spec.shard_bytes
    kind = spec.in_host_memory, real, bool(stored_bytes)
    node = graph.Upload(value, spec.devices, *sizes, *kind, hbm_bytes)
    client.dispatcher.add(node, parcels)
    client.arrays.create(handle, spec, value, real)


class ArrayRequests:
    def __init__(self, client: Client) -> None:
        self._client, self._arrays = client, client.arrays

    def make_array_from_host_buffer(self, request: Message, response: Message) -> None:
        data, spec = self._take_upload(request), self._client.read_spec(request)
        [response.array_handle] = self._client.result_handles([request.array_handle], 1)
        upload(
            self._client, response.array_handle, spec, dict.fromkeys(range(len(spec.devices)), data)
        )

    def make_arrays_from_host_buffer_shards(self, request: Message, response: Message) -> None:
        handles = self._client.result_handles(request.array_handles, len(request.specs))
        taken: list[dict[int, NDArray[Any]]] = [{} for _ in handles]  # all, before any can fail
        for shards, part in zip(taken, request.specs, strict=True):
            for buffer, positions in zip(
                part.host_buffers, part.addressable_shard_indices, strict=True
            ):
                shards.update(dict.fromkeys(positions.indices, self._take_upload(buffer)))
        for handle, part, shards in zip(handles, request.specs, taken, strict=True):
            upload(self._client, handle, self._client.read_spec(part.array_spec), shards)
        response.array_handles.extend(handles)

    def make_error_arrays(self, request: Message, response: Message) -> None:
        handles = self._client.result_handles(request.array_handles, len(request.array_specs))
        status = next(code for code in grpc.StatusCode if code.value[0] == request.error.code)
        self._arrays.poison(handles, RequestError(status.name, request.error.message))
        response.array_handles.extend(handles)

    def assemble_array_from_single_device_arrays(self, request: Message, response: Message) -> None:
        refs = [self._arrays[handle].ref(0) for handle in request.single_device_array_handles]
        [response.array_handle] = self._client.result_handles([request.result_handle], 1)
        self._arrays[response.array_handle] = self._arrays.assemble(
            self._client.read_spec(request), refs
        )
        self._consume(request, request.single_device_array_handles)

    def disassemble_into_single_device_arrays(self, request: Message, response: Message) -> None:
        array = self._arrays[request.array_handle]
        handles = self._client.result_handles(request.result_handles, len(array.spec.devices))
        for position, handle in enumerate(handles):
            self._arrays[handle] = array.shard(position)
        response.array_handles.extend(handles)
        self._consume(request, [request.array_handle])

    def fully_replicated_shard(self, request: Message, response: Message) -> None:
        [response.array_handle] = self._client.result_handles([request.result_handle], 1)
        self._arrays[response.array_handle] = self._arrays[request.array_handle].shard(0)
        self._consume(request, [request.array_handle])

    def remap_arrays(self, request: Message, response: Message) -> None:
        specs = [self._client.read_spec(spec) for spec in request.plan.output_specs]
        inputs = [self._arrays[handle] for handle in request.array_handles]
        handles = self._client.result_handles(request.result_handles, len(specs))
        for handle, spec, refs in zip(
            handles, specs, _remapped(request.plan, inputs, specs), strict=True
        ):
            self._arrays[handle] = self._arrays.assemble(spec, refs)
        response.array_handles.extend(handles)
        self._consume(request, request.array_handles)

    def bitcast_arrays(self, request: Message, response: Message) -> None:
        handles = self._client.result_handles(request.result_handles, len(request.array_specs))
        specs = map(self._client.read_spec, request.array_specs)
        for handle, source, spec in zip(handles, request.array_handles, specs, strict=True):
            array = self._arrays[source]
            old, new = ((s.dtype, s.tiling.shard_shape) for s in (array.spec, spec))
            if old != new:
                raise UnsupportedError(
                    f"bitcasting shards in place, from {old} to {new}, is not supported; "
                    "use reshape or jax.lax.bitcast_convert_type under jax.jit"
                )
            self._arrays[handle] = Array(spec, array.operand)
        response.array_handles.extend(handles)
        self._consume(request, request.array_handles)

    def copy_arrays(self, request: Message, response: Message) -> None:
        if self._client.named:
            self._client.named[-1] += request.array_handles
        ids, specs = tuple(request.device_ids), []
        for spec in (self._arrays[handle].spec for handle in request.array_handles):
            old_ids, old_kind = self._client.ids_of(spec.devices, spec.memory_kind)
            devices, kind = self._client.locate(ids or old_ids, request.memory_kind or old_kind)
            specs.append(replace(spec, devices=devices, memory_kind=kind))
        self._move(request, response, specs, reshard=False)

    def reshard_arrays(self, request: Message, response: Message) -> None:
        self._move(
            request, response, list(map(self._client.read_spec, request.array_specs)), reshard=True
        )

    def check_value_ready(self, request: Message, response: Message) -> Pending:
        return self._client.wait([self._arrays[handle] for handle in request.value_handles])

    def copy_to_host_buffer(self, request: Message, response: Message) -> Pending:
        array, dispatcher = self._arrays[request.array_handle], self._client.dispatcher
        spec, real = array.spec, self._arrays.is_real(array)
        refs = {shard: array.ref(shard) for shard in spec.tiling.distinct_shards()}
        if not real:
            self._client.service.recorder.count_zero_read()

        def offer(outcome: Outcome) -> None:
            shards = {shard: outcome.shards[ref] for shard, ref in refs.items() if real}
            data = _read_bytes(spec, shards, wire.read_strides(request))
            self._client.buffers.downloads[request.host_buffer_handle] = data

        read = graph.Read(dispatcher.new_id(), tuple(refs.values()), spec.shard_bytes)
        return then(dispatcher.ask(read), offer)

    def delete_array(self, request: Message, response: Message) -> None:
        self._arrays.delete(request.array_handle)
        response.deletion_future_handle = self._client.new_handle()

    def destruct_array(self, request: Message, response: Message) -> None:
        self._arrays.delete(request.array_handle)

    def is_array_deleted(self, request: Message, response: Message) -> None:
        response.deleted = self._arrays.is_deleted(request.array_handle)

    def _take_upload(self, buffer: Message) -> NDArray[Any]:
        data = self._client.buffers.take_upload(buffer.host_buffer_handle)
        return wire.array_from_bytes(buffer, data)

    def _move(self, request: Message, response: Message, specs: list[Spec], reshard: bool) -> None:
        handles = self._client.result_handles(request.result_handles, len(specs))
        sources, targets = [], {}
        for handle, source, spec in zip(handles, request.array_handles, specs, strict=True):
            array = self._arrays[source]
            # The copies with which `wait_any` names arrays cost nothing.
            may_share = request.copy_semantics in (_SHARE, _DONATE) or self._client.named
            if array.spec == spec and may_share:
                self._arrays[handle] = array
            else:
                sources.append(array)
                targets[handle] = spec
        transfer(self._client, sources, targets, reshard)
        response.array_handles.extend(handles)
        self._consume(request, request.array_handles)

    def _consume(self, request: Message, handles: Sequence[int]) -> None:
        if request.copy_semantics == _DONATE:
            self._arrays.delete(handles)


def _read_bytes(
    spec: Spec, shards: Mapping[int, NDArray[Any]], strides: Sequence[int] | None
) -> memoryview:
    """With no `shards`, zeros."""
    if spec.dtype == STRING:
        if len(shards) != 1:
            raise UnsupportedError("these strings were not computed; run without --shapes-only")
        return wire.strings_to_bytes(*shards.values())
    shape = (0,) if spec.dtype == TOKEN else spec.tiling.shape
    if shards and spec.dtype != TOKEN:
        return wire.array_to_bytes(cut_box(tuple(map(range, shape)), spec.tiling, shards), strides)
    return wire.array_to_bytes(np.zeros(shape, numpy_dtype(spec.dtype)), strides)


def _remapped(plan: Message, inputs: list[Array], specs: list[Spec]) -> list[list[graph.ShardRef]]:
    """Each output's shards. A remap moves nothing, so a shard is known by its device."""
    found: list[dict[int, graph.ShardRef]] = [{} for _ in specs]
    by_device = [
        list(zip(a.spec.devices, graph.shard_refs(a.operand, len(a.spec.devices)), strict=True))
        for a in inputs
    ]
    for mapping in getattr(plan, "mappings", ()):
        pairs = by_device[mapping.in_array]
        for span in zip(mapping.from_start, mapping.from_end, mapping.from_step, strict=True):
            found[mapping.out_array].update(pairs[slice(*span)])
    for output in plan.input_devices_for_output:
        for part in output.input_devices:
            wanted = set(part.device_list.device_ids)
            found[output.out_array].update(p for p in by_device[part.in_array] if p[0] in wanted)
    return [[refs[d] for d in spec.devices] for refs, spec in zip(found, specs, strict=True)]
