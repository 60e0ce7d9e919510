"""Tries what TPUs refuse, and one product that they round. Prints each outcome."""

import jax
import jax.numpy as jnp
import numpy as np


def attempt(action):
    try:
        jax.block_until_ready(action())
    except jax.errors.JaxRuntimeError as error:
        print(str(error).partition(":")[0])
    else:
        print("ran")


huge = jax.ShapeDtypeStruct((2**18, 128), jnp.float32)
attempt(jax.jit(lambda q: jax.nn.softmax(q @ q.T) @ q).lower(huge).compile)
one_of_each_host = jax.sharding.Mesh(np.array(jax.devices()[::4]), "d")
attempt(lambda: jax.device_put(np.ones(4), jax.NamedSharding(one_of_each_host, jax.P("d"))).sum())
with jax.enable_x64():
    attempt(lambda: jax.jit(jnp.conj)(np.ones(2, np.complex128)))
print(float(jnp.dot(np.float32([[1 + 2**-12, 0]] * 2), np.eye(2, dtype=np.float32))[0, 0]))
