"""Stands in on a host for a program's callbacks, whose functions are in the script's process."""

import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from byways.programs.compiler import modules
from byways.programs.dtypes import dtype_name, numpy_dtype
from byways.programs.graph import Failure
from byways.programs.runtime.execution import CallScript


class CallbackStubs:
    """The functions that XLA:CPU calls. They serve one run at a time."""

    def __init__(self, module: Any, count: int, devices: int) -> None:
        self._devices = devices
        self._result_types = {
            _index_of(op): list(map(_shape_and_dtype, op.results.types))
            for op in modules.all_operations(module)
            if op.name == "stablehlo.custom_call"
            and op.attributes["call_target_name"].value.endswith("python_cpu_callback")
        }
        self._call_script: CallScript | None = None
        self.failure: Failure | None = None
        self.functions: Sequence[Callable[..., Any]] = [
            partial(self._call, index) for index in range(count)
        ]

    def begin_run(self, call_script: CallScript | None) -> None:
        self._call_script = call_script
        self.failure = None

    def _call(self, index: int, *arguments: Any) -> tuple[Any, ...]:
        assert self._call_script is not None
        results = self.failure or self._call_script(index, pickle.dumps(arguments))
        if not isinstance(results, Failure):
            return tuple(pickle.loads(results))
        self.failure = self.failure or results
        if self._devices == 1:
            raise RuntimeError(results.message)
        # The other devices would wait for this one in a collective, until XLA aborts the process.
        return tuple(kind and np.zeros(*kind) for kind in self._result_types[index])


def _index_of(op: Any) -> int:
    return int(op.attributes["mhlo.backend_config"]["index"].value)


def _shape_and_dtype(type_: Any) -> tuple[tuple[int, ...], Any] | None:
    """None for a token."""
    if not isinstance(type_, ir.RankedTensorType):
        return None
    return tuple(type_.shape), numpy_dtype(dtype_name(str(type_.element_type)))
