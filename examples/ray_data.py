"""A Ray Data pipeline feeds training on the fleet. Both use the same Ray cluster.

byways demo ray-data
"""

import argparse

import jax
import numpy as np
import ray
from jax.experimental import mesh_utils
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import BATCH, PRESETS, Model, Recipe

ARCH = PRESETS["tiny"]
LENGTH = 16


def fleet_mesh() -> Mesh:
    """One row of devices for each slice."""
    slices = len({device.slice_index for device in jax.devices()})
    within = (1, jax.device_count() // slices)
    return Mesh(mesh_utils.create_hybrid_device_mesh(within, (slices, 1)), ("dp", "fsdp"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    steps = parser.parse_args().steps
    batch = 4 * jax.device_count()
    vocab = ARCH.vocab  # so that Ray's workers get a number, and need not import the model

    def tokenize(rows: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        tokens = ((7 * rows["id"][:, None] + np.arange(LENGTH + 1)) % vocab).astype(np.int32)
        return {"inputs": tokens[:, :-1], "targets": tokens[:, 1:]}

    ray.init(address="auto")  # `byways run` has set RAY_ADDRESS
    context = ray.data.DataContext.get_current()
    context.execution_options.preserve_order = True
    context.enable_progress_bars = False
    dataset = ray.data.range(steps * batch, override_num_blocks=2).map_batches(tokenize)

    model = Model(ARCH, Recipe(attention="dense"), fleet_mesh())
    optimizer = transformer.adamw(3e-3)
    train = transformer.make_step(model, optimizer)
    state = transformer.make_init(model, optimizer)(np.zeros(2, np.uint32))
    for step, rows in enumerate(dataset.iter_batches(batch_size=batch)):
        arrays = jax.device_put((rows["inputs"], rows["targets"]), model.sharding(BATCH))
        state, loss = train(state, *arrays)
        byways.record("loss", loss)
        print(f"step {step:3}  loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
