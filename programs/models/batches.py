"""Synthetic training data that a model can learn, and that a job can resume at any step."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from byways.programs.models.model import BATCH, Model


def counting_batches(
    model: Model, batch: int, length: int, *, first: int = 0, seed: int = 0
) -> Iterator[list[Array]]:
    """Inputs and targets for each step from `first`. A sequence counts up from a random token."""
    counter = jax.device_put(np.int32(first), model.sharding())
    while True:
        counter, *tokens = draw_batch(model, counter, batch, length, seed)
        yield tokens


@partial(jax.jit, static_argnames=("model", "batch", "length", "seed"))
def draw_batch(model: Model, counter: Array, batch: int, length: int, seed: int) -> list[Array]:
    """The next counter, the inputs and the targets. Drawing on the devices saves an upload."""
    key = jax.random.fold_in(jax.random.key(seed), counter)
    starts = model.place(jax.random.randint(key, (batch, 1), 0, model.arch.vocab), BATCH)
    tokens = [(starts + jnp.arange(length) + shift) % model.arch.vocab for shift in (0, 1)]
    return [model.place(counter + 1), *(model.place(x, BATCH) for x in tokens)]
