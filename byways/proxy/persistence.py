"""Pathways' persistence: Orbax asks the workers to write and read arrays, as zarr."""

import base64
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from byways.cluster.errors import UnsupportedError
from byways.cluster.topology import Devices
from byways.programs import graph
from byways.programs.compiler import shardings
from byways.programs.dtypes import dtype_name, numpy_dtype, size_bytes
from byways.programs.tiling import cut_box
from byways.proxy import skipping
from byways.proxy.array_requests import upload
from byways.proxy.arrays import Array, Spec
from byways.proxy.context import Client
from byways.proxy.errors import RequestError

_WRITER = ThreadPoolExecutor(1)


@dataclass(frozen=True)
class Persistence:
    """A plugin program. With `result_specs` it reads arrays; with none it writes its arguments."""

    paths: tuple[str, ...]
    argument_devices: Devices
    result_shardings: list[bytes]
    specs: tuple[Spec, ...]

    @property
    def memory_kinds(self) -> tuple[str, ...]:
        return tuple(spec.memory_kind for spec in self.specs)


def read_request(request: Mapping[str, Any]) -> Persistence:
    reads = request.get("read_requests", [])
    parts = reads or request["write_requests"]
    paths = tuple(
        os.path.join(*(base64.b64decode(p[k]).decode() for k in ("b64_location", "b64_name")))
        for p in parts
    )
    if "://" in paths[0]:
        raise UnsupportedError(f"{paths[0]} is not a local path; give Orbax a local folder")
    devices = tuple(parts[0]["devices"]["device_ids"])
    cuts = [base64.b64decode(part["b64_hlo_sharding_string"]) for part in reads]
    specs = tuple(
        Spec(
            dtype_name(part["shape"]["xla_primitive_type_str"]),
            shardings.tiling_of(cut, tuple(part["shape"]["dimensions"]), len(devices)),
            devices,
            "device",
        )
        for part, cut in zip(reads, cuts, strict=True)
    )
    return Persistence(paths, devices, cuts, specs)


def write(client: Client, program: Persistence, arrays: Sequence[Array]) -> Future[None]:
    """Nothing reaches the disk unless the timeline says that all of it was stored."""
    dispatcher = client.dispatcher
    total_bytes = sum(size_bytes(array.spec.dtype, array.spec.tiling.shape) for array in arrays)
    operands = tuple(array.operand for array in arrays)
    stored = dispatcher.ask(graph.Wait(dispatcher.new_id(), operands, stored_bytes=total_bytes))
    wanted = [
        {i: array.ref(i) for i in array.spec.tiling.distinct_shards()}
        if client.arrays.is_real(array)
        else {}
        for array in arrays
    ]
    refs = tuple(ref for own in wanted for ref in own.values())
    fetched = dispatcher.ask(graph.Read(dispatcher.new_id(), refs, 0, timed=False))

    def save() -> None:
        stored.result()
        for path, array, own in zip(program.paths, arrays, wanted, strict=True):
            tiling, shards = (
                array.spec.tiling,
                {i: fetched.result().shards[ref] for i, ref in own.items()},
            )
            store = _open(path, array.spec)
            if shards:  # one that --shapes-only skipped is left as zeros, which take no room
                store.write(cut_box(tuple(map(range, tiling.shape)), tiling, shards)).result()

    return _WRITER.submit(save)


def read(client: Client, program: Persistence, handles: Sequence[int]) -> None:
    for path, spec, handle in zip(program.paths, program.specs, handles, strict=True):
        store, tiling = _open(path), spec.tiling
        if tuple(store.shape) != tiling.shape:
            raise RequestError(
                "INVALID_ARGUMENT", f"{path} has shape {store.shape}, not {tiling.shape}"
            )
        shards: dict[int, NDArray[Any]] = {}
        if not (client.service.shapes_only and skipping.is_large_array(spec)):
            data = np.asarray(store.read().result(), numpy_dtype(spec.dtype))
            tiles = {
                tiling.tiles[i]: data[np.ix_(*tiling.box(i))] for i in tiling.distinct_shards()
            }
            shards = {i: np.asarray(tiles[tile]) for i, tile in enumerate(tiling.tiles)}
        upload(client, handle, spec, shards, stored_bytes=size_bytes(spec.dtype, tiling.shape))


def _open(path: str, create_as: Spec | None = None) -> Any:
    import tensorstore  # Orbax depends on it

    where = {"driver": "zarr", "kvstore": {"driver": "file", "path": path}}
    try:
        if create_as is None:
            return tensorstore.open(where).result()
        dtype, shape = numpy_dtype(create_as.dtype), create_as.tiling.shape
        return tensorstore.open(
            where, create=True, delete_existing=True, dtype=dtype, shape=shape
        ).result()
    except ValueError as error:
        raise RequestError(
            "FAILED_PRECONDITION", f"Byways cannot open {path}: {str(error)[:200]}"
        ) from None
