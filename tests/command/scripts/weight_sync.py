"""Fills v5e devices with arrays of 6 GiB, and prints which requests overflow."""

import jax
import jax.numpy as jnp

trainer, sampler = jax.devices()
ones = jax.jit(lambda: jnp.ones((3 * 2**14, 2**15)))


def attempt(request):
    try:
        result = request().block_until_ready()
    except jax.errors.JaxRuntimeError as error:
        print(str(error).partition(":")[0])
        return None
    print("fits")
    return result


weights = ones()
cache, old = (jax.device_put(weights, sampler) for _ in range(2))
attempt(lambda: jax.device_put(weights, sampler))  # the old copy is still there
old.delete()
new = attempt(lambda: jax.device_put(weights, sampler))
attempt(lambda: new + 1)
attempt(lambda: jax.jit(lambda x: x + 1, donate_argnums=0)(new))
for size in range(2**14, 2**14 + 5):
    product = jax.jit(lambda x: x @ x.T)(jnp.ones((size, 2**13), jnp.bfloat16))
print(product.max())
