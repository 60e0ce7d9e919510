"""A Ray Data pipeline feeds training on the fleet. Both use the same Ray cluster.

byways demo ray-data
"""

import argparse

import jax
import numpy as np
import ray

import byways
from byways.examples.train import fleet_mesh
from byways.programs.models import training
from byways.programs.models.architecture import PRESETS, Recipe
from byways.programs.models.model import BATCH, Model

ARCH, LENGTH = PRESETS["tiny"], 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps, batch, vocab = parser.parse_args().steps, 4 * jax.device_count(), ARCH.vocab

    def tokenize(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        tokens = ((7 * rows["id"][:, None] + np.arange(LENGTH + 1)) % vocab).astype(np.int32)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}

    ray.init(address="auto")  # `byways run` has set RAY_ADDRESS
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order, context.enable_progress_bars = True, False
    dataset = ray.data.range(steps * batch, override_num_blocks=2).map_batches(tokenize)

    model, optimizer = Model(ARCH, Recipe("dense"), fleet_mesh()), training.adamw(3e-3)
    train = training.make_step(model, optimizer)
    state = training.make_init(model, optimizer)(np.zeros(2, np.uint32))
    for step, rows in enumerate(dataset.iter_batches(batch_size=batch)):
        arrays = jax.device_put((rows["inputs"], rows["targets"]), model.sharding(BATCH))
        state, loss = train(state, *arrays)
        byways.record("loss", loss)
        print(f"step {step:3}  loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
