"""Adapts a module that was lowered for TPUs so that XLA:CPU computes the same values."""

from typing import Any

import jax
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from byways.cluster.errors import UnsupportedError
from byways.programs.compiler import modules
from byways.programs.dtypes import dtype_name, numpy_dtype

# On a host, shards are immutable, row-major and in the one kind of memory that it has.
_PORT_HINTS = ("mhlo.memory_kind", "mhlo.layout_mode", "tf.aliasing_output", "jax.buffer_donor")
_IDENTITIES = ("annotate_device_placement", "LayoutConstraint")

_UNSUPPORTED = {
    "tpu_custom_call": (
        "a Pallas kernel compiled for TPU (tpu_custom_call) cannot run on CPUs; "
        "pass interpret=True to pallas_call, or run with --shapes-only"
    ),
    "ragged_all_to_all": (
        "jax.lax.ragged_all_to_all cannot run on CPUs; "
        "pad to a fixed size and use jax.lax.all_to_all, or run with --shapes-only"
    ),
    "CustomSPMDPartitioning": (
        "custom_partitioning calls back into the client while compiling, which the proxy "
        "protocol cannot do; use jax.shard_map"
    ),
    "InspectSharding": (
        "jax.debug.inspect_array_sharding calls back into the client while compiling, which the "
        "proxy protocol cannot do; return the array and look at its .sharding"
    ),
}


def rewrite_for_cpu(module: Any, *, tpu_precision: bool = False) -> None:
    main = ir.SymbolTable(module.operation)["main"]
    for name in ("arg_attrs", "res_attrs"):
        if ports := modules.port_attributes(main, name, 0):
            kept = [{k: v for k, v in port.items() if k not in _PORT_HINTS} for port in ports]
            modules.set_port_attributes(main, name, kept)
    _replace_token_ports(main)
    for op in modules.all_operations(module):
        if "mhlo.frontend_attributes" in op.attributes and op.name == "func.call":
            del op.attributes["mhlo.frontend_attributes"]  # compute_on("device_host")
        if op.name == "stablehlo.custom_call":
            _rewrite_custom_call(module, op)
        elif op.name == "stablehlo.composite" and op.attributes["name"].value == "chlo.ragged_dot":
            _replace(op, _call(op, op.attributes["decomposition"].value))


def _rewrite_custom_call(module: Any, op: Any) -> None:
    target = op.attributes["call_target_name"].value
    if target in _UNSUPPORTED:
        raise UnsupportedError(_UNSUPPORTED[target])
    if target in _IDENTITIES:
        _replace(op, list(op.operands))
    elif target == "LuDecomposition":
        _replace(op, _generic_lu(module, op))


def _replace(op: Any, replacements: list[Any]) -> None:
    for result, replacement in zip(op.results, replacements, strict=True):
        result.replace_all_uses_with(replacement)
    op.erase()


def _generic_lu(module: Any, op: Any) -> list[Any]:
    """Only the TPU compiler expands this call, so call JAX's own LU in its place."""
    type_ = op.operands[0].type
    operand = jax.ShapeDtypeStruct(type_.shape, numpy_dtype(dtype_name(str(type_.element_type))))
    text = jax.jit(linalg._lu_python).trace(operand).lower(lowering_platforms=("tpu",)).as_text()
    return _call(op, mlir.merge_mlir_modules(module, "lu", ir.Module.parse(text)))


def _call(op: Any, name: str) -> list[Any]:
    with ir.InsertionPoint(op):
        call = func.CallOp(
            list(op.results.types), ir.FlatSymbolRefAttr.get(name), list(op.operands)
        )
    return list(call.results)


def _replace_token_ports(main: Any) -> None:
    """Hosts run programs in order anyway, so a token can be an empty array, as it is in JAX."""
    block = main.regions[0].blocks[0]
    terminator = block.operations[len(block.operations) - 1]
    boolean = ir.RankedTensorType.get((0,), ir.IntegerType.get_signless(1))
    for argument in block.arguments:
        if not isinstance(argument.type, ir.RankedTensorType):
            with ir.InsertionPoint.at_block_begin(block):
                argument.replace_all_uses_with(stablehlo.create_token())
            argument.set_type(boolean)
    for i, result in enumerate(terminator.operands):
        if not isinstance(result.type, ir.RankedTensorType):
            with ir.InsertionPoint(terminator):
                false = ir.DenseElementsAttr.get_splat(boolean, ir.BoolAttr.get(False))
                terminator.operands[i] = stablehlo.constant(false)
    signature = ir.FunctionType.get(
        [argument.type for argument in block.arguments], [r.type for r in terminator.operands]
    )
    main.attributes["function_type"] = ir.TypeAttr.get(signature)
