"""The layers of a decoder-only transformer, which training and decoding share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from byways.programs.models.attention import causal_attention
from byways.programs.models.matmul import matmul
from byways.programs.models.mlp import mlp
from byways.programs.models.model import BATCH, Model, Weights

Attend = Callable[[Array, Array, Array], tuple[Array, Any]]  # (q, k, v) -> (context, anything)

_ROPE_BASE = 10_000


def embed(model: Model, weights: Weights, tokens: Array) -> Array:
    """Turns tokens of [batch, length] into the first layer's input."""
    table = model.gathered("embedding", weights["embedding"])
    return _residual(model, table.at[tokens].get(mode="promise_in_bounds"))


def layer(
    model: Model, x: Array, weights: Weights, positions: Array, attend: Attend
) -> tuple[Array, Any]:
    """Applies one layer, and passes on the second result of `attend`, such as a KV cache.

    `x` is [batch, length, d_model], and `positions` is [batch or 1, length].
    """
    project = partial(_project, model, weights)
    x = checkpoint_name(x, "layer_input")
    normed = _norm(model, x, weights["attention_norm"])
    q, k, v = (_heads(model, project(normed, name)) for name in "qkv")
    q, k = _rotate(q, positions), _rotate(k, positions)
    context, extra = attend(*map(checkpoint_name, (q, k, v), "qkv"))
    context = model.place(context, BATCH, "context", "tp")
    attended = project(context.reshape(*x.shape[:2], -1), "out")
    if model.arch.parallel_block:
        both = attended + mlp(model, normed, project, weights)
        return x + checkpoint_name(_residual(model, both), "mlpwo"), extra
    x += checkpoint_name(_residual(model, attended), "out_proj")
    fed = mlp(model, _norm(model, x, weights["mlp_norm"]), project, weights)
    return x + checkpoint_name(_residual(model, fed), "mlpwo"), extra


def _attend_causally(model: Model, q: Array, k: Array, v: Array) -> tuple[Array, None]:
    return causal_attention(model, q, k, v), None


def run_layers(model: Model, x: Array, layers: Weights, positions: Array) -> Array:
    """Applies stacked `layers` to whole sequences, under the recipe's remat policy."""
    step: Any = partial(layer, model, positions=positions, attend=partial(_attend_causally, model))
    if model.recipe.remat != "none":
        step = jax.checkpoint(
            step, policy=_remat_policy(model), prevent_cse=not model.recipe.scan_layers
        )
    if model.recipe.scan_layers:
        return lax.scan(step, x, layers)[0]
    for weights in zip(*map(jnp.unstack, layers.values()), strict=True):
        x, _ = step(x, dict(zip(layers, weights, strict=True)))
    return x


def apply_layer(model: Model, x: Array, weights: Weights) -> Array:
    """Applies one layer to whole sequences, with no remat. The mesh must have no context axis."""
    positions = jnp.arange(x.shape[1])[None]
    y, _ = layer(model, x, weights, positions, partial(_attend_causally, model))
    return y


def unembedding(model: Model, weights: Weights) -> Array:
    if model.arch.tied_embeddings:
        return model.gathered("embedding", weights["embedding"]).T
    return model.gathered("unembedding", weights["unembedding"])


def logits(model: Model, x: Array, final_norm: Array, matrix: Array) -> Array:
    scores = _norm(model, x, final_norm) @ matrix
    return model.place(scores, BATCH, "context", "tp").astype(jnp.float32)


def _residual(model: Model, x: Array) -> Array:
    """Between matmuls, tensor-parallel devices split d_model. A single token is not worth it."""
    return model.place(x, BATCH, "context", "tp" if x.shape[1] > 1 else None)


def _remat_policy(model: Model) -> Any:
    recipe = model.recipe
    policies = jax.checkpoint_policies
    if recipe.remat == "minimal":
        return policies.save_only_these_names("q", "k", "v", "out_proj", "mlpwi", "mlpwo")
    if recipe.remat == "full":
        return None
    return policies.save_and_offload_only_these_names(
        names_which_can_be_saved=recipe.remat_keep,
        names_which_can_be_offloaded=recipe.remat_offload,
        offload_src="device",
        offload_dst="pinned_host",
    )


def _project(model: Model, weights: Weights, x: Array, name: str) -> Array:
    weight = model.gathered(name, weights[name])
    if (scale := weights.get(f"{name}_scale")) is None:
        return matmul(x, weight, model.recipe.precision)
    return matmul(x, weight.astype(x.dtype), "bf16") * jnp.astype(scale, x.dtype)  # stored in int8


def _norm(model: Model, x: Array, scale: Array) -> Array:
    """RMS norm. Its result is whole on each tensor-parallel device, ready for a matmul."""
    wide = x.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
    sharded = _residual(model, normed.astype(x.dtype) * scale.astype(x.dtype))
    return model.place(sharded, BATCH, "context")


def _heads(model: Model, x: Array) -> Array:
    x = x.reshape(*x.shape[:2], -1, model.arch.head_dim)
    return x if x.shape[2] < model.size("tp") else model.place(x, BATCH, "context", "tp")


def _rotate(x: Array, positions: Array) -> Array:
    """Rotary position embeddings."""
    half = x.shape[3] // 2
    angles = positions[..., None, None] * _ROPE_BASE ** (-jnp.arange(half) / half)
    cos, sin = jnp.cos(angles).astype(x.dtype), jnp.sin(angles).astype(x.dtype)
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=3)
