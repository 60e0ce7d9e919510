"""Matmuls with a weight, in the recipe's precision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

# Each narrow precision's type, and its largest value.
_NARROW: dict[str, tuple[Any, float]] = {"int8": (jnp.int8, 127), "fp8": (jnp.float8_e4m3fn, 448)}


def matmul(x: Array, weight: Array, precision: str, group_sizes: Array | None = None) -> Array:
    """`x @ weight`, batched if `weight` has three dimensions, or ragged given `group_sizes`."""
    if precision not in _NARROW:
        return _product(x, weight, group_sizes, x.dtype)
    result: Array = _narrow_matmul(x, weight, group_sizes, precision)
    return result


def quantize(x: Array, precision: str, axis: int | None = None) -> tuple[Array, Array]:
    """Returns narrow values and their f32 scale, which is shared along `axis` or by them all."""
    dtype, largest = _NARROW[precision]
    peak = jnp.max(jnp.abs(x), axis, keepdims=axis is not None).astype(jnp.float32)
    scale = jnp.where(peak > 0, peak / largest, 1)
    scaled = x.astype(jnp.float32) * (1 / scale)
    if precision == "int8":
        scaled = jnp.round(scaled)
    return scaled.astype(dtype), scale


def _product(x: Array, weight: Array, group_sizes: Array | None, dtype: Any) -> Array:
    if group_sizes is not None:
        return lax.ragged_dot(x, weight, group_sizes, preferred_element_type=dtype)
    pattern = "...k,kn->...n" if weight.ndim == 2 else "e...k,ekn->e...n"
    return jnp.einsum(pattern, x, weight, preferred_element_type=dtype)


def _weight_gradient(
    x: Array, grad: Array, rank: int, group_sizes: Array | None, dtype: Any
) -> Array:
    if group_sizes is not None:
        numbers = lax.RaggedDotDimensionNumbers(
            dot_dimension_numbers=(([0], [0]), ([], [])),
            lhs_ragged_dimensions=[0],
            rhs_group_dimensions=[],
        )
        return lax.ragged_dot_general(x, grad, group_sizes, numbers, preferred_element_type=dtype)
    batch = tuple(range(rank - 2))
    summed = tuple(range(rank - 2, x.ndim - 1))
    return lax.dot_general(
        x, grad, ((summed, summed), (batch, batch)), preferred_element_type=dtype
    )


def _scaled(product: Callable[..., Array], a: Array, b: Array, precision: str) -> Array:
    """`product(a, b)`, computed on their narrow forms."""
    narrow_a, scale_a = quantize(a, precision)
    narrow_b, scale_b = quantize(b, precision)
    # The result is not in 32 bits, so that sums across devices travel at half the size.
    return product(narrow_a, narrow_b, dtype=a.dtype) * (scale_a * scale_b).astype(a.dtype)


@partial(jax.custom_vjp, nondiff_argnums=(3,))
def _narrow_matmul(x: Array, weight: Array, group_sizes: Array | None, precision: str) -> Array:
    return _scaled(partial(_product, group_sizes=group_sizes), x, weight, precision)


def _forward(
    x: Array, weight: Array, group_sizes: Array | None, precision: str
) -> tuple[Array, Any]:
    return _narrow_matmul(x, weight, group_sizes, precision), (x, weight, group_sizes)


def _backward(precision: str, saved: Any, grad: Array) -> tuple[Array, Array, None]:
    """As in MaxText's recipes, both gradients are narrow matmuls too."""
    x, weight, group_sizes = saved
    dx = _scaled(partial(_product, group_sizes=group_sizes), grad, weight.mT, precision)
    outer = partial(_weight_gradient, rank=weight.ndim, group_sizes=group_sizes)
    return dx, _scaled(outer, x, grad, precision), None


_narrow_matmul.defvjp(_forward, _backward)
