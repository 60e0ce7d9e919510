"""A program that takes TPUs some seconds, and CPUs next to none."""

import jax


@jax.jit
def long_work(x):
    """Returns `x`, after many trips to host memory and back. On a CPU that is one memory."""

    def round_trip(_, x):
        parked = jax.device_put(x, jax.memory.Space.Host)
        return jax.device_put(parked, jax.memory.Space.Device)

    return jax.lax.fori_loop(0, 100_000, round_trip, x)
