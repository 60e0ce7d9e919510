"""Prefill and decode with a KV cache. The mesh must have no context axis."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from byways.programs.models import cache as kv
from byways.programs.models import transformer
from byways.programs.models.attention import causal_attention
from byways.programs.models.cache import Cache
from byways.programs.models.model import BATCH, Model, Weights


def prefill(model: Model, weights: Weights, prompts: Array, capacity: int) -> tuple[Array, Cache]:
    """Returns the logits for the token after each prompt, and a cache of `capacity` positions."""

    def attend(q: Array, k: Array, v: Array) -> tuple[Array, Cache]:
        room = ((0, 0), (0, capacity - k.shape[1]), (0, 0), (0, 0))
        keys, values = (kv.entries(model, jnp.pad(x, room)) for x in (k, v))
        return causal_attention(model, q, k, v), (keys, values)

    positions = jnp.arange(prompts.shape[1])[None]
    step = partial(transformer.layer, model, positions=positions, attend=attend)
    x, cache = lax.scan(step, transformer.embed(model, weights, prompts), weights["layers"])
    return _last_logits(model, weights, x), cache


def decode(
    model: Model, weights: Weights, cache: Cache, tokens: Array, position: Array
) -> tuple[Array, Cache]:
    """Takes each sequence's token at `position`, and returns the logits for the next."""

    def step(carry: tuple[Array, Cache], scanned: Any) -> tuple[tuple[Array, Cache], None]:
        attend = partial(kv.attend, model, carry[1], scanned[0], position)
        return transformer.layer(model, carry[0], scanned[1], position[None, None], attend), None

    start = transformer.embed(model, weights, tokens[:, None]), cache
    (x, cache), _ = lax.scan(step, start, (jnp.arange(model.arch.layers), weights["layers"]))
    return _last_logits(model, weights, x), cache


def sample(
    model: Model, weights: Weights, key: Array, prompts: Array, length: int
) -> tuple[Array, Array]:
    """Draws `length` tokens after each prompt. Returns them and their log-likelihoods."""

    def draw(logits: Array, position: Any) -> tuple[Array, Array]:
        tokens = jax.random.categorical(jax.random.fold_in(key, position), logits)
        picked = jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, logits.shape[1])
        return tokens, picked.sum(axis=1)

    def step(carry: tuple[Array, Cache], position: Array) -> Any:
        logits, cache = decode(model, weights, carry[1], carry[0], position)
        drawn = draw(logits, position + 1)
        return (drawn[0], cache), drawn

    start = prompts.shape[1]
    logits, cache = prefill(model, weights, prompts, start + length)
    first = draw(logits, start)
    _, rest = lax.scan(step, (first[0], cache), jnp.arange(start, start + length - 1))
    tokens, likelihoods = (jnp.vstack([a, b]).T for a, b in zip(first, rest, strict=True))
    return model.place(tokens, BATCH), model.place(likelihoods, BATCH)


def _last_logits(model: Model, weights: Weights, x: Array) -> Array:
    matrix = transformer.unembedding(model, weights)
    return transformer.logits(model, x[:, -1:], weights["final_norm"], matrix)[:, 0]
