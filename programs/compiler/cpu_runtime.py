"""Compiles and runs programs on virtual CPU devices. Only host processes import this."""

import contextlib
import os
import platform
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax._src import core, sharding_impls
from jaxlib import xla_client
from numpy.typing import NDArray

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import modules, shardings
from byways.programs.compiler.cpu_rewrite import rewrite_for_cpu
from byways.programs.graph import Failure
from byways.programs.runtime.instructions import Compiled, XlaSource
from byways.programs.runtime.shard_store import Shards


def configure_process() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)  # or 64-bit data from the client would be narrowed


@dataclass(frozen=True, eq=False)
class _Gang:
    """Virtual devices. Shard i of every argument goes on device i."""

    client: Any
    devices: list[Any]
    sharding: Any  # manual, since under a replicated one JAX would copy shard 0 to every device


@cache
def _gang(size: int) -> _Gang:
    # Collectives block XLA's worker threads, and it aborts the process if it runs out of them.
    # Running one program at a time, as `CpuProgram.run` does, is the other half of the cure.
    os.environ["PJRT_NPROC"] = str(max(2 * size, os.cpu_count() or 1))
    client = xla_client.make_cpu_client(num_devices=size)
    devices = client.devices()
    manual = sharding_impls.GSPMDSharding(devices, xla_client.HloSharding.manual())
    return _Gang(client, devices, manual)


class _DeviceShards(Mapping[int, NDArray[Any]]):
    """A result that stays on its virtual devices, so that the next program takes it as it is."""

    def __init__(self, gang: _Gang, buffers: list[Any]) -> None:
        self.gang = gang
        self._buffers = buffers
        self._views: dict[int, NDArray[Any]] = {}

    @cached_property
    def array(self) -> Any:
        first = self._buffers[0]
        if len(self._buffers) == 1:
            return first
        return xla_client.ArrayImpl(first.aval, self.gang.sharding, self._buffers, True, True)

    def __getitem__(self, position: int) -> NDArray[Any]:
        if position not in self._views:
            self._views[position] = np.asarray(self._buffers[position])
        return self._views[position]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self._buffers)))

    def __len__(self) -> int:
        return len(self._buffers)


class CpuProgram:
    def __init__(self, source: XlaSource) -> None:
        self._gang = gang = _gang(source.devices)
        self._devices = xla_client.DeviceList(tuple(gang.devices))
        self._options = xla_client.CompileOptions.ParseFromString(source.options)
        key = "executable", source.code, source.options, _processor()
        lookup, entry = source.cache.get(*key)
        if entry is not None:
            serialized, arguments, results = entry
            self._executable = gang.client.deserialize_executable(
                serialized, self._devices, self._options
            )
        else:
            self._executable = executable = self._compile(source.code)
            arguments, results = (
                list(map(shardings.serialize, side or ()))
                for side in (
                    executable.get_parameter_shardings(),
                    executable.get_output_shardings(),
                )
            )
            if source.cache.folder is not None:
                with contextlib.suppress(jax.errors.JaxRuntimeError):  # not all can be serialized
                    serialized = gang.client.serialize_executable(executable)
                    source.cache.put((serialized, arguments, results), *key)
        self.compiled = Compiled(arguments, results, lookup)

    def _compile(self, code: bytes) -> Any:
        with modules.open_module(code) as module:
            rewrite_for_cpu(module)
            try:
                return self._gang.client.compile_and_load(module, self._devices, self._options)
            except jax.errors.JaxRuntimeError as error:
                raise UnsupportedError(_explain(error)) from None

    def run(self, inputs: Sequence[Shards]) -> Sequence[Shards] | Failure:
        try:
            arguments = [self._argument(shards) for shards in inputs]
            results = self._executable.execute_sharded(arguments, with_tokens=True)
            results.consume_token().block_until_ready()
            outputs = results.disassemble_into_single_device_arrays()
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            return Failure("FAILED_PRECONDITION", _explain(error))
        return [_DeviceShards(self._gang, buffers) for buffers in outputs]

    def _argument(self, shards: Shards) -> Any:
        gang = self._gang
        if isinstance(shards, _DeviceShards) and shards.gang is gang:
            return shards.array
        arrays = [shards[position] for position in range(len(gang.devices))]
        aval = core.ShapedArray(arrays[0].shape, arrays[0].dtype)
        return xla_client.batched_device_put(
            aval, gang.sharding, arrays, gang.devices, enable_x64=True
        )


@cache
def _processor() -> str:
    """Machine code runs only on a processor with the same features."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as info:
        return next((line for line in info if line.startswith(("flags", "Features"))), "")
    return platform.node()


def _explain(error: Exception) -> str:
    if "RESOURCE_EXHAUSTED" in str(error) or isinstance(error, MemoryError):
        return f"this machine has too little memory for real values ({error}); use --shapes-only"
    if target := re.search(
        r"(?:custom call to|ustom call target|handler registered for) (\S+)", str(error)
    ):
        return (
            f"the custom call {target[1]} has no CPU implementation on the hosts; "
            "replace it with JAX operations, or run with --shapes-only"
        )
    return f"XLA:CPU cannot run this program ({error}); --shapes-only times it without running it"
