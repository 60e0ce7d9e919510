"""Trains a transformer with FSDP within each slice and data parallelism across them.

byways demo train
byways demo train --tpu v5e-256 --slices 2 --shapes-only -- --model llama3.1-70b --seq-len 2048
"""

import argparse
import os
import time

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import PRESETS, Model, Recipe


def fleet_mesh() -> Mesh:
    """One row of devices for each slice."""
    slices = len({device.slice_index for device in jax.devices()})
    within = (1, jax.device_count() // slices)
    return Mesh(mesh_utils.create_hybrid_device_mesh(within, (slices, 1)), ("dp", "fsdp"))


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
    seed = int(os.environ.get("BYWAYS_SEED", 0))
    batches = transformer.counting_batches(model, batch, options.seq_len, seed=seed)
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
