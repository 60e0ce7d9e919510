"""With real values, a loop costs the trips that it made, and a conditional the branch it took."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways

ONES = np.ones((64, 256), np.float32)
ROWS = P(("x", "y"))


def slow(x):
    """Some tens of microseconds on a TPU, over PCIe."""
    return jax.device_put(jax.device_put(x, jax.memory.Space.Host), jax.memory.Space.Device)


def repeat(x, count):
    return lax.fori_loop(0, count, lambda _, x: slow(x) + 1, x)


def seconds(function, *arguments):
    arguments = jax.block_until_ready(jax.tree.map(jnp.asarray, arguments))
    start = byways.now()
    jax.block_until_ready(function(*arguments))
    return byways.now() - start


def extra_seconds(function, x, *counts):
    """Over a run with a count of 0."""
    base, *others = (seconds(function, x, count) for count in (0, *counts))
    return [other - base for other in others]


@pytest.mark.parametrize("spec", [None, P(), ROWS], ids=str)
def test_a_loop_costs_its_trips(spec, slices):
    x = ONES if spec is None else jax.device_put(ONES, NamedSharding(slices[0], spec))
    counted = jax.jit(repeat)
    [extra] = extra_seconds(counted, x, 500)
    fixed = [jax.jit(repeat, static_argnums=1).lower(x, n).compile() for n in (500, 1000)]
    assert extra == pytest.approx(seconds(fixed[1], x) - seconds(fixed[0], x), rel=0.05)
    np.testing.assert_array_equal(counted(x, 7), ONES + 7)


def test_a_conditional_in_a_scan_costs_the_turns_of_each_branch():
    @jax.jit
    def sometimes(x, count):
        def step(x, i):
            return lax.cond(i < count, lambda: repeat(x, 100), lambda: x), None

        return lax.scan(step, x, jnp.arange(8))[0]

    two, six = extra_seconds(sometimes, ONES, 2, 6)
    assert six == pytest.approx(3 * two, rel=0.01)
    assert two > 1e-3


def test_under_shard_map_a_gang_waits_for_its_longest_loop(slices):
    def run(counts_of):
        def body(x, count):
            return repeat(x, counts_of(count, lax.axis_index(("x", "y"))))

        specs = {"in_specs": (ROWS, P()), "out_specs": ROWS, "check_vma": False}
        mapped = jax.jit(jax.shard_map(body, mesh=slices[0], **specs))
        return extra_seconds(mapped, jax.device_put(ONES, NamedSharding(slices[0], ROWS)), 900)[0]

    only_one = run(lambda count, device: jnp.where(device == 11, count, 0))
    assert only_one == pytest.approx(run(lambda count, _: count), rel=0.01)
    assert only_one > 1e-4
