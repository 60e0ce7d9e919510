"""Teaches JAX's HLO interpreter the DMAs within one device that real kernels make.

Its own rule refuses a size that the kernel computes, and shifts a copy that runs into the padding
at the end of an array. Here a copy is done as it starts, which is right for any kernel that has no
race, so its semaphore is not needed.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jax._src.pallas.mosaic import primitives
from jax._src.state import discharge, indexing, types, utils
from jax.experimental.pallas import Slice

_is_active = contextvars.ContextVar("is_active", default=False)


@contextlib.contextmanager
def local_copies() -> Iterator[None]:
    """Applies to the kernels that are interpreted within it, which must make no remote copy."""
    _wrap_rules()
    token = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(token)


@cache
def _wrap_rules() -> None:
    rules = getattr(discharge, "_partial_discharge_rules", discharge._discharge_rules)
    for primitive, rule in ((primitives.dma_start_p, _start), (primitives.dma_wait_p, _wait)):
        rules[primitive] = partial(_choose_rule, rules[primitive], rule)


def _choose_rule(
    original: Callable[..., Any], own: Callable[..., Any], *args: Any, **params: Any
) -> Any:
    """What precedes the operands depends on JAX's version. A rule gives their new values."""
    if not _is_active.get():
        return original(*args, **params)
    return own(args[-params["tree"].num_leaves :], params), []


def _wait(operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    return [None] * len(operands)


def _start(operands: Sequence[Any], params: dict[str, Any]) -> list[Any]:
    if params["add"]:
        raise NotImplementedError("a DMA that adds")
    source, target, *_ = params["tree"].unflatten(operands)
    source, source_transforms = primitives._get_ref_and_transforms(source)
    target, target_transforms = primitives._get_ref_and_transforms(target)
    value = source[...]
    for view in _views(source_transforms):
        value = view.read(value)
    written = _write(target[...], list(_views(target_transforms)), value)
    updates: list[Any] = [None] * len(operands)
    if isinstance(jax.typeof(target), types.AbstractRef):  # an outer scope will make it a value
        target[...] = written
    else:
        _, position, *_ = params["tree"].unflatten(range(len(operands)))
        updates[primitives._get_ref(position)] = written
    return updates


@dataclass(frozen=True)
class _Indexed:
    """A view of part of one axis. A slice of computed size is as long as the whole axis."""

    axis: int
    index: Any  # a slice or a scalar

    def read(self, array: Any) -> Any:
        return jnp.take(array, self._positions(array), axis=self.axis, mode="clip")

    def write(self, array: Any, part: Any) -> Any:
        place = (*[slice(None)] * self.axis, self._positions(array))
        return jnp.asarray(array).at[place].set(part, mode="drop")

    def _positions(self, array: Any) -> Any:
        index, length = self.index, array.shape[self.axis]
        if not isinstance(index, Slice):
            return index
        steps = jnp.arange(length if index.is_dynamic_size else index.size)
        return jnp.where(steps < index.size, index.start + steps * index.stride, length)


@dataclass(frozen=True)
class _Reshaped:
    """A view of the same elements in another shape."""

    shape: tuple[int, ...]

    def read(self, array: Any) -> Any:
        return array.reshape(self.shape)

    def write(self, array: Any, part: Any) -> Any:
        return part.reshape(array.shape)


@dataclass(frozen=True)
class _Bitcast:
    """A view of the same bits as another type."""

    dtype: Any

    def read(self, array: Any) -> Any:
        return utils.bitcast(array, self.dtype)

    def write(self, array: Any, part: Any) -> Any:
        return utils.bitcast(part, array.dtype)


_View = _Indexed | _Reshaped | _Bitcast


def _views(transforms: Sequence[Any]) -> Iterator[_View]:
    for transform in transforms:
        if isinstance(transform, indexing.NDIndexer) and not transform.int_indexer_shape:
            yield from _axis_views(transform)
        elif isinstance(transform, types.ReshapeTransform):
            yield _Reshaped(transform.shape)
        elif isinstance(transform, types.BitcastTransform):
            yield _Bitcast(transform.dtype)
        else:
            raise NotImplementedError(f"a DMA through {transform}")


def _axis_views(indexer: Any) -> Iterator[_Indexed]:
    axis = 0
    for index, length in zip(indexer.indices, indexer.shape, strict=True):
        if not _is_whole(index, length):
            yield _Indexed(axis, index)
        if isinstance(index, Slice):  # a scalar removes its axis
            axis += 1


def _is_whole(index: Any, length: Any) -> bool:
    if not isinstance(index, Slice):
        return False
    numbers = (index.start, index.size, index.stride, length)
    return all(isinstance(n, int) for n in numbers) and numbers == (0, length, 1, length)


def _write(array: Any, views: Sequence[_View], value: Any) -> Any:
    if views:
        return views[0].write(array, _write(views[0].read(array), views[1:], value))
    # Where a size is computed, the two sides have different bounds for it.
    padding = [(0, room - size, 0) for room, size in zip(array.shape, value.shape, strict=True)]
    return jax.lax.pad(value, jnp.zeros((), value.dtype), padding)
