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
        x, cache = carry
        index, layer = scanned
        attend = partial(kv.attend, model, cache, index, position)
        return transformer.layer(model, x, layer, position[None, None], attend), None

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
    draft = Draft(
        key=key,
        tokens=jnp.pad(prompts, ((0, 0), (0, longest))),
        likelihoods=jnp.zeros((batch, longest)),
        position=jnp.int32(start),
        logits=logits,
        cache=cache,
    )
    return _placed(model, draft)


def extend(model: Model, weights: Weights, draft: Draft, count: int) -> Draft:
    """Draws `count` more tokens for each sequence."""

    def step(carry: tuple[Array, Cache], position: Array) -> Any:
        logits, cache = carry
        tokens = jax.random.categorical(jax.random.fold_in(draft.key, position), logits)
        picked = jax.nn.log_softmax(logits) * jax.nn.one_hot(tokens, logits.shape[1])
        return decode(model, weights, cache, tokens, position), (tokens, picked.sum(axis=1))

    positions = draft.position + jnp.arange(count)
    (logits, cache), (tokens, likelihoods) = lax.scan(step, (draft.logits, draft.cache), positions)
    prompt_length = draft.tokens.shape[1] - draft.likelihoods.shape[1]
    drawn_before = draft.position - prompt_length
    draft = draft._replace(
        tokens=lax.dynamic_update_slice(draft.tokens, tokens.T, (0, draft.position)),
        likelihoods=lax.dynamic_update_slice(draft.likelihoods, likelihoods.T, (0, drawn_before)),
        position=draft.position + count,
        logits=logits,
        cache=cache,
    )
    return _placed(model, draft)


def _placed(model: Model, draft: Draft) -> Draft:
    """Always cut alike, so that `extend` compiles once. What was drawn is on every device."""
    return Draft(
        cache=jax.tree.map(lambda x: model.place(x, None, BATCH, "tp"), draft.cache),
        key=model.place(draft.key),
        position=model.place(draft.position),
        tokens=model.place(draft.tokens),
        likelihoods=model.place(draft.likelihoods),
        logits=model.place(draft.logits, BATCH, "tp"),
    )


def _last_logits(model: Model, weights: Weights, x: Array) -> Array:
    matrix = transformer.unembedding(model, weights)
    return transformer.logits(model, x[:, -1:], weights["final_norm"], matrix)[:, 0]
