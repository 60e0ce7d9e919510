"""Runs colocated Python on a host's own shards. Only hosts import this."""

import json
import socket
import threading
import traceback
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import jax
import numpy as np
from jax.experimental.colocated_python import func_backend, obj_backend, serialization
from jaxlib import _jax, xla_client
from numpy.typing import NDArray

from byways.cluster.topology import HostMap
from byways.programs.dtypes import pack_strings
from byways.programs.graph import Failure
from byways.programs.runtime.instructions import Compiled, PythonSource, Shards
from byways.programs.runtime.shard_store import TaskFailed

_TIMEOUT_WALL_SECONDS = 60


class _Running(threading.local):
    """The host whose function this thread runs. Other threads get the last one that was made."""

    host: "PythonHost"


_running = _Running()


def _cpu_devices(host_map: HostMap, process: int) -> list[Any]:
    """A CPU device for each of the fleet's, of which only this process's own are addressable.

    JAX makes such devices only for processes that have met. So this one meets a stand-in for all
    the others, which is then dropped.
    """
    is_foreign = [host_map.process_of(d) != process for d in range(host_map.fleet.devices)]
    foreign_count = is_foreign.count(True)
    if not foreign_count:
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
            num_devices=foreign_count if node else len(is_foreign) - foreign_count,
            collectives=_jax.make_gloo_tcp_collectives(link, hostname="127.0.0.1"),
        )
        link.shutdown()  # so a collective between hosts fails at once, and does not wait
        return client

    with ThreadPoolExecutor(2) as threads:
        client, _ = threads.map(join, range(2))
    service.shutdown()
    own = iter([device for device in client.devices() if device.process_index == 0])
    others = iter([device for device in client.devices() if device.process_index != 0])
    return [next(others if foreign else own) for foreign in is_foreign]


class PythonHost:
    """What colocated Python keeps on one host: its devices, its objects and unfetched results.

    JAX keeps these in globals, but embedded hosts share a process.
    """

    def __init__(self, process: int) -> None:
        self._process = process
        self.devices: list[Any] = []  # one for each of the fleet's
        self.objects = obj_backend._ObjectStore()
        self.results = func_backend._ResultStore()
        self.last_failure: Failure | None = None
        _Running.host = self

    def load(self, source: PythonSource) -> "PythonProgram":
        _use_running_host()
        self.devices = self.devices or _cpu_devices(source.host_map, self._process)
        return PythonProgram(source, self)

    def client_ids(self) -> dict[Any, int]:
        """JAX pickles devices by id, and the client numbers its CPU devices after its TPUs."""
        return {device: number for number, device in enumerate(self.devices, len(self.devices))}


class _OfRunningHost:
    """Stands in for one of JAX's globals, and forwards to the running host's own."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, method: str) -> Any:
        return getattr(getattr(_running.host, self._name), method)


@cache
def _use_running_host() -> None:
    pickling: Any = serialization
    shared = pickling._make_reduce_func_with_common_obj

    def device_map() -> dict[int, Any]:
        return {number: device for device, number in _running.host.client_ids().items()}

    def reduce_mesh(mesh: Any) -> Any:
        numbers = np.vectorize(_running.host.client_ids().__getitem__, otypes=[int])(mesh.devices)
        return pickling._unreduce_mesh, (numbers, mesh.axis_names, mesh.axis_types)

    def reduce_single(sharding: Any) -> Any:
        [device] = sharding.device_set
        number = _running.host.client_ids()[device]
        return pickling._unreduce_single_device_sharding, (number, sharding.memory_kind)

    pickling._get_cpu_device_map = device_map
    pickling._reduce_mesh = shared(reduce_mesh)
    pickling._reduce_single_device_sharding = shared(reduce_single)
    obj_backend.SINGLETON_OBJECT_STORE = _OfRunningHost("objects")  # type: ignore[assignment]
    func_backend.SINGLETON_RESULT_STORE = _OfRunningHost("results")  # type: ignore[assignment]


class PythonProgram:
    """A colocated function. Its first run unpickles it, so that any error reaches the script."""

    compiled = Compiled(argument_shardings=[], result_shardings=[], lookup="miss")
    result_bytes = 0
    temporary_bytes = 0

    def __init__(self, source: PythonSource, host: PythonHost) -> None:
        self._source = source
        self._host = host
        self._loaded: Any = None

    def run(self, inputs: Sequence[Shards], call_script: object = None) -> Sequence[Shards]:
        _running.host = host = self._host
        try:
            return self._run(inputs)
        except BaseException as error:  # even `sys.exit` must not end the host
            if host.last_failure is None or not _is_missing_result(error):
                trace = "".join(traceback.format_exception(error, limit=-4))
                reason = f"colocated Python failed on a host:\n{trace}"
                host.last_failure = Failure("FAILED_PRECONDITION", reason)
            raise TaskFailed(host.last_failure) from None

    def _run(self, inputs: Sequence[Shards]) -> Sequence[Shards]:
        if self._loaded is None:
            self._loaded = serialization._deserialize(self._source.pickled)
        function, in_tree, in_specs, _, out_specs, _ = self._loaded
        devices = [self._host.devices[device] for device in self._source.devices]
        own = {i: device for i, device in enumerate(devices) if device.process_index == 0}
        with jax.enable_x64():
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


def _is_missing_result(error: BaseException) -> bool:
    """JAX fetches a first call's results with a second call, which fails if the first did."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return frame.f_code is func_backend._ResultStore.pop.__code__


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
