"""Each host reads its own rows of a Parquet file, so no data passes through the client.

    byways demo parquet
    byways demo parquet -- --file tokens.parquet

The file has a column `tokens` of equally long lists, and every host must be able to read it.
"""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from jax.experimental import colocated_python
from jax.sharding import Mesh

import byways
from byways import transformer
from byways.transformer import BATCH, PRESETS, Model, Recipe

ARCH = PRESETS["tiny"]


def write_counting_rows(path: Path, vocab: int) -> Path:
    tokens = (np.random.default_rng(0).integers(vocab, size=(1024, 1)) + np.arange(17)) % vocab
    pq.write_table(pa.table({"tokens": tokens.tolist()}), path, row_group_size=32)
    return path


def make_loader(path: Path, cpus: Mesh) -> Callable[[jax.Array], tuple[jax.Array, jax.Array]]:
    """A function from a step's number to its inputs and targets, in the hosts' memory."""
    batch = 2 * cpus.size
    by_rows = jax.NamedSharding(cpus, jax.P("dp"))

    def load(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Runs on every host, where only that host's devices are addressable."""
        file = ds.dataset(path)
        first_row = int(step.addressable_data(0)) * batch
        shards = {}
        for device, index in by_rows.addressable_devices_indices_map((batch,)).items():
            numbers = (first_row + np.arange(batch)[index]) % file.count_rows()
            shards[device] = np.array(file.take(numbers)["tokens"].to_pylist(), np.int32)

        def join(columns: slice) -> jax.Array:
            parts = [jax.device_put(rows[:, columns], device) for device, rows in shards.items()]
            shape = (batch, parts[0].shape[1])
            return jax.make_array_from_single_device_arrays(shape, by_rows, parts)

        return join(slice(0, -1)), join(slice(1, None))

    return colocated_python.colocated_python(load)  # type: ignore[no-any-return]


def train_on(path: Path, steps: int) -> None:
    mesh = Mesh(np.array(jax.devices()), ("dp",))
    model = Model(ARCH, Recipe(attention="dense"), mesh)
    cpus = colocated_python.colocated_cpu_devices(mesh)
    load = make_loader(path.absolute(), cpus)
    optimizer = transformer.adamw(3e-3)
    train = transformer.make_step(model, optimizer)
    state = transformer.make_init(model, optimizer)(np.zeros(2, np.uint32))
    for step in range(steps):
        on_hosts = load(jax.device_put(np.int32(step), jax.NamedSharding(cpus, jax.P())))
        state, loss = train(state, *jax.device_put(on_hosts, model.sharding(BATCH)))  # over PCIe
        byways.record("loss", loss)
        print(f"step {step:3}  loss {loss:.3f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", type=Path, help="default: one made for this run")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.environ.get("BYWAYS_SCRATCH")) as folder:
        path = options.file or write_counting_rows(Path(folder, "tokens.parquet"), ARCH.vocab)
        train_on(path, options.steps)


if __name__ == "__main__":
    main()
