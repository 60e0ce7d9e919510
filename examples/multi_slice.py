"""A stack of MLPs in plain JAX: FSDP within each slice, and data parallelism across them.

It has two mistakes for docs/guides/multi-slice.md to find. `--hybrid-mesh` and `--remat` fix them.

    byways run --tpu v5e-4 --slices 2 examples/multi_slice.py
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

LAYERS = 24
STEPS = 4
Layer = tuple[jax.Array, jax.Array]


def make_mesh(*, hybrid: bool) -> Mesh:
    slices = len({device.slice_index for device in jax.devices()})
    chips = jax.device_count() // slices
    if hybrid:
        devices = mesh_utils.create_hybrid_device_mesh((chips, 1), (1, slices))
    else:
        devices = np.reshape(jax.devices(), (chips, slices))
    return Mesh(devices, ("fsdp", "data"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16, help="for each device")
    parser.add_argument("--hybrid-mesh", action="store_true", help="keep FSDP within a slice")
    parser.add_argument("--remat", action="store_true", help="keep only each layer's input")
    options = parser.parse_args()
    width = options.width
    mesh = make_mesh(hybrid=options.hybrid_mesh)
    by_batch = NamedSharding(mesh, P(("fsdp", "data")))
    by_fsdp = NamedSharding(mesh, P(None, "fsdp"))

    @partial(jax.jit, out_shardings=(by_fsdp, by_batch))
    def init() -> tuple[Layer, jax.Array]:
        keys = jax.random.split(jax.random.key(0), 3)
        up = jax.random.normal(keys[0], (LAYERS, width, 4 * width), jnp.bfloat16) / width
        down = jax.random.normal(keys[1], (LAYERS, 4 * width, width), jnp.bfloat16) / width
        x = jax.random.normal(keys[2], (options.tokens * mesh.size, width), jnp.bfloat16)
        return (up, down), x

    def mlp(x: jax.Array, layer: Layer) -> tuple[jax.Array, None]:
        up, down = jax.lax.with_sharding_constraint(layer, NamedSharding(mesh, P()))
        hidden = jax.nn.relu(x @ up)
        return x + hidden @ down, None

    def loss_of(weights: Layer, x: jax.Array) -> jax.Array:
        y, _ = jax.lax.scan(jax.checkpoint(mlp) if options.remat else mlp, x, weights)
        return jnp.square(y.astype(jnp.float32)).mean()

    @partial(jax.jit, donate_argnums=0, out_shardings=(by_fsdp, None))
    def train_step(weights: Layer, x: jax.Array) -> tuple[Layer, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of)(weights, x)
        return jax.tree.map(lambda w, g: w - 0.5 * g, weights, gradients), loss

    weights, x = init()
    for step in range(STEPS):
        weights, loss = train_step(weights, x)
        print(f"step {step}  loss {loss:.2f}")


if __name__ == "__main__":
    main()
