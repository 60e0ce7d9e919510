"""Keeps a replica on each slice and nothing else, and says so when it has lost them all.

With `eager`, it retries with no pause. With `random`, it does not repeat.
"""

import sys
import time

import jax
import numpy as np

import byways

step = jax.jit(lambda x: x * 2 + 1)


def attempt(function, *arguments):
    try:
        return jax.block_until_ready(function(*arguments))
    except jax.errors.JaxRuntimeError:
        return None


def survivor(replicas):
    for replica in replicas:
        if replica is not None and (value := attempt(np.asarray, replica)) is not None:
            return value
    sys.exit("every replica is lost")


value = np.float32(np.random.rand() if "random" in sys.argv else 1)
for _ in range(4):
    while "eager" in sys.argv and any(
        attempt(jax.device_put, value, device) is None for device in jax.devices()
    ):
        pass
    value = survivor([attempt(step, jax.device_put(value, device)) for device in jax.devices()])
    time.sleep(1)
byways.record("value", value)
