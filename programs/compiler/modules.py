"""Loads StableHLO modules, and has Shardy make their communication explicit.

It needs only jaxlib, so that the controller starts without loading JAX.
"""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from functools import cache
from typing import Any

from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, mpmd, sdy, stablehlo

from byways.programs.compiler import locations
from byways.programs.cost.ir import Axis, Sharding

_SHARDY_PASSES = (
    "builtin.module(symbol-dce,sdy-propagation-pipeline,"
    "func.func(sdy-insert-explicit-reshards{enable-full-version=true}),"
    "func.func(sdy-reshard-to-collectives))"
)


def new_context() -> Any:
    """With the dialects that JAX gives its own."""
    context = ir.Context(thread_pool=_thread_pool())
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context.append_dialect_registry(registry)
    context.load_all_available_dialects()
    for dialect in (sdy, mpmd, chlo, stablehlo):
        dialect.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    return context


@cache
def _thread_pool() -> Any:
    return ir.ThreadPool()


@contextlib.contextmanager
def open_module(code: bytes) -> Iterator[Any]:
    """Parses a portable artifact or MLIR bytecode, in a context of its own."""
    with new_context() as context, ir.Location.unknown():
        module = _jax.mlir.deserialize_portable_artifact(code, context)
        yield ir.Module.parse(module) if isinstance(module, str | bytes) else module


def to_bytecode(module: Any) -> bytes:
    output = io.BytesIO()
    module.operation.write_bytecode(file=output)
    return output.getvalue()


def fingerprint(code: bytes) -> bytes:
    """The same for two programs that differ only in their names for operations and source lines."""
    with open_module(code) as module:
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)").run(module.operation)
        return hashlib.sha256(to_bytecode(module)).digest()


def partition(module: Any) -> str | None:
    """Gives every value a sharding and spells out the collectives. Returns any reason why not."""
    if not any(op.operation.name == "sdy.mesh" for op in module.body.operations):
        unpartitioned = integer(module.operation, "mhlo.num_partitions", 1) > 1
        unpartitioned = unpartitioned and "devices=[" in str(module)
        return "jax_use_shardy_partitioner is off" if unpartitioned else None
    inline_calls(module)
    try:
        passmanager.PassManager.parse(_SHARDY_PASSES).run(module.operation)
    except ir.MLIRError as error:
        return f"Shardy failed: {str(error)[:200]}"
    return None


def remove_unused_functions(module: Any) -> None:
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(module.operation)


def inline_calls(module: Any) -> None:
    _inline_calls(ir.SymbolTable(module.operation), "main", set())


def _inline_calls(symbols: Any, name: str, done: set[str]) -> None:
    """In jaxlib 0.10, shardings do not reach every callee, whose arguments are then gathered."""
    done.add(name)
    for call in [op for op in all_operations(symbols[name]) if op.name == "func.call"]:
        if (callee := call.attributes["callee"].value) not in done:
            _inline_calls(symbols, callee, done)
        copy = symbols[callee].operation.clone(ir.InsertionPoint(call))
        block = copy.regions[0].blocks[0]
        locations.move_within(copy, call)
        for argument, operand in zip(block.arguments, call.operands, strict=True):
            argument.replace_all_uses_with(operand)
        *body, terminator = block.operations
        for op in body:
            op.move_before(call)
        for result, value in zip(call.results, terminator.operands, strict=True):
            result.replace_all_uses_with(value)
        call.erase()
        copy.erase()


def all_operations(root: Any) -> list[Any]:
    """The operations at and below `root`, outer ones first."""
    found = []

    def visit(op: Any) -> Any:
        found.append(op)
        return ir.WalkResult.ADVANCE

    root.operation.walk(visit, ir.WalkOrder.PRE_ORDER)
    return found


def integer(op: Any, name: str, default: int = 0) -> int:
    return int(op.attributes[name].value) if name in op.attributes else default


def backend_config_name(custom_call: Any) -> str:
    """A dictionary of settings has either name, depending on the call's API version."""
    is_legacy = "mhlo.backend_config" in custom_call.attributes
    return "mhlo.backend_config" if is_legacy else "backend_config"


def is_complex_constant(op: Any) -> bool:
    """MLIR's bindings raise on any look at the value of one."""
    return op.name.endswith(".constant") and isinstance(op.result.type.element_type, ir.ComplexType)


def port_attributes(function: Any, name: str, count: int) -> list[dict[str, Any]]:
    """The attributes of each argument (`arg_attrs`) or result (`res_attrs`) of a function."""
    if name not in function.attributes:
        return [{} for _ in range(count)]
    return [{named.name: named.attr for named in port} for port in function.attributes[name]]


def set_port_attributes(function: Any, name: str, ports: list[dict[str, Any]]) -> None:
    function.attributes[name] = ir.ArrayAttr.get([ir.DictAttr.get(port) for port in ports])


def result_shardings(op: Any) -> list[Any]:
    """The Shardy attribute of each of `op`'s results; None means replicated."""
    attributes = op.attributes
    if "out_sharding" in attributes:
        return [attributes["out_sharding"]]
    for name in ("sdy.sharding", "out_shardings"):
        if name in attributes:
            return list(sdy.TensorShardingPerValueAttr(attributes[name]).shardings)
    return [None] * len(op.results)


class Meshes:
    """Turns Shardy's named axes into strides and sizes."""

    def __init__(self, module: Any) -> None:
        self._meshes = {
            op.attributes["sym_name"].value: op.attributes["mesh"]
            for op in module.body.operations
            if op.operation.name == "sdy.mesh"
        }
        self._shardings: dict[Any, Sharding] = {}

    @property
    def count(self) -> int:
        return sum(bool(self.axes(mesh)) for mesh in self._meshes.values())

    @property
    def reorder_devices(self) -> bool:
        return any(len(sdy.MeshAttr(mesh).device_ids) for mesh in self._meshes.values())

    def axes(self, mesh_or_ref: Any) -> dict[str, Axis]:
        if isinstance(mesh_or_ref, ir.FlatSymbolRefAttr):
            mesh_or_ref = self._meshes[mesh_or_ref.value]
        axes, stride = {}, 1
        for axis in map(sdy.MeshAxisAttr, reversed(sdy.MeshAttr(mesh_or_ref).axes)):
            axes[axis.name] = Axis(stride, axis.size)
            stride *= axis.size
        return axes

    def sharding(self, attribute: Any, rank: int) -> Sharding:
        if attribute is None:
            return ((),) * rank
        if attribute not in self._shardings:
            self._shardings[attribute] = self._convert(sdy.TensorShardingAttr(attribute))
        return self._shardings[attribute] or ((),) * rank

    def _convert(self, sharding: Any) -> Sharding:
        axes = self.axes(sharding.mesh_or_ref)
        dimensions = []
        for dimension in map(sdy.DimensionShardingAttr, sharding.dimension_shardings):
            parts = []
            for ref in map(sdy.AxisRefAttr, dimension.axes):
                axis = axes[ref.name]
                if ref.sub_axis_info is not None:
                    info = sdy.SubAxisInfoAttr(ref.sub_axis_info)
                    axis = sub_axis(axis, info.pre_size, info.size)
                parts.append(axis)
            dimensions.append(tuple(axis for axis in parts if axis.size > 1))
        return tuple(dimensions)


def sub_axis(axis: Axis, pre_size: int, size: int) -> Axis:
    return Axis(axis.stride * axis.size // (pre_size * size), size)
