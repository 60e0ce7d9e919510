"""Reads a Pallas kernel's grid and buffers from the Mosaic module that its custom call carries."""

import base64
import json
import re
from collections.abc import Sequence
from typing import Any

from jax._src.interpreters import mlir
from jax._src.lib import tpu  # type: ignore[attr-defined]
from jaxlib.mlir import ir

from byways.programs.cost.ir import Tensor
from byways.programs.cost.pallas import KernelBuffer, PallasKernel
from byways.programs.dtypes import dtype_name, size_bytes

_IN_VMEM = re.compile(r"memory_space<vmem\b")


def read_kernel(name: str, backend_config: str, arrays: Sequence[Tensor]) -> PallasKernel:
    """`arrays` are the call's inputs and then its outputs."""
    body = base64.b64decode(json.loads(backend_config)["custom_call_config"]["body"])
    with mlir.make_ir_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # its operations are in a versioned dialect
        module = ir.Module.parse(body)
        main = module.body.operations[0].attributes
        grid = tuple(main["iteration_bounds"]) if "iteration_bounds" in main else ()
        return PallasKernel(
            name=name,
            grid=tuple(None if size < 0 else size for size in grid),
            vmem_buffers=_vmem_buffers(main, arrays),
            body=body,
        )


def _vmem_buffers(main: Any, arrays: Sequence[Tensor]) -> tuple[KernelBuffer, ...]:
    """A kernel takes its grid's indices, prefetched scalars, blocks and scratch, in that order."""
    types = list(main["function_type"].value.inputs)
    windows = list(main["window_params"]) if "window_params" in main else []
    blocks_end = len(types) - (main["scratch_operands"].value if "scratch_operands" in main else 0)
    buffers = []
    for position, type_ in enumerate(types):
        if not _IN_VMEM.search(str(type_)):
            continue
        dtype, shape = dtype_name(str(type_.element_type)), tuple(type_.shape)
        copies = 1
        if -len(windows) <= (from_end := position - blocks_end) < 0:
            is_part = size_bytes(dtype, shape) < arrays[from_end].size_bytes
            if is_part and "synchronous" not in str(windows[from_end]):
                copies = 2
        buffers.append(KernelBuffer(dtype=dtype, shape=shape, copies=copies))
    return tuple(buffers)
