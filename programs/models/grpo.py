"""Group relative policy optimization (arXiv 2402.03300), with no reference model."""

import jax.numpy as jnp
from jax import Array

from byways.programs.models.model import Model, Weights
from byways.programs.models.training import log_likelihoods

_CLIP = 0.2


def advantages(rewards: Array, group_size: int) -> Array:
    """Compares each completion with the others for the same prompt, which lie next to it."""
    groups = rewards.reshape(-1, group_size)
    centred = groups - groups.mean(axis=1, keepdims=True)
    return (centred / (groups.std(axis=1, keepdims=True) + 1e-4)).reshape(-1)


def loss(
    model: Model, weights: Weights, tokens: Array, sampled_log_likelihoods: Array, advantage: Array
) -> Array:
    """`tokens` are prompts and completions. The other two have an entry for each completed token.

    The ratio to the sampler's likelihoods corrects for a sampler whose weights lag behind.
    """
    current = log_likelihoods(model, weights, tokens, jnp.roll(tokens, -1, axis=1))
    ratio = jnp.exp(current[:, -advantage.shape[1] - 1 : -1] - sampled_log_likelihoods)
    clipped = jnp.clip(ratio, 1 - _CLIP, 1 + _CLIP)
    return -jnp.minimum(ratio * advantage, clipped * advantage).mean()
