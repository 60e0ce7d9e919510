"""A stock JAX client. It evaluates each line of its input, and prints one line."""

import sys

import jax
import numpy as np
import pathwaysutils

from slow_work import long_work

pathwaysutils.initialize()


def backlog(count):
    x = ones
    for _ in range(count):
        x = long_work(x)
    return x


ones = long_work(np.ones((256, 256), np.float32)).block_until_ready()
print([(device.id, device.slice_index) for device in jax.devices()], flush=True)
for line in sys.stdin:
    try:
        print(eval(line), flush=True)
    except Exception as error:
        print(repr(error), flush=True)
