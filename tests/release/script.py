"""Uses each call that release 0771477 documented for a script under `byways run`."""

import os
import time

import jax
import jax.numpy as jnp

import byways

byways.start(tpu="v5e-4", slices=2)
first, second = jax.devices()[0], jax.devices()[-1]
train_step = jax.jit(lambda x: jnp.tanh(x @ x))
x = jax.device_put(jnp.eye(64), first)
for step in range(3):
    with byways.span("step", step=step):
        x = train_step(x)
        byways.record("trace", float(jnp.trace(x)))
print("first to finish:", byways.wait_any([{"copy": jax.device_put(x, second)}, [x]]))

byways.inject("slice-down slice=1 for=1s")
start_seconds, start_clock = byways.now(), time.time()
byways.sleep(2)
print(f"slept: {byways.now() - start_seconds:.1f} {time.time() - start_clock:.1f}")
print("seed:", os.environ["BYWAYS_SEED"], "scratch:", os.path.isdir(os.environ["BYWAYS_SCRATCH"]))
