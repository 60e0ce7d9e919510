"""Simulated time, as a script sees it."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways

from slow_work import long_work

DCN_BYTES_PER_SECOND_PER_CHIP = 25e9 / 8 * 4096 / 4258  # less MRC's headers


def elapsed(work):
    start = byways.now()
    jax.block_until_ready(work())
    return byways.now() - start


@pytest.fixture
def inputs(slices):
    ones = np.ones((256, 256), np.float32)
    return jax.block_until_ready([jax.device_put(ones, NamedSharding(m, P())) for m in slices])


def test_independent_slices_overlap_and_a_chain_does_not(inputs):
    def chain():
        x = inputs[0]
        for like in inputs:
            x = long_work(jax.device_put(x, like.sharding))
        return x

    one = elapsed(lambda: long_work(inputs[0]))
    assert one > 0.1
    assert elapsed(lambda: [long_work(x) for x in inputs]) == pytest.approx(one, rel=0.01)
    assert elapsed(lambda: [long_work(inputs[0]) for _ in inputs]) == pytest.approx(
        3 * one, rel=0.02
    )
    assert elapsed(chain) == pytest.approx(3 * one, rel=0.02)


def test_work_goes_on_while_the_client_sleeps(inputs):
    assert elapsed(lambda: (long_work(inputs[0]), byways.sleep(3600))) == pytest.approx(
        3600, abs=1e-3
    )


def test_a_copy_between_slices_runs_at_the_dcn_rate_and_two_share_it(slices):
    data = np.zeros((16, 2**19), np.float32)
    there = [NamedSharding(mesh, P(("x", "y"))) for mesh in slices]
    x = jax.block_until_ready(jax.device_put(data, there[0]))
    sending_seconds = data.nbytes / 16 / (DCN_BYTES_PER_SECOND_PER_CHIP)
    one = elapsed(lambda: jax.device_put(x, there[1]))
    two = elapsed(lambda: [jax.device_put(x, sharding) for sharding in there[1:]])
    dispatch_and_three_crossings = 50e-6 + 3 * 50e-6
    assert one == pytest.approx(sending_seconds + dispatch_and_three_crossings, rel=0.01)
    assert two - one == pytest.approx(sending_seconds, rel=0.01)


def test_a_thousand_collective_steps_dispatched_without_waiting(slices):
    step = jax.jit(lambda x: x + jnp.sum(x * 0 + 1) / x.size)
    x = jax.device_put(np.zeros(16, np.float32), NamedSharding(slices[0], P(("x", "y"))))
    for _ in range(1000):
        x = step(x)
    np.testing.assert_array_equal(x, np.full(16, 1000))


def test_polling_ends(inputs):
    start, result = byways.now(), long_work(inputs[0])
    while not result.is_ready():
        pass
    assert byways.now() - start > 0.1


def test_wait_any_picks_in_simulated_time(inputs):
    one, start = elapsed(lambda: long_work(inputs[0])), byways.now()
    slow, quick = long_work(long_work(inputs[0])), long_work(inputs[1])
    assert byways.wait_any([{"both": (slow, quick)}, [quick, 7], slow]) == 1
    assert byways.now() - start == pytest.approx(one, rel=0.02)
    byways.sleep(10 * one)
    assert [byways.wait_any([slow, quick]), byways.wait_any([slow, slow])] == [1, 0]
    byways.inject("slice-down slice=2 at=1ms for=1ms")
    assert byways.wait_any([long_work(inputs[0]), long_work(inputs[2])]) == 1
    byways.sleep(1)
    with pytest.raises(ValueError, match="at least one"):
        byways.wait_any([])


def test_the_pytest_fixture_shares_the_fleet(request, fleet):
    request.applymarker(pytest.mark.byways(tpu="v5e-16", slices=3, config=fleet, embedded=True))
    before = byways.now()
    assert len(request.getfixturevalue("byways_fleet")) == 48
    assert byways.now() >= before > 0


def test_wait_any_leaves_other_threads_copies_alone(inputs):
    copies, stop = [], threading.Event()

    def copy_until_stopped():
        while not stop.wait(0.002):
            copies.append(jax.device_put(slow, slow.sharding, may_alias=False))

    key = jax.device_put(jax.random.key(0), jax.devices()[40]).block_until_ready()
    slow = inputs[0]
    for _ in range(3):
        slow = long_work(slow)
    (copier := threading.Thread(target=copy_until_stopped)).start()
    start = byways.now()
    choices = [byways.wait_any([slow, (inputs[1], key)]) for _ in range(30)]
    stop.set()
    copier.join()
    assert copies
    assert (choices, byways.now() - start < 1) == ([1] * 30, True)
    jax.block_until_ready(copies)
