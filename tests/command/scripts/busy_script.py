"""Computes on the host for 50 ms before each of its steps."""

import time

import jax
import jax.numpy as jnp

step = jax.jit(lambda w: jnp.tanh(w @ w))
w = jnp.ones((8192, 8192), jnp.bfloat16)
for _ in range(12):
    until = time.thread_time() + 0.05
    while time.thread_time() < until:
        pass
    w = step(w).block_until_ready()
