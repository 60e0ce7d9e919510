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
from byways.programs.models import training
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import BATCH, Model


def fleet_mesh() -> Mesh:
    slices = len({device.slice_index for device in jax.devices()})
    within = (1, jax.device_count() // slices)
    return Mesh(mesh_utils.create_hybrid_device_mesh(within, (slices, 1)), ("dp", "fsdp"))


def counting_batch(model: Model, step: int, batch: int, length: int) -> list[jax.Array]:
    """Inputs and targets. Each sequence counts upwards from a random token."""
    random = np.random.default_rng([int(os.environ.get("BYWAYS_SEED", 0)), step])
    starts = random.integers(model.arch.vocab, size=(batch, 1))
    tokens = ((starts + np.arange(length + 1)) % model.arch.vocab).astype(np.int32)
    return [
        jax.device_put(x.copy(), model.sharding(BATCH)) for x in (tokens[:, :-1], tokens[:, 1:])
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=PRESETS, default="tiny")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--seq-len", type=int, default=16)
    parser.add_argument("--batch-per-device", type=int, default=2)
    options = parser.parse_args()

    model, optimizer = Model(PRESETS[options.model], Recipe(), fleet_mesh()), training.adamw(3e-3)
    train = training.make_step(model, optimizer)
    state = jax.block_until_ready(training.make_init(model, optimizer)(np.zeros(2, np.uint32)))
    batch = options.batch_per_device * jax.device_count()
    for step in range(options.steps):
        start = time.perf_counter()
        state, loss = train(state, *counting_batch(model, step, batch, options.seq_len))
        byways.record("loss", loss)
        byways.record("step_seconds", seconds := time.perf_counter() - start)
        print(f"step {step:3}  loss {loss:.3f}  {seconds:.4f} s", flush=True)


if __name__ == "__main__":
    main()
