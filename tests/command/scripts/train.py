"""Sharded Optax training that knows nothing of Byways. It prints its results' exact bytes."""

import hashlib
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

mesh = Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("data", "model"))
random = np.random.default_rng(0)
optimizer = optax.adamw(1e-2)


def draw(shape, *axes):
    data = random.normal(size=shape).astype(np.float32) / 8
    return jax.device_put(data, NamedSharding(mesh, P(*axes)))


@jax.jit
def step(weights, state, x):
    def loss(w):
        return jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - x) ** 2)

    value, grads = jax.value_and_grad(loss)(weights)
    updates, state = optimizer.update(grads, state, weights)
    return optax.apply_updates(weights, updates), state, value


weights = [draw((32, 64), None, "model"), draw((64, 32), "model")]
state, start = optimizer.init(weights), time.time()
for i in range(30):
    weights, state, value = step(weights, state, draw((16, 32), "data"))
    if i % 10 == 0:
        print(float(value).hex())
print(hashlib.sha256(b"".join(np.asarray(w).tobytes() for w in weights)).hexdigest())
print(f"took {time.time() - start!r}", file=sys.stderr)
