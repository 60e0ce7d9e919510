"""Chained steps that are short on TPUs, but too large for --shapes-only to compute."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
from timing import wall_seconds

rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
x = jax.jit(lambda: jnp.ones((jax.device_count(), 2**17)), out_shardings=rows)()
step = jax.jit(lambda x: x / x.sum(), donate_argnums=0)
x = step(x).block_until_ready()
start = wall_seconds()
for i in range(1, 1 + int(sys.argv[1])):
    x = step(x)
    if i % 100 == 0:
        x.block_until_ready()
print(wall_seconds() - start)
