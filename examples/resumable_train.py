"""A small regression that recovers from lost slices by itself, with checkpoints made by NumPy.

It has a bug for `byways hunt` to find: after a restore, its data goes on from where it had got to.
`--rewind-data` fixes that.

    byways hunt --tpu v5e-1 --slices 2 --same loss examples/resumable_train.py
"""

import argparse
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

import byways

STEPS = 10
SAVE_EVERY = 4
FEATURES = 16
CHECKPOINT = Path(os.environ.get("BYWAYS_SCRATCH", "."), "checkpoint.npz")


@jax.jit
def train_step(weights: jax.Array, inputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    def loss_of(weights: jax.Array) -> jax.Array:
        return jnp.mean((inputs @ weights - inputs.sum(axis=1)) ** 2)

    loss, gradient = jax.value_and_grad(loss_of)(weights)
    return weights - 0.1 * gradient, loss


def batches(first: int) -> Iterator[NDArray[np.float32]]:
    for index in itertools.count(first):
        yield np.random.default_rng(index).normal(size=(32, FEATURES)).astype(np.float32)


def restore() -> tuple[int, NDArray[np.float32]]:
    if not CHECKPOINT.exists():
        return 0, np.zeros(FEATURES, np.float32)
    with np.load(CHECKPOINT) as saved:
        return int(saved["step"]), saved["weights"]


def train(first: int, saved: NDArray[np.float32], data: Iterator[NDArray[np.float32]]) -> None:
    mesh = jax.sharding.Mesh(np.array(jax.devices()), "data")
    weights = jax.device_put(saved, jax.NamedSharding(mesh, jax.P()))
    for step in range(first, STEPS):
        inputs = jax.device_put(next(data), jax.NamedSharding(mesh, jax.P("data")))
        weights, loss = train_step(weights, inputs)
        byways.record("loss", loss)
        if (step + 1) % SAVE_EVERY == 0:
            on_host = np.asarray(weights)  # first, so that a loss cannot leave half a file
            np.savez(CHECKPOINT, step=step + 1, weights=on_host)
    print(f"final loss {loss:.5f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rewind-data", action="store_true", help="fix the bug")
    options = parser.parse_args()
    data = batches(0)
    while True:
        step, weights = restore()
        if options.rewind_data:
            data = batches(step)
        try:
            return train(step, weights, data)
        except jax.errors.JaxRuntimeError as error:
            if "DATA_LOSS" not in str(error):
                raise
            time.sleep(10)


if __name__ == "__main__":
    main()
