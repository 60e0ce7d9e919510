"""Five steps under pathwaysutils. Three are profiled, into the folder given, if one is."""

import sys

import jax
import jax.numpy as jnp
import pathwaysutils

pathwaysutils.initialize()
jax.profiler.start_server(0)
folder = sys.argv[1] if sys.argv[1:] else None
step = jax.jit(lambda x: jnp.tanh(x @ x) @ x)
x = jnp.ones((512, 512))
for index in range(5):
    if folder and index == 1:
        jax.profiler.start_trace(folder)
    x = step(x).block_until_ready()
    if folder and index == 3:
        jax.profiler.stop_trace()
