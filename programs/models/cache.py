"""The KV cache.

Each row holds one head of one sequence. Tensor parallelism cuts the rows, so where there are more
devices than heads, the devices that share a head split the batch.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from byways.programs.models.attention import MASKED
from byways.programs.models.matmul import quantize
from byways.programs.models.model import BATCH, Model


class Entries(NamedTuple):
    """The cached keys, or the cached values. With int8 weights, these are int8 too."""

    data: Array  # [layers, batch shards, rows, capacity, head_dim]
    scale: Array | None  # for int8; without the last dimension


Cache = tuple[Entries, Entries]  # keys and values


def cache_heads(model: Model, batch: int) -> int:
    """Heads are repeated only if the batch is too small to split."""
    tp = model.size("tp")
    batch_splits = math.gcd(tp, batch // model.size(*BATCH))
    return math.lcm(model.arch.kv_heads, tp // batch_splits)


def cache_shapes(model: Model, batch: int, capacity: int) -> Any:
    shards = model.size(*BATCH)
    shape = (model.arch.layers, shards, cache_heads(model, batch) * batch // shards, capacity)
    narrow = model.recipe.weight_dtype == "int8"
    sharding = model.sharding(None, BATCH, "tp")
    dtype = jnp.int8 if narrow else model.dtype
    data: Any = jax.ShapeDtypeStruct((*shape, model.arch.head_dim), dtype, sharding=sharding)
    scale: Any = jax.ShapeDtypeStruct(shape, model.dtype, sharding=sharding)
    keys = values = Entries(data, scale if narrow else None)
    return keys, values


def entries(model: Model, x: Array) -> Entries:
    """One layer's entries for keys or values of [batch, length, kv_heads, head_dim]."""
    heads = cache_heads(model, len(x))
    rows = _to_rows(model, jnp.repeat(x, heads // x.shape[2], axis=2), heads)[:, :, :, 0]
    if model.recipe.weight_dtype != "int8":
        return Entries(rows, None)
    data, scale = quantize(rows, "int8", axis=3)
    return Entries(data, scale[..., 0].astype(x.dtype))


def attend(
    model: Model, cache: Cache, layer: Array, position: Array, q: Array, k: Array, v: Array
) -> tuple[Array, Cache]:
    """Stores one token's keys and values at `position`, and attends to all up to there."""

    def store(old: Array, new: Array) -> Array:
        return lax.dynamic_update_slice(old, new[None], (layer, 0, 0, position, 0)[: old.ndim])

    cache = jax.tree.map(store, cache, (entries(model, k), entries(model, v)))
    keys, values = jax.tree.map(lambda stack: stack[layer], cache)
    heads = cache_heads(model, len(q))
    queries = _to_rows(model, q, heads)[:, :, 0] * q.shape[3] ** -0.5
    scores = jnp.einsum("srgd,srkd->srgk", queries, keys.data.astype(q.dtype))
    if keys.scale is not None:
        scores *= keys.scale[:, :, None]
    visible = jnp.arange(scores.shape[3]) <= position
    scores = jnp.where(visible, scores.astype(jnp.float32), MASKED)
    weights = jax.nn.softmax(scores).astype(q.dtype)
    if values.scale is not None:
        weights *= values.scale[:, :, None]
    rows = jnp.einsum("srgk,srkd->srgd", weights, values.data.astype(q.dtype))
    rows = model.place(rows, BATCH, "tp")
    by_head = rows.reshape(len(rows), heads, -1, *rows.shape[2:])
    return by_head.swapaxes(1, 2).reshape(q.shape), cache


def _to_rows(model: Model, x: Array, heads: int) -> Array:
    """[batch, length, heads x group, head_dim] to [batch shards, rows, length, group, head_dim]."""
    shards = model.size(*BATCH)
    _, length, _, width = x.shape
    split = x.reshape(shards, -1, length, heads, x.shape[2] // heads, width)
    rows = jnp.moveaxis(split, 3, 1).reshape(shards, -1, length, *split.shape[4:])
    return model.place(rows, BATCH, "tp")
