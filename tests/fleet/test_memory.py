"""The HBM ledger. A v5e device has 15.75 GiB, and these tests compute none of what fills it."""

import gc
import math

import jax
import jax.numpy as jnp
import numpy as np
import psutil
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways


def test_an_overflow_lists_the_largest_buffers_and_the_fleet_goes_on():
    def too_big(x):
        return jnp.sort(jnp.outer(x, x), axis=0)[0]

    with pytest.raises(jax.errors.JaxRuntimeError, match="RESOURCE_EXHAUSTED") as raised:
        jax.jit(too_big)(jnp.ones(2**16)).block_until_ready()
    assert "16.00 GiB  float32[65536,65536]" in str(raised.value)
    assert "test_memory.py:" in str(raised.value)
    assert jnp.ones(3).sum() == 3


def test_run_and_estimate_give_the_same_figures():
    def step(w, x):
        return w - jax.grad(lambda w: jnp.tanh(x @ w).sum())(w)

    def shapes(mesh):
        w, x = (NamedSharding(mesh, spec) for spec in (P(None, "y"), P("x")))
        return jax.ShapeDtypeStruct((8192, 8192), np.float32, sharding=w), jax.ShapeDtypeStruct(
            (65536, 8192), np.float32, sharding=x
        )

    step = jax.jit(step, donate_argnums=0)
    mesh = jax.make_mesh(
        (4, 4), ("x", "y"), (jax.sharding.AxisType.Auto,) * 2, devices=jax.devices()[:16]
    )
    compiled = step.lower(*shapes(mesh)).compile()
    estimate = byways.estimate(
        step, *shapes(byways.abstract_mesh("v5e-16", ici={"x": 4, "y": 4})), tpu="v5e-16"
    )
    memory = compiled.memory_analysis()
    assert compiled.cost_analysis()["optimal_seconds"] == pytest.approx(estimate.step_seconds)
    assert memory.peak_memory_in_bytes == estimate.hbm_peak_bytes
    assert memory.alias_size_in_bytes == memory.output_size_in_bytes == 4 * 8192 * 2048


def test_real_arrays_that_cannot_fit_in_ram_are_refused():
    """Each fits in HBM. The second returns one number, and only its temporaries are large."""
    rows = NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), P("d"))
    shape = (48 * 2**15, 2**15)  # 192 GiB
    if psutil.virtual_memory().total > 4 * math.prod(shape):
        pytest.skip("this machine has room")

    def median(seed):
        x = jax.lax.with_sharding_constraint(seed * jax.lax.broadcasted_iota("f4", shape, 1), rows)
        return jnp.sort(x, axis=1)[:, 2**14].sum()

    for work in (jax.jit(lambda x: jnp.full(shape, x), out_shardings=rows), jax.jit(median)):
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"real memory.*--shapes-only"):
            work(jax.device_put(np.float32(1), rows.update(spec=P()))).block_until_ready()
    assert jnp.ones(3).sum() == 3


def test_memory_stats_follow_the_ledger():
    device = jax.devices()[47]
    gc.collect()
    before = device.memory_stats()["bytes_in_use"]
    x = jax.device_put(np.ones((1024, 1024), np.float32), device)
    assert device.memory_stats()["bytes_in_use"] == before + 2**22
    x.delete()
    stats = device.memory_stats()
    assert stats["bytes_in_use"] == before
    assert before + 2**22 <= stats["peak_bytes_in_use"] < stats["bytes_limit"] == 15.75 * 2**30
