"""`ragged_dot`, which XLA:CPU lacks, as JAX lowers it for the CPU backend.

StableHLO has a decomposition too, but its sums round differently on some processors.
"""

from typing import Any

from jax import Array, lax

from byways.programs.compiler import editing


def is_ragged_dot(op: Any) -> bool:
    return bool(
        op.name == "stablehlo.composite" and op.attributes["name"].value == "chlo.ragged_dot"
    )


def rewrite_ragged_dot(module: Any, op: Any) -> None:
    """It leaves a plain dot, in a new function of `module`."""
    attributes = op.attributes["composite_attributes"]
    lhs_batch, rhs_batch, lhs_contracting, rhs_contracting, lhs_ragged, rhs_group = (
        tuple(map(int, dimensions)) for dimensions in attributes["ragged_dot_dimension_numbers"]
    )
    numbers = lax.RaggedDotDimensionNumbers(
        dot_dimension_numbers=((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch)),
        lhs_ragged_dimensions=lhs_ragged,
        rhs_group_dimensions=rhs_group,
    )
    lhs_precision, rhs_precision = (
        lax.Precision[name.value] for name in attributes["precision_config"]
    )

    def ragged_dot(lhs: Array, rhs: Array, group_sizes: Array) -> Array:
        return lax.ragged_dot_general(
            lhs,
            rhs,
            group_sizes,
            numbers,
            precision=(lhs_precision, rhs_precision),
            preferred_element_type=editing.dtype_of(op.result),
        )

    editing.replace_with_function(module, op, ragged_dot, op.operands, platform="cpu")
