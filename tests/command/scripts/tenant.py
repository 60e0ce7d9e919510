"""A stock JAX client. It evaluates each line of its input, and prints one line."""

import sys

import jax
import numpy as np
import pathwaysutils

pathwaysutils.initialize()


@jax.jit
def long_work(x):
    """Priced at its bound of some seconds, but really over at once."""
    more = lambda s: (s[0] < 10_000_000) & (s[1][0, 0] < 0)  # noqa: E731
    return jax.lax.while_loop(more, lambda s: (s[0] + 1, s[1] @ s[1]), (0, x))[1]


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
