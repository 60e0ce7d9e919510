"""Compiles and runs programs on virtual CPU devices. Only hosts import this."""

import contextlib
import os
import platform
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import jax
import numpy as np
from jax._src import core, sharding_impls
from jaxlib import lapack, xla_client
from numpy.typing import NDArray

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import modules, shardings
from byways.programs.compiler.cache import Lookup
from byways.programs.compiler.callback_stubs import CallbackStubs
from byways.programs.compiler.cpu_rewrite import rewrite_for_cpu
from byways.programs.graph import Failure
from byways.programs.runtime.execution import CallScript
from byways.programs.runtime.instructions import Compiled, Shards, XlaSource
from byways.programs.runtime.shard_store import TaskFailed

# One device may sit in a callback, such as a breakpoint, while the others wait in a collective.
_PATIENT_COLLECTIVES = [
    ("xla_cpu_collective_call_warn_stuck_seconds", 10**7),
    ("xla_cpu_collective_call_terminate_timeout_seconds", 10**7),
]

# Newer result handlers check no shapes, and refuse this option.
_SKIPS_CHECKS = "_skip_checks" in xla_client.array_result_handler.__doc__
_UNCHECKED = {"_skip_checks": True} if _SKIPS_CHECKS else {}

_making_client = threading.Lock()  # embedded hosts share the environment


@dataclass(frozen=True, eq=False)
class _Gang:
    """Virtual devices. Shard i of every argument goes on device i."""

    client: Any
    devices: list[Any]
    sharding: Any  # manual, since under a replicated one JAX would copy shard 0 to every device

    def join(self, shards: list[Any]) -> Any:
        return xla_client.ArrayImpl(
            shards[0].aval, self.sharding, shards, committed=True, _skip_checks=True
        )


def _make_gang(size: int) -> _Gang:
    # Collectives block XLA's worker threads, and it aborts the process if it runs out of them.
    # Running one program at a time, as each host does, is the other half of the cure.
    threads = str(max(2 * size, os.cpu_count() or 1))
    with _making_client:
        os.environ["PJRT_NPROC"] = threads
        client = xla_client.make_cpu_client(num_devices=size)
    devices = client.devices()
    manual = sharding_impls.GSPMDSharding(devices, xla_client.HloSharding.manual())
    return _Gang(client=client, devices=devices, sharding=manual)


class CpuDevices:
    """One host's virtual devices: a gang of each size that its programs have needed."""

    def __init__(self) -> None:
        self._gangs: dict[int, _Gang] = {}

    def load(self, source: XlaSource) -> "CpuProgram":
        try:
            with jax.enable_x64():  # or 64-bit types would be narrowed
                return CpuProgram(source, self._gang_for(source))
        except UnsupportedError as error:
            raise TaskFailed(Failure("UNIMPLEMENTED", str(error))) from None

    def _gang_for(self, source: XlaSource) -> _Gang:
        if source.callbacks:  # it holds its devices while a callback runs other programs
            return _make_gang(source.devices)
        if source.devices not in self._gangs:
            self._gangs[source.devices] = _make_gang(source.devices)
        return self._gangs[source.devices]


class _DeviceShards(Mapping[int, NDArray[Any]]):
    """A result that stays on its virtual devices, so that the next program takes it as it is."""

    def __init__(self, gang: _Gang, array: Any) -> None:
        self.gang = gang
        self.array = array
        self._views: dict[int, NDArray[Any]] = {}

    def __getitem__(self, position: int) -> NDArray[Any]:
        if position not in self._views:
            self._views[position] = np.asarray(self._buffers[position])
        return self._views[position]

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.gang.devices)

    @cached_property
    def _buffers(self) -> Sequence[Any]:
        """Taking it apart costs more than a small program does, so that waits for a reader."""
        return [self.array] if len(self) == 1 else self.array._arrays


@dataclass(frozen=True)
class _CacheEntry:
    """A compiled program, as the cache keeps it."""

    executable: bytes
    compiled: Compiled
    result_bytes: int
    temporary_bytes: int


class CpuProgram:
    """A program that XLA:CPU has compiled for a gang, or that was found in the cache."""

    def __init__(self, source: XlaSource, gang: _Gang) -> None:
        self._gang = gang
        self._devices = xla_client.DeviceList(tuple(gang.devices))
        self._options = xla_client.CompileOptions.ParseFromString(source.options)
        self._executable: Any = None
        self._stubs: CallbackStubs | None = None
        self._result_handlers: list[Any] | None = None
        self._running = threading.Lock()
        if b"lapack_" in source.code:  # as from compute_on("device_host"); XLA would crash
            lapack._lapack.initialize()
        lookup, entry = self._find_or_compile(source)
        self.compiled: Compiled = replace(entry.compiled, lookup=lookup)
        self.result_bytes: int = entry.result_bytes
        self.temporary_bytes: int = entry.temporary_bytes

    def _describe(self) -> _CacheEntry:
        arguments = self._executable.get_parameter_shardings() or ()
        results = self._executable.get_output_shardings() or ()
        memory = self._executable.get_compiled_memory_stats()
        return _CacheEntry(
            executable=b"",
            compiled=Compiled(
                argument_shardings=list(map(shardings.serialize, arguments)),
                result_shardings=list(map(shardings.serialize, results)),
                lookup="miss",
            ),
            result_bytes=memory.output_size_in_bytes * len(self._devices),
            temporary_bytes=memory.temp_size_in_bytes * len(self._devices),
        )

    def _find_or_compile(self, source: XlaSource) -> tuple[Lookup, _CacheEntry]:
        """Executables are kept by their code without its source lines, which any edit shifts."""
        if source.cache.folder is None or source.callbacks:
            self._compile(source)
            return "miss", self._describe()
        first_lookup, fingerprint = source.cache.get("fingerprint", source.code)
        if fingerprint is None:
            fingerprint = modules.fingerprint(source.code)
            source.cache.put(fingerprint, "fingerprint", source.code)
        key = ("executable", fingerprint, source.options, source.tpu_precision, _processor())
        lookup, entry = source.cache.get(*key)
        client = self._gang.client
        if entry is None:
            self._compile(source)
            entry = self._describe()
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # not all can be serialized
                serialized = client.serialize_executable(self._executable)
                source.cache.put(replace(entry, executable=serialized), *key)
        else:
            self._executable = client.deserialize_executable(
                entry.executable, self._devices, self._options
            )
        return "damaged" if first_lookup == "damaged" else lookup, entry

    def _compile(self, source: XlaSource) -> None:
        with modules.open_module(source.code) as module:
            rewrite_for_cpu(module, tpu_precision=source.tpu_precision)
            extras = {}
            if source.callbacks:
                self._stubs = CallbackStubs(module, source.callbacks, source.devices)
                extras["host_callbacks"] = self._stubs.functions
                self._options.env_option_overrides += _PATIENT_COLLECTIVES
            try:
                self._executable = self._gang.client.compile_and_load(
                    module, self._devices, self._options, **extras
                )
            except jax.errors.JaxRuntimeError as error:
                raise UnsupportedError(_explain(error)) from None

    def run(
        self, inputs: Sequence[Shards], call_script: CallScript | None = None
    ) -> Sequence[Shards]:
        if self._stubs is None:
            return self._execute(inputs)
        with self._running:
            self._stubs.begin_run(call_script)
            try:
                return self._execute(inputs)
            finally:
                if self._stubs.failure:
                    raise TaskFailed(self._stubs.failure)

    def _execute(self, inputs: Sequence[Shards]) -> Sequence[Shards]:
        try:
            arguments = [self._argument(shards) for shards in inputs]
            results = self._executable.execute_sharded(arguments, with_tokens=True)
            results.consume_token().block_until_ready()
            outputs = self._whole_arrays(results)
        except (jax.errors.JaxRuntimeError, ValueError, MemoryError) as error:
            raise TaskFailed(Failure("FAILED_PRECONDITION", _explain(error))) from None
        return [_DeviceShards(self._gang, array) for array in outputs]

    def _whole_arrays(self, results: Any) -> list[Any]:
        """One for each result, with a shard's shape. The first run shows what those are."""
        if self._result_handlers is not None:
            arrays: list[Any] = results.consume_with_handlers(self._result_handlers)
            return arrays
        outputs = results.disassemble_into_single_device_arrays()
        is_single = len(self._devices) == 1
        self._result_handlers = [
            xla_client.array_result_handler(
                shards[0].aval,
                shards[0].sharding if is_single else self._gang.sharding,
                committed=True,
                **_UNCHECKED,
            )
            for shards in outputs
        ]
        return [shards[0] if is_single else self._gang.join(shards) for shards in outputs]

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
