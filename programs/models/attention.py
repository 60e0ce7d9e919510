"""Causal attention. Queries are [batch, length, heads, head_dim]; keys may have fewer heads.

With a context axis of size C, device c holds positions c, c + C, c + 2C and so on. Every device
then has the same share of the causal triangle.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from byways.programs.models.model import BATCH, Model

_BLOCK = 1024  # of queries and of keys, so that a block of scores fits in VMEM
_MASKED = -1e30


def stripe(x: Array, stripes: int) -> Array:
    """Reorders dimension 1 so that cutting it into equal parts gives each part its stripe."""
    parts = x.reshape(x.shape[0], -1, stripes, *x.shape[2:])
    return parts.swapaxes(1, 2).reshape(x.shape) if stripes > 1 else x


def _dense(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """`visible` is [batch or 1, queries, keys]."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k) * q.shape[3] ** -0.5
    scores = jnp.where(visible[:, None, None], scores.astype(jnp.float32), _MASKED)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)


def causal_attention(model: Model, q: Array, k: Array, v: Array) -> Array:
    stripes, spec = model.size("context"), model.spec(BATCH, "context", "tp")
    if (copies := model.size("tp") // k.shape[2]) > 1:  # so that each device has a head
        k, v = (jnp.repeat(x, copies, axis=2) for x in (k, v))

    def local(q: Array, k: Array, v: Array) -> Array:
        offset: Any = 0
        if stripes > 1:
            offset = lax.axis_index("context")
            k, v = (
                lax.all_gather(x, "context", axis=2).reshape(len(x), -1, *x.shape[2:])
                for x in (k, v)
            )
        if model.recipe.attention == "dense":
            positions = jnp.arange(q.shape[1]) * stripes + offset
            out = _dense(q, k, v, (positions[:, None] >= jnp.arange(k.shape[1]))[None])
            return checkpoint_name(out, "context")  # type: ignore[no-any-return]
        rows = [x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (q, k, v)]
        out = _blockwise(rows[0] * q.shape[3] ** -0.5, *rows[1:], jnp.int32(offset), stripes)
        return out.reshape(len(q), -1, *out.shape[1:]).swapaxes(1, 2)

    attend = jax.shard_map(local, mesh=model.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    result: Array = attend(q, k, v)
    return result


class _Blocks:
    """The blocks of scores that the mask leaves, in arrays of [batch x heads, length, head_dim]."""

    def __init__(self, q: Array, k: Array, offset: Array, stripes: int) -> None:
        self._offset, self._stripes, self._group = offset, stripes, len(q) // len(k)
        self._queries, self._keys = (
            n if n <= _BLOCK else math.gcd(n, _BLOCK) for n in (q.shape[1], k.shape[1])
        )
        starts = np.mgrid[: q.shape[1] : self._queries, : k.shape[1] : self._keys].reshape(2, -1)
        self._starts = starts[:, starts[1] < (starts[0] + self._queries) * stripes].astype(np.int32)
        self._heads = len(q)

    def loop(self, visit: Any, state: Any) -> Any:
        """Calls `visit(state, where the queries are, where the keys are)` for each block."""
        per_head = self._starts.shape[1]

        def step(carry: Any) -> Any:
            i, state = carry
            head, starts = lax.div(i, per_head), jnp.asarray(self._starts)[:, lax.rem(i, per_head)]
            keys = (lax.div(head, self._group), starts[1], self._keys)
            return i + 1, visit(state, (head, starts[0], self._queries), keys)

        # Not a scan, out of which JAX would hoist every block's mask and keep them all.
        return lax.while_loop(lambda c: c[0] < self._heads * per_head, step, (jnp.int32(0), state))[
            1
        ]

    def scores(self, q: Array, k: Array, queries: Any, keys: Any) -> Array:
        positions = (queries[1] + jnp.arange(len(q))) * self._stripes + self._offset
        visible = positions[:, None] >= keys[1] + jnp.arange(len(k))
        return jnp.where(visible, _dot(q, k.T), _MASKED)


def _get(x: Array, where: Any) -> Array:
    head, start, size = where
    corner = (head, start, 0)[: x.ndim]
    return lax.dynamic_slice(x, corner, (1, size, *x.shape[2:]), allow_negative_indices=False)[0]


def _set(x: Array, where: Any, block: Array) -> Array:
    corner = (*where[:2], 0)[: x.ndim]
    return lax.dynamic_update_slice(x, block[None], corner, allow_negative_indices=False)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blockwise(q: Array, k: Array, v: Array, offset: Array, stripes: int) -> Array:
    """FlashAttention: a running softmax over blocks, whose scores the backward pass recomputes."""
    return _forward(q, k, v, offset, stripes)[0]


def _forward(q: Array, k: Array, v: Array, offset: Array, stripes: int) -> tuple[Array, Any]:
    blocks = _Blocks(q, k, offset, stripes)

    def visit(state: Any, queries: Any, keys: Any) -> Any:
        out, log_sum = (_get(x, queries) for x in state)
        scores = blocks.scores(_get(q, queries), _get(k, keys), queries, keys)
        peak = jnp.maximum(log_sum, scores.max(axis=1))
        weights, earlier = jnp.exp(scores - peak[:, None]), jnp.exp(log_sum - peak)
        total = earlier + weights.sum(axis=1)
        out = (earlier[:, None] * out + _dot(weights, _get(v, keys))) * (1 / total)[:, None]
        return _set(state[0], queries, out.astype(q.dtype)), _set(
            state[1], queries, peak + jnp.log(total)
        )

    state = blocks.loop(visit, (jnp.zeros_like(q), jnp.full(q.shape[:2], _MASKED, jnp.float32)))
    out, log_sum = (checkpoint_name(x, "context") for x in state)
    return out, (q, k, v, offset, out, log_sum)


def _backward(stripes: int, saved: Any, grad: Array) -> Any:
    q, k, v, offset, out, log_sum = saved
    blocks = _Blocks(q, k, offset, stripes)
    mean = jnp.sum(out.astype(jnp.float32) * grad, axis=2)

    def visit(state: Any, queries: Any, keys: Any) -> Any:
        qs, grads, ks, vs = _get(q, queries), _get(grad, queries), _get(k, keys), _get(v, keys)
        weights = jnp.exp(blocks.scores(qs, ks, queries, keys) - _get(log_sum, queries)[:, None])
        scores = (weights * (_dot(grads, vs.T) - _get(mean, queries)[:, None])).astype(q.dtype)
        parts = _dot(scores, ks), _dot(scores.T, qs), _dot(weights.T, grads)
        return tuple(
            _set(total, where, (_get(total, where) + part).astype(total.dtype))
            for total, where, part in zip(state, (queries, keys, keys), parts, strict=True)
        )

    return *blocks.loop(visit, tuple(map(jnp.zeros_like, (q, k, v)))), None


_blockwise.defvjp(_forward, _backward)
