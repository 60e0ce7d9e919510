"""Colocated Python, on a slice whose four hosts are two actors."""

import threading

import jax
import numpy as np
import pytest
from jax.experimental.colocated_python import (
    colocated_cpu_devices,
    colocated_python,
    colocated_python_class,
)
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways

ROWS = P(("x", "y"))


@pytest.fixture
def x(slices):
    cpus = colocated_cpu_devices(slices[1])
    return jax.device_put(
        jax.device_put(np.arange(16), NamedSharding(slices[1], ROWS)), NamedSharding(cpus, ROWS)
    )


def test_each_host_runs_it_on_its_own_shards(x, slices):
    @colocated_python
    def describe(x):
        rows = [
            jax.device_put(np.array([[s.data[0], threading.get_native_id()]]), s.device)
            for s in x.addressable_shards
        ]
        return x + 1, jax.make_array_from_single_device_arrays((16, 2), x.sharding, rows)

    more, rows = describe(x)
    numbers, threads = np.asarray(rows).T
    np.testing.assert_array_equal(numbers, np.arange(16))
    assert np.unique(threads, return_counts=True)[1].tolist() == [8, 8]
    assert threading.get_native_id() not in threads
    assert jax.device_put(more, NamedSharding(slices[1], ROWS)).sum() == 136


def test_an_object_keeps_its_state_and_takes_strings(x):
    @colocated_python_class
    class Tally:
        def __init__(self):
            self.total = 0

        def add(self, x, word):
            self.total += len(np.asarray(word.addressable_shards[0].data).item())
            return x + self.total

    word = jax.device_put(
        np.array("four", np.dtypes.StringDType()), NamedSharding(x.sharding.mesh, P())
    )
    tally = Tally()
    assert [np.asarray(tally.add(x, word))[0] for _ in range(3)] == [4, 8, 12]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: 1 / 0, "ZeroDivisionError"),
        (lambda x: x.sum().block_until_ready(), "failed on a host"),
    ],
)
def test_its_errors_reach_the_script(function, message, x):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        colocated_python(function)(x)


def test_it_has_no_effects_on_a_slice_that_is_down(x, tmp_path):
    def touch(x):
        (tmp_path / "touched").touch()
        return x

    touch = colocated_python(touch).specialize(out_specs_fn=lambda x: x)
    byways.inject("slice-down slice=1 for=1s")
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        touch(x).block_until_ready()
    byways.sleep(2)
    assert not (tmp_path / "touched").exists()


def test_jit_on_cpu_devices_and_their_pinned_memory(x):
    doubled = jax.jit(lambda x: 2 * x)(x)
    pinned = jax.device_put(doubled, x.sharding.with_memory_kind("pinned_host"))
    assert {device.device_kind for device in pinned.devices()} == {"cpu"}
    assert pinned.sharding.memory_kind == "pinned_host"
    np.testing.assert_array_equal(pinned, 2 * np.arange(16))
