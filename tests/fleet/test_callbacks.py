"""Host callbacks run in the script's process, on the simulated clock."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways

from slow_work import long_work

ROWS = P(("x", "y"))
ROUND_TRIP_SECONDS = 50e-6 + 2 * 50e-6  # a dispatch, and the network both ways


@pytest.fixture(autouse=True)
def _forget_failed_effects():
    yield
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        jax.effects_barrier()
    jax._src.dispatch.runtime_tokens.clear()


@pytest.fixture
def x(slices):
    return jax.device_put(np.arange(16, dtype=np.float32), NamedSharding(slices[1], ROWS))


def test_ordered_callbacks_in_a_loop_across_hosts(x, capsys):
    seen = []

    @jax.jit
    def run(x):
        def step(x, _):
            io_callback(lambda v: seen.append(float(v[1])), None, x, ordered=True)
            jax.debug.print("sum {}", x.sum())
            return jax.pure_callback(lambda v: 2 * v, x, x), None

        return jax.lax.scan(step, x, length=3)[0]

    np.testing.assert_array_equal(run(run(x)), 64 * np.arange(16))
    jax.effects_barrier()
    assert seen == [1, 2, 4, 8, 16, 32]
    assert sorted(capsys.readouterr().out.splitlines()) == sorted(f"sum {120 * v}" for v in seen)


def test_each_device_calls_back_under_shard_map(x):
    seen = []

    def body(shard):
        jax.debug.callback(lambda v: seen.append(int(v[0])), shard)
        return jax.lax.psum(jax.pure_callback(np.negative, shard, shard), ("x", "y"))

    mapped = jax.shard_map(
        body, mesh=x.sharding.mesh, in_specs=ROWS, out_specs=P(), check_vma=False
    )
    assert jax.jit(mapped)(x) == -120
    assert sorted(seen) == list(range(16))


def test_each_call_that_fires_costs_a_round_trip():
    @jax.jit
    def repeat(count):
        jax.lax.fori_loop(0, 100, lambda i, _: jax.lax.cond(i < count, call, lambda: None), None)
        return count

    def call():
        jax.debug.callback(lambda: None)

    def seconds(count):
        count = jax.block_until_ready(jnp.int32(count))
        start = byways.now()
        repeat(count).block_until_ready()
        return byways.now() - start

    none, ten, fifty = map(seconds, (0, 10, 50))
    assert fifty - ten == pytest.approx(40 * ROUND_TRIP_SECONDS, rel=0.01)
    assert ten - none == pytest.approx(10 * ROUND_TRIP_SECONDS, rel=0.02)


def test_a_branch_that_is_not_taken_leaves_dispatch_asynchronous(slices):
    @jax.jit
    def guarded(x):
        jax.lax.cond(jnp.isnan(x).any(), lambda: jax.debug.print("NaN"), lambda: None)
        return long_work(x)

    start = byways.now()
    result = guarded(np.ones((256, 256), np.float32))
    assert byways.now() - start < 0.01
    result.block_until_ready()
    assert byways.now() - start > 1


@pytest.mark.parametrize("at", ["0s", "0.5s"])
def test_a_program_that_a_fault_ends_does_not_call_back(at, slices):
    seen = []

    @jax.jit
    def logged(x):
        x = long_work(x)
        jax.debug.callback(seen.append, x[0, 0])
        return x

    x = jax.device_put(np.ones((256, 256), np.float32), NamedSharding(slices[1], P()))
    byways.inject(f"slice-down slice=1 at={at} for=5s")
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        logged(x).block_until_ready()
    byways.sleep(10)
    assert seen == []


def test_a_callback_may_use_the_fleet(x):
    def on_host(v):
        byways.record("inside", v[0])
        return np.asarray(jax.device_put(v, jax.devices()[17]) + 1)

    np.testing.assert_array_equal(jax.jit(lambda x: jax.pure_callback(on_host, x, x))(x), x + 1)


def test_a_callbacks_error_reaches_the_script_and_spares_the_other_devices(x):
    def fail_on_one(v):
        return v * (1 // int(v[0] != 3))

    def body(shard):
        return jax.lax.psum(jax.pure_callback(fail_on_one, shard, shard), ("x", "y"))

    mapped = jax.shard_map(
        body, mesh=x.sharding.mesh, in_specs=ROWS, out_specs=P(), check_vma=False
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.jit(mapped)(x).block_until_ready()
    assert x.sum() == 120


def test_checkify():
    checked = checkify.checkify(jax.jit(jnp.log), errors=checkify.float_checks)
    assert "nan" in checked(-1.0)[0].get()
