"""Prints the wall seconds of each named piece of work, on whichever backend JAX has."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import COPIES, ROUND_TRIPS, median_seconds, wall_seconds


def chain():
    step, first = jax.jit(lambda x: x + 1), jax.device_put(np.float32(0))

    def work():
        x = first
        for _ in range(3000):
            x = step(x)
        x.block_until_ready()

    return median_seconds(work, 3) / 3000


def train():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), "d")
    x = jax.device_put(np.ones((1280, 1024), np.float32), jax.NamedSharding(mesh, jax.P("d")))
    state = [
        jax.device_put(np.eye(1024, dtype=np.float32), jax.NamedSharding(mesh, jax.P("d")))
    ] * 2

    @jax.jit
    def step(weights, x):
        grads = jax.grad(lambda w: jnp.mean((jnp.tanh(x @ w[0]) @ w[1]) ** 2))(weights)
        return [w - 0.1 * g for w, g in zip(weights, grads, strict=True)]

    def work():
        state[:] = jax.block_until_ready(step(state, x))

    return median_seconds(work, 40)


def copy():
    def fresh():  # or its bytes would be there already
        return [jnp.ones(2**27, jnp.bfloat16).block_until_ready()]

    def work(x):
        jax.device_put(x, jax.devices()[-1]).block_until_ready()

    return median_seconds(work, COPIES, fresh)


def _rows():
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:8]), "d"), jax.P("d"))


def call_and_wait():
    step, x = jax.jit(lambda x: x + 1), jax.device_put(np.float32(0))
    return median_seconds(lambda: step(x).block_until_ready(), ROUND_TRIPS)


def call_and_read():
    step, x = jax.jit(lambda x: x + 1), jax.device_put(np.float32(0))
    return median_seconds(lambda: float(step(x)), ROUND_TRIPS)


def upload_shards():
    data, rows = np.ones((8, 16), np.float32), _rows()
    return median_seconds(lambda: jax.device_put(data, rows).block_until_ready(), ROUND_TRIPS)


def read_shards():
    step, x = jax.jit(lambda x: x + 1), jax.device_put(np.ones((8, 16), np.float32), _rows())
    return median_seconds(lambda: np.asarray(step(x)), ROUND_TRIPS)


def first():
    jax.jit(lambda x: x + 1)(np.float32(1)).block_until_ready()
    return wall_seconds()


for name in sys.argv[1:]:
    print(globals()[name](), flush=True)
