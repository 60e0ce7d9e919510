"""Compiles one function for two shapes."""

import jax
import numpy as np


@jax.jit
def double(x):
    return 2 * x


for length in (2, 3):
    print(double(np.arange(length)))
