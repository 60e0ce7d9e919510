"""Pathways' behaviour under faults. Each test ends with every fault over."""

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import byways

from slow_work import long_work

ONES = np.ones((256, 256), np.float32)


def elapsed(work):
    start = byways.now()
    jax.block_until_ready(work())
    return byways.now() - start


def lost():
    return pytest.raises(jax.errors.JaxRuntimeError, match=r"DATA_LOSS.*slice 1")


@pytest.fixture
def inputs(slices):
    yield jax.block_until_ready([jax.device_put(ONES, NamedSharding(m, P())) for m in slices])
    byways.sleep(1000)


def test_a_slice_is_lost_amid_a_computation_and_its_arrays_stay_lost(inputs):
    start = byways.now()
    byways.inject("slice-down slice=1 at=0.5s for=90s")
    results = [long_work(x) for x in inputs]
    downstream = jax.device_put(results[1], inputs[2].sharding) + 1
    with lost():
        results[1].block_until_ready()
    assert byways.now() - start == pytest.approx(0.5, abs=0.01)
    with lost():
        np.asarray(downstream)
    np.testing.assert_array_equal(results[0] + 0, ONES)
    during = jax.device_put(ONES, inputs[1].sharding) + 1  # dispatch succeeds
    byways.sleep(90)
    for stale in (during, inputs[1] + 1):
        with lost():
            stale.block_until_ready()
    np.testing.assert_array_equal(jax.device_put(ONES, inputs[1].sharding) + 1, 2 * ONES)


def test_shards_on_other_slices_survive(inputs):
    everywhere = NamedSharding(Mesh(np.array(jax.devices()), "d"), P("d"))
    x = jax.jit(lambda x: x / x.sum())(jax.device_put(np.ones(48, np.float32), everywhere))
    x.block_until_ready()
    byways.inject("host-down slice=1 host=2 for=1s")
    assert x.addressable_shards[40].data[0] == np.float32(1 / 48)
    with lost():
        np.asarray(x.addressable_shards[20].data)


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("straggler slice=1 host=3 factor=2 for=500s", lambda alone: 2 * alone),
        ("hot-chip slice=1 chip=5 factor=4 for=1s", lambda alone: alone + 0.75),
        ("host-stall slice=1 at=0.1s for=7s", lambda alone: alone + 7),
        ("preempt slice=1 at=0.1s notice=30s for=100s", lambda alone: alone + 130),
        ("straggler slice=2 factor=2 for=500s", lambda alone: alone),
    ],
)
def test_slowdowns_lose_nothing(fault, expected, inputs):
    alone = elapsed(lambda: long_work(inputs[1]))
    byways.inject(fault)
    assert elapsed(lambda: long_work(inputs[1])) == pytest.approx(expected(alone), abs=0.05)


@pytest.mark.parametrize(
    ("fault", "seconds"),
    [("host-stall slice=1 for=100s", 60), ("preempt slice=1 notice=1us for=5s", 0)],
)
def test_a_long_stall_or_a_short_notice_loses_the_slice(fault, seconds, inputs):
    start = byways.now()
    byways.inject(fault)
    with lost():
        long_work(inputs[1]).block_until_ready()
    assert byways.now() - start == pytest.approx(seconds, abs=0.01)


def test_network_faults_slow_or_fail_a_transfer(slices, inputs):
    there = [NamedSharding(mesh, P(("x", "y"))) for mesh in slices]
    x = jax.block_until_ready(jax.device_put(np.zeros((16, 2**19), np.float32), there[0]))
    whole = elapsed(lambda: jax.device_put(x, there[1]))
    byways.inject("nic-down slice=1 host=0 plane=0 for=1s")
    sending = whole - 200e-6
    assert elapsed(lambda: jax.device_put(x, there[1])) - whole == pytest.approx(
        sending / 7, rel=0.02
    )
    byways.inject("nic-down slice=1 host=0 for=900s")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNAVAILABLE.*no working path"):
        jax.device_put(x, there[1]).block_until_ready()


def test_a_failed_ici_link_slows_collectives(slices, inputs):
    x = jax.device_put(np.zeros((16, 2**17), np.float32), NamedSharding(slices[0], P(("x", "y"))))
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(slices[0], P()))
    jax.block_until_ready(gather(x))
    whole, ici_seconds = (
        elapsed(lambda: gather(x)),
        gather.lower(x).compile().cost_analysis()["ici_seconds"],
    )
    byways.inject("ici-link-down slice=0 chip=0 axis=x for=1s")  # at a corner: one way round
    assert elapsed(lambda: gather(x)) - whole == pytest.approx(ici_seconds, rel=0.05)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("slice-down slice=3", "no slice 3; valid are 0 to 2"),
        ("slice-dwon slice=1", "valid are slice-down"),
        ("slice-down slice=1 for=soon", "for is 'soon'"),
        ("cube-down slice=0", "not made of 4x4x4 cubes"),
    ],
)
def test_bad_faults(fault, message):
    with pytest.raises(byways.BywaysError, match=message):
        byways.inject(fault)
