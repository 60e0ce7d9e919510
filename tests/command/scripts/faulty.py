"""Computes, copies, saves up and reads on every slice, through whatever faults there are."""

import time

import jax
import numpy as np

meshes = [jax.sharding.Mesh(own, "d") for own in np.reshape(jax.devices(), (2, -1))]
rows = [jax.NamedSharding(mesh, jax.P("d")) for mesh in meshes]


@jax.jit
def step(x):
    return jax.numpy.tanh(x - x.mean())


x = None
for number in range(12):
    try:
        if x is None:
            x = jax.device_put(np.linspace(0, number + 1, 64, dtype=np.float32), rows[0])
        x = jax.device_put(step(jax.device_put(x, rows[1])) * 3, rows[0])
        print(number, np.asarray(x).tobytes().hex()[:32], time.perf_counter())
    except jax.errors.JaxRuntimeError as error:
        print(number, error)
        x = None
    time.sleep(1)
