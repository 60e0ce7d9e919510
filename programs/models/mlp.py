"""The feed-forward half of a layer: dense, or a mixture of experts."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from byways.programs.models.matmul import matmul
from byways.programs.models.model import BATCH, EXPERT_SHARDS, Model, Weights

Project = Callable[[Array, str], Array]  # multiplies by the weight of that name


def mlp(model: Model, x: Array, project: Project, weights: Weights) -> Array:
    """Applies the MLP, or the chosen experts, to `x` of [batch, length, d_model]."""
    if not model.arch.experts:
        return _feed_forward(model, x, project)
    scores, chosen = lax.top_k(project(x, "router"), model.arch.experts_per_token)
    shares = jax.nn.softmax(scores.astype(jnp.float32)).astype(x.dtype)
    if model.arch.capacity_factor is not None:
        return _dropping(model, x, chosen, shares, project)
    experts: Weights = {
        n: weights[n].astype(x.dtype) for n in ("gate", "up", "down") if n in weights
    }
    tokens = model.spec(BATCH, "context")
    result: Array = jax.shard_map(
        partial(_dropless, model),
        mesh=model.mesh,
        in_specs=(tokens, tokens, tokens, {name: model.weight_spec(name) for name in experts}),
        out_specs=model.spec(BATCH, "context", "tp"),
        check_vma=False,
    )(x, chosen, shares, experts)
    return result


def _feed_forward(model: Model, x: Array, project: Project) -> Array:
    up = checkpoint_name(project(x, "up"), "mlpwi")
    if model.arch.mlp_gated:
        return project(jax.nn.silu(checkpoint_name(project(x, "gate"), "mlpwi")) * up, "down")
    return project(jax.nn.relu(up), "down")


def _dropping(model: Model, x: Array, chosen: Array, shares: Array, project: Project) -> Array:
    """Each expert takes a fixed number of each sequence's tokens, which matmuls pick out."""
    arch = model.arch
    batch, length, picks = chosen.shape
    capacity = math.ceil(length * picks / arch.experts * (arch.capacity_factor or 1))
    picked = jax.nn.one_hot(chosen, arch.experts, dtype=jnp.int32)
    queue = jnp.cumsum(picked.reshape(batch, -1, arch.experts), axis=1).reshape(picked.shape)
    slots = jax.nn.one_hot((queue * picked).sum(axis=2) - 1, capacity, dtype=x.dtype)
    by_expert = "expert", ("dp", "fsdp")
    inputs = model.place(jnp.einsum("bsec,bsd->ebcd", slots, x), None, BATCH)
    outputs = _feed_forward(model, model.place(inputs, *by_expert), project)
    outputs = model.place(model.place(outputs, *by_expert, None, "tp"), None, BATCH, None, "tp")
    weighted = slots * (shares[..., None] * picked.astype(x.dtype)).sum(axis=2)[..., None]
    return jnp.einsum("bsec,ebcd->bsd", weighted, outputs)


def _dropless(model: Model, x: Array, chosen: Array, shares: Array, weights: Weights) -> Array:
    """Runs one device's tokens through their experts, sorted by expert for ragged matmuls."""
    if (axes := model.spec(EXPERT_SHARDS)[0]) is not None:
        weights = {
            name: lax.all_gather(weight, axes, axis=2 if name == "down" else 1, tiled=True)
            for name, weight in weights.items()
        }
    order = jnp.argsort(chosen.reshape(-1))
    back = jnp.argsort(order)
    sizes = jax.nn.one_hot(chosen.reshape(-1), model.arch.experts, dtype=jnp.int32).sum(axis=0)
    rows = _permute(jnp.repeat(x.reshape(-1, x.shape[2]), chosen.shape[2], axis=0), order, back)
    if model.size("expert") > 1:
        rows = _on_other_devices(model, rows, chosen.reshape(-1)[order], sizes, weights)
    else:
        rows = _feed_forward(model, rows, partial(_project, model, weights, sizes))
    rows = _permute(rows, back, order).reshape(*chosen.shape, -1)
    mixed = jnp.sum(rows * shares[..., None], axis=2)
    if model.size("tp") > 1:
        mixed = lax.psum_scatter(mixed, "tp", scatter_dimension=2, tiled=True)
    return mixed


def _on_other_devices(
    model: Model, rows: Array, experts: Array, sizes: Array, weights: Weights
) -> Array:
    """Sends each expert its fair share of `rows`, so only balanced routing drops none."""
    capacity = math.ceil(len(rows) / len(sizes))
    starts = jnp.cumsum(sizes) - sizes
    slots = rows[jnp.minimum(starts[:, None] + jnp.arange(capacity), len(rows) - 1)]
    slots = lax.all_to_all(slots, "expert", split_axis=0, concat_axis=1, tiled=True)
    slots = _feed_forward(model, slots, partial(_project, model, weights, None))
    slots = lax.all_to_all(slots, "expert", split_axis=1, concat_axis=0, tiled=True)
    ranks = jnp.arange(len(rows)) - starts[experts]
    return jnp.asarray(slots).at[experts, ranks].get(mode="fill", fill_value=0)


def _project(model: Model, weights: Weights, sizes: Array | None, x: Array, name: str) -> Array:
    return matmul(x, weights[name], model.recipe.precision, sizes)


@jax.custom_vjp
def _permute(rows: Array, order: Array, inverse: Array) -> Array:
    """Its gradient is a gather too, where JAX's own would be a slow scatter."""
    return rows.at[order].get(mode="promise_in_bounds")


def _permute_back(orders: Any, grad: Array) -> tuple[Array, None, None]:
    order, inverse = orders
    return _permute(grad, inverse, order), None, None


_permute.defvjp(lambda rows, *orders: (_permute(rows, *orders), orders), _permute_back)
