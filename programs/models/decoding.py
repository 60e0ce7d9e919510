"""Prefill and decode with a KV cache. The mesh must have no context axis."""

from functools import partial
from typing import Any, NamedTuple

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


class Draft(NamedTuple):
    """Sequences that are being generated. `tokens` starts with the prompts, and ends in zeros."""

    key: Array
    position: Array  # of the next token
    logits: Array  # for it
    cache: Cache
    tokens: Array
    likelihoods: Array  # the logarithms, of the drawn tokens alone


def begin(model: Model, weights: Weights, key: Array, prompts: Array, longest: int) -> Draft:
    """Prefills, with room for `longest` more tokens."""
    batch, start = prompts.shape
    logits, cache = prefill(model, weights, model.place(prompts, BATCH), start + longest)
    tokens, likelihoods = jnp.pad(prompts, ((0, 0), (0, longest))), jnp.zeros((batch, longest))
    return _placed(model, Draft(key, jnp.int32(start), logits, cache, tokens, likelihoods))


def extend(model: Model, weights: Weights, draft: Draft, count: int) -> Draft:
    """Draws `count` more tokens for each sequence."""

    def step(carry: tuple[Array, Cache], position: Array) -> Any:
        logits, cache = carry
        tokens = jax.random.categorical(jax.random.fold_in(draft.key, position), logits)
        picked = jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, logits.shape[1])
        return decode(model, weights, cache, tokens, position), (tokens, picked.sum(axis=1))

    carry, drawn = lax.scan(step, (draft.logits, draft.cache), draft.position + jnp.arange(count))
    done = draft.position - (draft.tokens.shape[1] - draft.likelihoods.shape[1])
    tokens = lax.dynamic_update_slice(draft.tokens, drawn[0].T, (0, draft.position))
    likelihoods = lax.dynamic_update_slice(draft.likelihoods, drawn[1].T, (0, done))
    return _placed(
        model, Draft(draft.key, draft.position + count, carry[0], carry[1], tokens, likelihoods)
    )


def _placed(model: Model, draft: Draft) -> Draft:
    """Always cut alike, so that `extend` compiles once. What was drawn is on every device."""
    cache = jax.tree.map(lambda x: model.place(x, None, BATCH, "tp"), draft.cache)
    key, position, tokens, likelihoods = map(model.place, (*draft[:2], *draft[4:]))
    return Draft(key, position, model.place(draft.logits, BATCH, "tp"), cache, tokens, likelihoods)


def _last_logits(model: Model, weights: Weights, x: Array) -> Array:
    matrix = transformer.unembedding(model, weights)
    return transformer.logits(model, x[:, -1:], weights["final_norm"], matrix)[:, 0]
