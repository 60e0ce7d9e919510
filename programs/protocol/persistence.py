"""Pathways' persistence: Orbax asks the workers to write and read arrays, as zarr."""

import asyncio
import base64
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import shardings
from byways.programs.controller.errors import RequestError
from byways.programs.dtypes import dtype_name, numpy_dtype
from byways.programs.graph import ArraySpec
from byways.programs.protocol.executable import Executable, Launch
from byways.programs.protocol.handles import Handles
from byways.programs.runtime import ram
from byways.programs.runtime.instructions import Shards
from byways.programs.tiling import join_shards


class Write(Executable):
    """Writes its arguments. Nothing reaches the disk unless the timeline has stored them all."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        parts = request["write_requests"]
        self.device_ids = tuple(parts[0]["devices"]["device_ids"])
        self._paths = list(map(_path_of, parts))

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        arrays = [handles[handle] for handle in arguments]
        total_bytes = sum(array.spec.global_bytes for array in arrays)
        stored = handles.client.wait(arrays, stored_bytes=total_bytes)
        fetches = list(map(handles.client.fetch, arrays))

        async def save() -> None:
            await stored
            for path, array, fetch in zip(self._paths, arrays, fetches, strict=True):
                await asyncio.to_thread(_write, path, array.spec, await fetch.shards())

        return Launch(status=save)


class Read(Executable):
    """Reads its results from storage."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        parts = request["read_requests"]
        self.device_ids = tuple(parts[0]["devices"]["device_ids"])
        self.result_shardings = [base64.b64decode(p["b64_hlo_sharding_string"]) for p in parts]
        self.result_memory_kinds = ["device"] * len(parts)
        self._paths = list(map(_path_of, parts))
        self._specs = list(map(self._spec_of, parts, self.result_shardings))

    async def launch(
        self, handles: Handles, arguments: Sequence[int], kept: Collection[int]
    ) -> Launch:
        client = handles.client
        loaded = [
            await asyncio.to_thread(_read, path, spec, with_values=client.keeps(spec))
            for path, spec in zip(self._paths, self._specs, strict=True)
        ]
        results = []
        try:
            for spec, shards in zip(self._specs, loaded, strict=True):
                results.append(client.upload(spec, shards, from_storage=True))
        except BaseException:
            client.fleet.values.discard(results)
            raise
        return Launch(results)

    def _spec_of(self, part: Mapping[str, Any], sharding: bytes) -> ArraySpec:
        shape = tuple(part["shape"]["dimensions"])
        devices = tuple(part["devices"]["device_ids"])
        return ArraySpec(
            dtype=dtype_name(part["shape"]["xla_primitive_type_str"]),
            tiling=shardings.tiling_of(sharding, shape, len(devices)),
            devices=devices,
            memory_kind="device",
        )


def _path_of(part: Mapping[str, Any]) -> str:
    folder, name = (base64.b64decode(part[key]).decode() for key in ("b64_location", "b64_name"))
    if "://" in folder:
        raise UnsupportedError(f"{folder} is not a local path; give Orbax a local folder")
    return os.path.join(folder, name)


def _write(path: str, spec: ArraySpec, shards: Shards) -> None:
    """An array that `--shapes-only` skipped is left as zeros, which take no room."""
    dtype = numpy_dtype(spec.dtype)
    store = _open(path, create=True, delete_existing=True, dtype=dtype, shape=spec.tiling.shape)
    if shards:
        store.write(join_shards(spec.tiling, shards)).result()


def _read(path: str, spec: ArraySpec, *, with_values: bool) -> Shards:
    store = _open(path)
    tiling = spec.tiling
    if tuple(store.shape) != tiling.shape:
        raise RequestError(
            "INVALID_ARGUMENT", f"{path} has shape {store.shape}, not {tiling.shape}"
        )
    if not with_values:
        return {}
    if failure := ram.check_room(f"restoring {path}", 2 * spec.global_bytes):  # whole, and cut
        raise RequestError.of(failure)
    data = np.asarray(store.read().result(), numpy_dtype(spec.dtype))
    tiles = {
        tiling.tiles[shard]: np.asarray(data[np.ix_(*tiling.box(shard))])
        for shard in tiling.distinct_shards()
    }
    return {shard: tiles[tile] for shard, tile in enumerate(tiling.tiles)}


def _open(path: str, **options: Any) -> Any:
    import tensorstore  # Orbax depends on it

    where = {"driver": "zarr", "kvstore": {"driver": "file", "path": path}}
    try:
        return tensorstore.open(where, **options).result()
    except ValueError as error:
        reason = f"Byways cannot open {path}: {str(error)[:200]}"
        raise RequestError("FAILED_PRECONDITION", reason) from None
