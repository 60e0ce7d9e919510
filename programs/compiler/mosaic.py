"""Reads a Pallas kernel from the Mosaic module that its custom call carries."""

import base64
import json
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from jaxlib.mlir import ir

from byways.programs.compiler import modules, pallas_operands
from byways.programs.compiler.mosaic_body import bytes_of, is_in_hbm, read_function
from byways.programs.cost.ir import Tensor
from byways.programs.cost.pallas import KernelBuffer, PallasKernel, Window
from byways.programs.cost.pallas_steps import declared_steps, follow
from byways.programs.dtypes import dtype_name

_IN_VMEM = re.compile(r"memory_space<vmem\b")
_IN_SMEM = re.compile(r"memory_space<smem\b")
_ON_SPARSE_CORE = re.compile(r"core_type<sc_")


def kernel_attributes(
    op: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]
) -> dict[str, Any]:
    """The `kernel` of a `tpu_custom_call`, and as `pallas_cost` the steps that this call takes."""
    text = op.attributes["backend_config"].value_bytes.decode("latin-1")
    name = op.attributes["kernel_name"].value if "kernel_name" in op.attributes else ""
    config = json.loads(text)["custom_call_config"]
    try:
        kernel = _read_kernel(
            name,
            config["body"],
            input_bytes=tuple(tensor.size_bytes for tensor in inputs),
            output_bytes=tuple(tensor.size_bytes for tensor in outputs),
        )
    except (ir.MLIRError, KeyError, ValueError):  # for SparseCore, or another version of Mosaic
        declared = config.get("cost_estimate")
        return {"pallas_cost": declared_steps(declared)} if declared else {}
    sizes = kernel.grid.count(None)  # the call takes these first
    positions = [*range(sizes), *(sizes + table for table in kernel.tables)]
    rows = next((tensor.shape[0] for tensor in inputs if len(tensor.shape) > 1), 0)
    operands = pallas_operands.evaluate([op.operands[i] for i in positions], rows)
    shapes = [inputs[i].shape for i in positions[sizes:]]
    steps = follow(kernel, operands.values, shapes, operands.assumptions)
    return {"kernel": kernel, "pallas_cost": steps}


@lru_cache(maxsize=64)
def _read_kernel(
    name: str, body: str, *, input_bytes: tuple[int, ...], output_bytes: tuple[int, ...]
) -> PallasKernel:
    from jaxlib.mosaic.python import tpu  # only now, since few programs have a kernel

    with modules.new_context() as context:
        tpu.register_dialect(context)
        context.allow_unregistered_dialects = True  # its operations are in a versioned dialect
        module = ir.Module.parse(base64.b64decode(body))
        functions = {f.attributes["sym_name"].value: f for f in module.body.operations}
        main = module.body.operations[0]
        settings = {name: main.attributes[name] for name in main.attributes}
        if _ON_SPARSE_CORE.search(str(settings.get("tpu.core_type"))):
            raise ValueError(f"{name} runs on a SparseCore")
        grid = tuple(None if size < 0 else size for size in settings.get("iteration_bounds", ()))
        types = list(settings["function_type"].value.inputs)[len(grid) :]
        input_bytes = input_bytes[grid.count(None) :]
        windows = _windows(main, functions, types, input_bytes, output_bytes)
        semantics = map(str, settings.get("dimension_semantics", ()))
        return PallasKernel(
            name=name,
            grid=grid,
            parallel_axes=tuple(axis for axis, kind in enumerate(semantics) if "parallel" in kind),
            vmem_buffers=_vmem_buffers(types, windows, (*input_bytes, *output_bytes)),
            windows=tuple(windows.values()),
            tables=tuple(i for i, size in enumerate(input_bytes) if _is_table(types[i], size)),
            body=read_function(main),
        )


def _is_table(type_: Any, array_bytes: int) -> bool:
    if not _IN_SMEM.search(str(type_)) or not isinstance(type_.element_type, ir.IntegerType):
        return False
    return bytes_of(type_) == array_bytes


def _windows(
    main: Any,
    functions: dict[str, Any],
    types: Sequence[Any],
    input_bytes: Sequence[int],
    output_bytes: Sequence[int],
) -> dict[int, Window]:
    """By position among the operands: prefetched scalars, inputs, outputs and then scratch."""
    prefetched = modules.integer(main, "scalar_prefetch")
    params = {}
    if "window_params" in main.attributes:
        params = dict(enumerate(main.attributes["window_params"], start=prefetched))
    windows = {}
    for position, array_bytes in enumerate((*input_bytes, *output_bytes)):
        type_ = types[position]
        if position < prefetched or is_in_hbm(type_) or "semaphore" in str(type_):
            continue
        index_map = None
        if "transform_indices" in params.get(position, ()):
            function = functions[params[position]["transform_indices"].value]
            index_map = read_function(function)
        windows[position] = Window(
            size_bytes=min(bytes_of(type_), array_bytes),
            index_map=index_map,
            is_output=position >= len(input_bytes),
            is_pipelined="synchronous" not in str(params.get(position)),
        )
    return windows


def _vmem_buffers(
    types: Sequence[Any], windows: dict[int, Window], array_bytes: Sequence[int]
) -> tuple[KernelBuffer, ...]:
    buffers = []
    for position, type_ in enumerate(types):
        if not _IN_VMEM.search(str(type_)):
            continue
        copies = 1
        window = windows.get(position)
        if window and window.is_pipelined and window.size_bytes < array_bytes[position]:
            copies = 2
        dtype = dtype_name(str(type_.element_type))
        buffers.append(KernelBuffer(dtype=dtype, shape=tuple(type_.shape), copies=copies))
    return tuple(buffers)
