"""What cannot be emulated is refused with a workaround, and the fleet goes on working."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import byways

X = np.ones((8, 128), np.float32)


UNSUPPORTED = {
    "my_kernel.*replace it": jax.ffi.ffi_call("my_kernel", jax.ShapeDtypeStruct(X.shape, X.dtype)),
}


@pytest.mark.parametrize("message", UNSUPPORTED)
def test_unsupported_operations(message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message) as raised:
        jax.block_until_ready(jax.jit(UNSUPPORTED[message])(X))
    for slice_loss in ("DATA_LOSS", "DEADLINE_EXCEEDED", "NOT_FOUND", "INTERNAL"):
        assert slice_loss not in str(raised.value)
    assert jnp.sum(X) == X.size


def test_starting_the_same_fleet_again_keeps_its_arrays(fleet):
    x = jnp.arange(3)
    byways.start(tpu="v5e-16", slices=3, config=fleet, embedded=True)
    assert x.sum() == 3


def test_a_bad_start_leaves_the_fleet_running():
    with pytest.raises(byways.BywaysError, match=r"fleet\.tpu.*v5e-17"):
        byways.start(tpu="v5e-17")
    assert len(jax.devices()) == 48


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: byways.sleep(-1), "valid are 0"),
        (lambda: byways.sleep(float("nan")), "valid are 0"),
        (lambda: byways.record("loss", X), r"one number.*\(8, 128\)"),
        (lambda: byways.record("loss", "0.5"), "one number"),
        (lambda: byways.record(0.5, "loss"), "string as its name"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
