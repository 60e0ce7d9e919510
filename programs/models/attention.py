"""Causal attention. Queries are [batch, length, heads, head_dim]; keys may have fewer heads.

With a context axis of size C, device c holds positions c, c + C, c + 2C and so on. Every device
then has the same share of the causal triangle.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata

from byways.cluster.chips import LANES
from byways.programs.cost.kinds import HAND_SCHEDULED
from byways.programs.models.model import BATCH, Model

_BLOCK = 1024  # of queries and of keys, so that a block of scores fits in VMEM
MASKED = -1e30  # the score of a key that a query may not see


def stripe(x: Array, stripes: int) -> Array:
    """Reorders dimension 1 so that cutting it into equal parts gives each part its stripe."""
    parts = x.reshape(x.shape[0], -1, stripes, *x.shape[2:])
    return parts.swapaxes(1, 2).reshape(x.shape) if stripes > 1 else x


def _dense(q: Array, k: Array, v: Array, visible: Array) -> Array:
    """`visible` is [batch or 1, queries, keys]."""
    grouped = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3])
    scores = jnp.einsum("bqhgd,bkhd->bhgqk", grouped, k) * q.shape[3] ** -0.5
    scores = jnp.where(visible[:, None, None], scores.astype(jnp.float32), MASKED)
    weights = jax.nn.softmax(scores).astype(v.dtype)
    return jnp.einsum("bhgqk,bkhd->bqhgd", weights, v).reshape(q.shape)


def causal_attention(model: Model, q: Array, k: Array, v: Array) -> Array:
    """Attention over whole sequences, on each device's own heads and queries."""
    stripes = model.size("context")
    spec = model.spec(BATCH, "context", "tp")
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
        q_rows, k_rows, v_rows = (
            x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (q, k, v)
        )
        # The padding lies after every real position, so the causal mask hides it.
        padded = map(_in_whole_blocks, (q_rows * q.shape[3] ** -0.5, k_rows, v_rows))
        out = _blockwise(*padded, jnp.int32(offset), stripes)[:, : q.shape[1]]
        return out.reshape(len(q), -1, *out.shape[1:]).swapaxes(1, 2)

    attend = jax.shard_map(local, mesh=model.mesh, in_specs=spec, out_specs=spec, check_vma=False)
    result: Array = attend(q, k, v)
    return result


class _Block(NamedTuple):
    """Some consecutive positions of one head, in an array of [batch x heads, length, ...]."""

    head: Array
    start: Array
    size: int

    def read(self, x: Array) -> Array:
        corner = (self.head, self.start, 0)[: x.ndim]
        shape = (1, self.size, *x.shape[2:])
        return lax.dynamic_slice(x, corner, shape, allow_negative_indices=False)[0]

    def write(self, x: Array, values: Array) -> Array:
        corner = (self.head, self.start, 0)[: x.ndim]
        return lax.dynamic_update_slice(x, values[None], corner, allow_negative_indices=False)


class _CausalGrid:
    """The pairs of a block of queries and a block of keys that the causal mask leaves."""

    def __init__(self, q: Array, k: Array, offset: Array, stripes: int) -> None:
        self._offset = offset
        self._stripes = stripes
        self._heads = len(q)
        self._heads_per_kv_head = len(q) // len(k)
        self._query_size = _block_size(q.shape[1])
        self._key_size = _block_size(k.shape[1])
        starts = np.mgrid[: q.shape[1] : self._query_size, : k.shape[1] : self._key_size]
        query_starts, key_starts = starts
        visible = key_starts < (query_starts + self._query_size) * stripes
        self._starts = starts[:, visible].astype(np.int32)

    def loop(self, visit: Callable[[Any, _Block, _Block], Any], state: Any) -> Any:
        """Passes `state` through `visit(state, queries, keys)` for each pair."""
        per_head = self._starts.shape[1]

        def step(carry: Any) -> Any:
            i, state = carry
            head = lax.div(i, per_head)
            starts = jnp.asarray(self._starts)[:, lax.rem(i, per_head)]
            keys = _Block(lax.div(head, self._heads_per_kv_head), starts[1], self._key_size)
            with set_xla_metadata(**{HAND_SCHEDULED: True}):  # it stands for a Pallas kernel
                return i + 1, visit(state, _Block(head, starts[0], self._query_size), keys)

        # Not a scan, out of which JAX would hoist every block's mask and keep them all.
        pairs = self._heads * per_head
        _, state = lax.while_loop(lambda carry: carry[0] < pairs, step, (jnp.int32(0), state))
        return state

    def scores(self, q: Array, k: Array, queries: _Block, keys: _Block) -> Array:
        """The masked scores of one pair, whose values are `q` and `k`."""
        positions = (queries.start + jnp.arange(len(q))) * self._stripes + self._offset
        visible = positions[:, None] >= keys.start + jnp.arange(len(k))
        return jnp.where(visible, _dot(q, k.T), MASKED)


def _block_size(length: int) -> int:
    """As few blocks as can hold `length`, each a whole number of lanes wide."""
    if length <= _BLOCK:
        return length
    return math.ceil(length / math.ceil(length / _BLOCK) / LANES) * LANES


def _in_whole_blocks(rows: Array) -> Array:
    missing = -rows.shape[1] % _block_size(rows.shape[1])
    return jnp.pad(rows, ((0, 0), (0, missing), (0, 0))) if missing else rows


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a.astype(b.dtype), b, preferred_element_type=jnp.float32)


@partial(jax.custom_vjp, nondiff_argnums=(4,))
def _blockwise(q: Array, k: Array, v: Array, offset: Array, stripes: int) -> Array:
    """FlashAttention: a running softmax over blocks, whose scores the backward pass recomputes."""
    return _forward(q, k, v, offset, stripes)[0]


def _forward(q: Array, k: Array, v: Array, offset: Array, stripes: int) -> tuple[Array, Any]:
    grid = _CausalGrid(q, k, offset, stripes)

    def visit(state: Any, queries: _Block, keys: _Block) -> Any:
        out, log_sum = (queries.read(x) for x in state)
        scores = grid.scores(queries.read(q), keys.read(k), queries, keys)
        peak = jnp.maximum(log_sum, scores.max(axis=1))
        weights = jnp.exp(scores - peak[:, None])
        earlier = jnp.exp(log_sum - peak)
        total = earlier + weights.sum(axis=1)
        out = (earlier[:, None] * out + _dot(weights, keys.read(v))) * (1 / total)[:, None]
        outs, log_sums = state
        return queries.write(outs, out.astype(q.dtype)), queries.write(
            log_sums, peak + jnp.log(total)
        )

    state = grid.loop(visit, (jnp.zeros_like(q), jnp.full(q.shape[:2], MASKED, jnp.float32)))
    out, log_sum = (checkpoint_name(x, "context") for x in state)
    return out, (q, k, v, offset, out, log_sum)


def _backward(stripes: int, saved: Any, grad: Array) -> Any:
    q, k, v, offset, out, log_sum = saved
    grid = _CausalGrid(q, k, offset, stripes)
    mean = jnp.sum(out.astype(jnp.float32) * grad, axis=2)

    def visit(state: Any, queries: _Block, keys: _Block) -> Any:
        qs, grads = queries.read(q), queries.read(grad)
        ks, vs = keys.read(k), keys.read(v)
        weights = jnp.exp(grid.scores(qs, ks, queries, keys) - queries.read(log_sum)[:, None])
        score_grads = (weights * (_dot(grads, vs.T) - queries.read(mean)[:, None])).astype(q.dtype)
        parts = _dot(score_grads, ks), _dot(score_grads.T, qs), _dot(weights.T, grads)  # dq, dk, dv
        return tuple(
            block.write(total, (block.read(total) + part).astype(total.dtype))
            for total, block, part in zip(state, (queries, keys, keys), parts, strict=True)
        )

    return *grid.loop(visit, tuple(map(jnp.zeros_like, (q, k, v)))), None


_blockwise.defvjp(_forward, _backward)
