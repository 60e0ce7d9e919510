"""Runs colocated Python on a host's own shards. Only host processes import this."""

import json
import socket
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.colocated_python import serialization
from jaxlib import _jax, xla_client
from numpy.typing import NDArray

from byways.cluster.topology import HostMap
from byways.programs.dtypes import pack_strings
from byways.programs.graph import Failure
from byways.programs.runtime.instructions import PythonSource
from byways.programs.runtime.shard_store import Shards

_TIMEOUT_WALL_SECONDS = 60

_last_failure: list[Failure] = []


@cache
def _cpu_devices(host_map: HostMap, process: int) -> list[Any]:
    """A CPU device for each of the fleet's, of which only this process's own are addressable.

    JAX makes such devices only for processes that have met. So this one meets a stand-in for all
    the others, which is then dropped.
    """
    is_foreign = [host_map.process_of(d) != process for d in range(host_map.fleet.devices)]
    if not any(is_foreign):
        return list(xla_client.make_cpu_client(num_devices=len(is_foreign)).devices())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    service = _jax.get_distributed_runtime_service(address, 2)

    def join(node: int) -> Any:
        link = _jax.get_distributed_runtime_client(
            address, node, init_timeout=_TIMEOUT_WALL_SECONDS
        )
        link.connect()
        client = xla_client.make_cpu_client(
            distributed_client=link,
            node_id=node,
            num_nodes=2,
            num_devices=is_foreign.count(bool(node)),
            collectives=_jax.make_gloo_tcp_collectives(link, hostname="127.0.0.1"),
        )
        link.shutdown()  # so a collective between hosts fails at once, and does not wait
        return client

    with ThreadPoolExecutor(2) as threads:
        client, _ = threads.map(join, range(2))
    service.shutdown()
    sides = [iter([d for d in client.devices() if d.process_index == node]) for node in range(2)]
    return [next(sides[foreign]) for foreign in is_foreign]


def _use_client_ids(devices: list[Any]) -> None:
    """JAX pickles devices by id, and the client numbers its CPU devices after its TPUs."""
    pickling: Any = serialization
    ids = {device: number for number, device in enumerate(devices, len(devices))}
    pickling._get_cpu_device_map = lambda: {number: device for device, number in ids.items()}
    shared = pickling._make_reduce_func_with_common_obj

    def reduce_mesh(mesh: Any) -> Any:
        numbers = np.vectorize(ids.__getitem__, otypes=[int])(mesh.devices)
        return pickling._unreduce_mesh, (numbers, mesh.axis_names, mesh.axis_types)

    def reduce_single(sharding: Any) -> Any:
        [device] = sharding.device_set
        return pickling._unreduce_single_device_sharding, (ids[device], sharding.memory_kind)

    pickling._reduce_mesh = shared(reduce_mesh)
    pickling._reduce_single_device_sharding = shared(reduce_single)


class PythonProgram:
    """It is unpickled at its first run, so that any error of the user's reaches their script."""

    def __init__(self, source: PythonSource, process: int) -> None:
        self._source, self._process = source, process
        self._loaded: Any = None

    def run(self, inputs: Sequence[Shards]) -> Sequence[Shards] | Failure:
        try:
            return self._run(inputs)
        except BaseException as error:  # even `sys.exit` must not end the host
            trace = "".join(traceback.format_exception(error, limit=-4))
            # JAX fetches a first call's results with a second, which fails if the first did.
            if not (_last_failure and trace.rstrip().endswith("does not exist") and "uid" in trace):
                reason = f"colocated Python failed on a host:\n{trace}"
                _last_failure[:] = [Failure("FAILED_PRECONDITION", reason)]
            return _last_failure[0]

    def _run(self, inputs: Sequence[Shards]) -> Sequence[Shards]:
        fleet_devices = _cpu_devices(self._source.host_map, self._process)
        if self._loaded is None:
            _use_client_ids(fleet_devices)
            self._loaded = serialization._deserialize(self._source.pickled)
        function, in_tree, in_specs, _, out_specs, _ = self._loaded
        devices = [fleet_devices[device] for device in self._source.devices]
        own = {i: device for i, device in enumerate(devices) if device.process_index == 0}
        with jax.enable_x64(True):
            arrays = [
                jax.make_array_from_single_device_arrays(
                    spec.shape,
                    spec.sharding,
                    [jax.device_put(_unpacked(shards[i], spec), d) for i, d in own.items()],
                )
                for spec, shards in zip(in_specs, inputs, strict=True)
            ]
        args, kwargs = in_tree.unflatten(arrays)
        wide = any(spec.dtype in (np.int64, np.uint64, np.float64) for spec in in_specs)
        with jax.enable_x64(wide), jax.default_device(next(iter(own.values()))):
            results = jax.tree.leaves(function(*args, **kwargs))
        return [_own_shards(x, spec, own) for x, spec in zip(results, out_specs, strict=True)]


def _unpacked(shard: NDArray[Any], spec: Any) -> NDArray[Any]:
    if spec.dtype != np.dtypes.StringDType():
        return shard
    texts = np.array(json.loads(shard.tobytes()), spec.dtype)
    return texts.reshape(spec.sharding.shard_shape(spec.shape))


def _own_shards(result: Any, spec: Any, own: dict[int, Any]) -> Shards:
    if (result.shape, result.dtype) != (spec.shape, spec.dtype):
        raise TypeError(
            f"it returned {result.dtype}{list(result.shape)}, not {spec.dtype}{list(spec.shape)} "
            "as its first call did or its out_specs_fn says"
        )
    by_device = {shard.device: np.asarray(shard.data) for shard in result.addressable_shards}
    if set(by_device) != set(own.values()):
        raise TypeError("a result must lie on the function's own devices, like its arguments")
    if spec.dtype == np.dtypes.StringDType():
        return {i: pack_strings(by_device[device].ravel().tolist()) for i, device in own.items()}
    return {i: by_device[device] for i, device in own.items()}
