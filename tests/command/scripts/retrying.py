"""Counts on every slice, until it has recovered from one loss."""

import jax
import numpy as np

lost, count = None, 0
while count < 3 or not lost:
    try:
        count += min(int(jax.device_put(np.int32(1), device)) for device in jax.devices())
        print("counting", flush=True)
    except jax.errors.JaxRuntimeError as error:
        lost, count = error, 0
print(lost, count)
