"""Prints the wall seconds that JAX takes to trace, lower and compile one large program.

large_programs.py arguments|operations COUNT
"""

import itertools
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from timing import wall_seconds

OPERATIONS_PER_MATMUL = 50

rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:4]), "d"), jax.P("d"))
array = jax.ShapeDtypeStruct((8, 128), jnp.float32, sharding=rows)


def arguments(count):
    """Like an optimizer's update of a model with many parameters."""
    return jax.jit(lambda weights: [0.9 * w for w in weights]).lower([array] * count)


def operations(count):
    """Like an unrolled stack of layers, each a matmul and elementwise operations."""
    elementwise = itertools.cycle([lax.tanh, lax.neg, lax.abs, lax.sqrt])

    def stack(x, w):
        for index in range(count):
            x = next(elementwise)(x) if index % OPERATIONS_PER_MATMUL else lax.dot(x, w)
        return x

    return jax.jit(stack).lower(array, jax.ShapeDtypeStruct((128, 128), jnp.float32))


jax.jit(lambda x: x + 1).lower(array).compile()  # so that what is loaded on first use is not timed
start = wall_seconds()
globals()[sys.argv[1]](int(sys.argv[2])).compile()
print(wall_seconds() - start)
