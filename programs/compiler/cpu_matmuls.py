"""Makes XLA:CPU multiply as precisely as a TPU does, and no more so.

The MXU multiplies bf16 and accumulates in f32. The product of two bf16 numbers is exact in f32, so
an f32 matmul of rounded operands differs from the TPU's only in the order of its sums.
"""

from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from byways.programs.compiler import editing

_BF16_MANTISSA_BITS = 7
_MANTISSA_BITS = {"bf16": _BF16_MANTISSA_BITS, "tf32": 10}  # types that f32 operands are rounded to
_F32_EXPONENT_BITS = 8
# Published, in `jax.lax.Precision`: the passes of bf16 that make an f32 product.
_PASSES = {"DEFAULT": 1, "HIGH": 3, "HIGHEST": 6}


def f32_passes(op: Any) -> int:
    """How many passes a dot or a convolution asks for, if its operands are f32."""
    attributes = op.attributes
    if "algorithm" in attributes:
        return int(stablehlo.DotAlgorithm(attributes["algorithm"]).num_primitive_operations)
    if "composite_attributes" in attributes:
        attributes = attributes["composite_attributes"]
    if "precision_config" not in attributes:
        return 1
    # As text, since StableHLO, CHLO and composites each have their own class for it.
    words = str(attributes["precision_config"]).translate(str.maketrans('<>"', "   ")).split()
    return max((_PASSES[word] for word in words if word in _PASSES), default=1)


def uses_mxu(op: Any) -> bool:
    """An einsum that is only a product, or a sum of products, is left to the vector unit."""
    if op.name != "stablehlo.dot_general":
        return True
    numbers = stablehlo.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
    contracted = len(numbers.lhs_contracting_dimensions)
    shared_rank = contracted + len(numbers.lhs_batching_dimensions)
    return contracted > 0 and any(operand.type.rank > shared_rank for operand in op.operands)


def rewrite_matmul(op: Any, *, tpu_precision: bool) -> None:
    """`op` is a dot or a convolution. An algorithm that it names is always honoured."""
    passes = f32_passes(op)
    mantissa_bits = _BF16_MANTISSA_BITS if tpu_precision and uses_mxu(op) else None
    if "algorithm" in op.attributes:  # XLA:CPU refuses most of them
        algorithm = stablehlo.DotAlgorithm(op.attributes["algorithm"])
        mantissa_bits = _MANTISSA_BITS.get(str(algorithm.lhs_precision_type))
        del op.attributes["algorithm"]
    with ir.InsertionPoint(op):
        if mantissa_bits is not None and passes == _PASSES["DEFAULT"]:
            for index, operand in enumerate(list(op.operands)):
                op.operands[index] = _rounded(operand, mantissa_bits)
        _widen_operands(op)
    if mantissa_bits is not None and passes == _PASSES["HIGH"] and all(map(_is_f32, op.operands)):
        _multiply_in_three_passes(op, mantissa_bits)


def _is_f32(value: Any) -> bool:
    return str(value.type.element_type) in ("f32", "complex<f32>")


def _rounded(value: Any, mantissa_bits: int) -> Any:
    """XLA may remove a pair of conversions, but never a `reduce_precision`."""
    if not _is_f32(value):
        return value
    if isinstance(value.type.element_type, ir.ComplexType):
        real = _rounded(stablehlo.real(value), mantissa_bits)
        return stablehlo.complex(real, _rounded(stablehlo.imag(value), mantissa_bits))
    return stablehlo.reduce_precision(value, _F32_EXPONENT_BITS, mantissa_bits)


def _widen_operands(op: Any) -> None:
    """XLA:CPU has no kernel for some products of narrow floats into f32. Widening is exact."""
    wide = op.result.type.element_type
    if not isinstance(wide, ir.F32Type):
        return
    for index, operand in enumerate(list(op.operands)):
        narrow = operand.type.element_type
        if isinstance(narrow, ir.FloatType) and narrow.width < wide.width:
            type_ = ir.RankedTensorType.get(operand.type.shape, wide)
            op.operands[index] = stablehlo.convert(type_, operand)


def _multiply_in_three_passes(op: Any, mantissa_bits: int) -> None:
    """Each operand is a high part plus a low part. The product of the low parts is left out."""

    def parts(value: Any) -> tuple[Any, Any]:
        high = _rounded(value, mantissa_bits)
        return high, _rounded(stablehlo.subtract(value, high), mantissa_bits)

    def product(lhs: Any, rhs: Any) -> Any:
        copy = op.clone(ir.InsertionPoint(op))
        copy.operands[0] = lhs
        copy.operands[1] = rhs
        return copy.result

    with ir.InsertionPoint(op):
        lhs_high, lhs_low = parts(op.operands[0])
        rhs_high, rhs_low = parts(op.operands[1])
        correction = stablehlo.add(product(lhs_high, rhs_low), product(lhs_low, rhs_high))
        total = stablehlo.add(product(lhs_high, rhs_high), correction)
    editing.replace(op, [total])
