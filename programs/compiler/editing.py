"""Small edits to an MLIR module, which the rewrites share."""

from collections.abc import Callable, Sequence
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import func, stablehlo

from byways.programs.dtypes import dtype_name, numpy_dtype


def replace(op: Any, replacements: Sequence[Any]) -> None:
    for result, replacement in zip(op.results, replacements, strict=True):
        result.replace_all_uses_with(replacement)
    op.erase()


def replace_with_block(op: Any, block: Any) -> None:
    """Puts the operations of one of `op`'s own blocks in its place."""
    *body, terminator = block.operations
    for inner in body:
        inner.move_before(op)
    replace(op, list(terminator.operands))


def replace_with_call(op: Any, name: str, operands: Sequence[Any]) -> None:
    with ir.InsertionPoint(op):
        call = func.CallOp(list(op.results.types), ir.FlatSymbolRefAttr.get(name), list(operands))
    replace(op, list(call.results))


def replace_with_function(
    module: Any,
    op: Any,
    function: Callable[..., Any],
    operands: Sequence[Any],
    platform: str = "tpu",
) -> None:
    """Has a JAX function of `operands` compute `op`'s results, as lowered for `platform`."""
    import jax  # which hosts have loaded, and the controller has not
    from jax._src.interpreters import mlir

    shapes = [jax.ShapeDtypeStruct(value.type.shape, dtype_of(value)) for value in operands]
    traced = jax.jit(function, keep_unused=True).trace(*shapes)
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    name = mlir.merge_mlir_modules(module, function.__name__, ir.Module.parse(text))
    replace_with_call(op, name, operands)


def dtype_of(value: Any) -> Any:
    return numpy_dtype(dtype_name(str(value.type.element_type)))


def zeros(type_: Any) -> Any:
    boolean = ir.RankedTensorType.get(type_.shape, ir.IntegerType.get_signless(1))
    false = stablehlo.constant(ir.DenseElementsAttr.get_splat(boolean, ir.BoolAttr.get(False)))
    return stablehlo.convert(type_, false)
