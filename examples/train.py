"""Trains a transformer with FSDP within each slice and data parallelism across them.

byways demo train
byways demo train --tpu v5e-256 --slices 2 --shapes-only -- --model llama3.1-70b --seq-len 2048
"""

import argparse
import os
import time
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import BATCH, PRESETS, Model, Recipe


def fleet_mesh() -> Mesh:
    """One row of devices for each slice."""
    slices = len({device.slice_index for device in jax.devices()})
    within = (1, jax.device_count() // slices)
    return Mesh(mesh_utils.create_hybrid_device_mesh(within, (slices, 1)), ("dp", "fsdp"))


@partial(jax.jit, static_argnames=("model", "batch", "length"))
def draw_batch(model: Model, counter: jax.Array, batch: int, length: int) -> list[jax.Array]:
    """The next counter, the inputs and the targets. Drawing on the devices saves an upload."""
    key = jax.random.fold_in(jax.random.key(int(os.environ.get("BYWAYS_SEED", 0))), counter)
    starts = model.place(jax.random.randint(key, (batch, 1), 0, model.arch.vocab), BATCH)
    tokens = [(starts + jnp.arange(length) + shift) % model.arch.vocab for shift in (0, 1)]
    return [model.place(counter + 1), *(model.place(x, BATCH) for x in tokens)]


def counting_batches(
    model: Model, first: int, batch: int, length: int
) -> Iterator[list[jax.Array]]:
    """Inputs and targets for each step from `first`. A sequence counts up from a random token."""
    counter = jax.device_put(np.int32(first), model.sharding())
    while True:
        counter, *tokens = draw_batch(model, counter, batch, length)
        yield tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--batch-per-device", type=int, default=2)
    options = parser.parse_args()

    recipe = Recipe(attention="dense") if options.model == "tiny" else Recipe(vocab_tiling=4)
    model = Model(PRESETS[options.model], recipe, fleet_mesh())
    optimizer = transformer.adamw(3e-3)
    train = transformer.make_step(model, optimizer)
    state = jax.block_until_ready(transformer.make_init(model, optimizer)(np.zeros(2, np.uint32)))
    batch = options.batch_per_device * jax.device_count()
    batches = counting_batches(model, first=0, batch=batch, length=options.seq_len)
    for step in range(options.steps):
        start = time.perf_counter()
        with byways.span("step", step=step):
            state, loss = train(state, *next(batches))
            byways.record("loss", loss)
        seconds = time.perf_counter() - start
        byways.record("step_seconds", seconds)
        print(f"step {step:3}  loss {loss:.3f}  {seconds:.4f} s", flush=True)


if __name__ == "__main__":
    main()
