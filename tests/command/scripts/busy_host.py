"""Holds a host's interpreter lock for about 12 s, so that it answers no heartbeat."""

import time

import jax
import numpy as np
from jax.experimental import colocated_python


@colocated_python.colocated_python
def hold(x):
    start = time.thread_time()
    sum(range(10**7))
    sum(range(int(10**7 * 12 / (time.thread_time() - start))))
    return x


[cpu] = colocated_python.colocated_cpu_devices(jax.devices())
print(hold(jax.device_put(np.int32(7), cpu)))
