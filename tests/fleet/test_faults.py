"""Pathways' behaviour under faults. Each test ends with every fault over."""

import jax
import jax.numpy as jnp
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


@pytest.fixture
def sum_seconds(inputs):
    """Times a sum of 4 MB on a device of slices 0 and 1, across them or within each."""
    mesh = Mesh(np.reshape(jax.devices(), (3, 4, 4))[:2, 0], ("dcn", "ici"))

    def timed(axis):
        def total():
            x = jnp.full(2**20, jax.lax.axis_index(("dcn", "ici")), jnp.float32)
            return jax.lax.psum(x, axis)[:: 2**18].reshape(1, 1, 4)

        add = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=(), out_specs=P("dcn", "ici")))
        return elapsed(add)

    return timed


def test_a_slow_dcn_stretches_only_what_crosses_it(sum_seconds):
    across = sum_seconds("dcn")
    within = sum_seconds("ici")
    byways.inject("dcn-slow factor=50 slice=2 for=100s")
    assert sum_seconds("dcn") == pytest.approx(across)
    byways.inject("dcn-slow factor=10 slice=1 for=10s")
    tenfold = sum_seconds("dcn")
    assert sum_seconds("ici") == pytest.approx(within)
    byways.sleep(100)
    byways.inject("dcn-slow factor=19 for=10s")
    assert sum_seconds("dcn") - tenfold == pytest.approx(tenfold - across, rel=0.01)
    assert tenfold > 3 * across


@pytest.mark.parametrize("outage", ["dcn-partition slice=1", "nic-down slice=0 host=0"])
def test_an_outage_stalls_what_crosses_it_until_it_heals(outage, sum_seconds):
    byways.inject(f"{outage} for=30s")
    assert sum_seconds("ici") < 0.01
    assert 29.9 < sum_seconds("dcn") < 30.2


def test_a_long_partition_fails_what_crosses_it(sum_seconds):
    byways.inject("dcn-partition slice=1 for=900s")
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"UNAVAILABLE.*no working path"):
        sum_seconds("dcn")


def flipped_bits(array, right):
    """How many bits are wrong on each device."""
    wrong = {}
    for shard in array.addressable_shards:
        own, expected = (np.ravel(x).view(np.uint8) for x in (shard.data, right[shard.index]))
        if count := np.unpackbits(own ^ expected).sum():
            wrong[shard.device.id] = count
    return wrong


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8, np.bool_])
@pytest.mark.parametrize("spec", [P(), P("x", "y")])
def test_corrupt_flips_one_bit_on_one_chip_once(spec, dtype, slices, inputs):
    convert = jax.jit(lambda x: x.astype(dtype), out_shardings=NamedSharding(slices[1], spec))
    byways.inject("corrupt slice=1 chip=13")
    assert not flipped_bits(inputs[0] + 0, ONES)  # on another slice
    assert flipped_bits(convert(inputs[1]), ONES.astype(dtype)) == {29: 1}
    assert not flipped_bits(convert(inputs[1]), ONES.astype(dtype))
    assert not flipped_bits(inputs[1], ONES)


def test_a_guard_that_compares_replicas_sees_a_flipped_bit(slices, inputs):
    def spread(x):
        return jax.lax.pmax(x.sum(), ("x", "y")) - jax.lax.pmin(x.sum(), ("x", "y"))

    guard = jax.shard_map(spread, mesh=slices[1], in_specs=P(), out_specs=P(), check_vma=False)
    assert jax.jit(guard)(inputs[1] * 2) == 0
    byways.inject("corrupt slice=1 chip=6 bit=31")  # the sign
    assert jax.jit(guard)(inputs[1] * 2) == 4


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
        ("dcn-slow slice=1", "needs factor="),
        ("dcn-slow factor=0.1", "how many times slower, from 1"),
        ("dcn-partition slice=3", "no slice 3"),
        ("corrupt slice=0 chip=16", "no chip 16; valid are 0 to 15"),
        ("corrupt slice=0 chip=0 bit=64", "to 63"),
        ("slice-down slice=0 nth=2", "nth= needs during= or step="),
        ("slice-down slice=0 during=checkpoint nth=0", "from 1"),
        ("slice-down slice=0 at=end", "needs during= or step="),
        ("slice-down slice=0 during=checkpoint write", "write during=checkpoint-write"),
    ],
)
def test_bad_faults(fault, message):
    with pytest.raises(byways.BywaysError, match=message):
        byways.inject(fault)
