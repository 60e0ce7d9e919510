"""Every prediction has a range, and any sequence length has a fair price."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import byways
from byways._estimate import inputs
from byways._estimate.result import estimate_workload
from byways.cluster.config.schema import NetworkConfig
from byways.programs.cost.capacity import peak_range, verdict
from byways.programs.models import attention

SQUARE = jax.ShapeDtypeStruct((4096, 4096), jnp.float32)


def llama(seq_len):
    job = {"model": "llama3.1-8b", "tpu": "v6e-8", "seq_len": seq_len}
    return estimate_workload(inputs.make_workload(job), NetworkConfig())


@pytest.fixture(scope="module")
def dense():
    return llama(2048)


def test_a_dense_transformers_range_is_narrow_and_printed(dense):
    low, high = dense.step_seconds_range
    assert 0.85 < low / dense.step_seconds < 1 < high / dense.step_seconds < 1.16
    assert dense.hbm_peak_bytes_range[0] < dense.hbm_peak_bytes < dense.hbm_peak_bytes_range[1]
    assert str(dense).count(" to ") >= 2


def test_work_that_nothing_measured_widens_the_range_and_is_named():
    known, unknown = (
        byways.estimate(jax.jit(function), SQUARE, tpu="v5e-1")
        for function in (lambda x: x @ x, jnp.fft.fft)
    )
    ratios = [e.step_seconds_range[1] / e.step_seconds for e in (known, unknown)]
    assert ratios[1] > 1.5 * ratios[0]
    assert known.outside_measured_ground == []
    assert unknown.outside_measured_ground[0].startswith("FFTs")


def test_it_fits_if_the_top_does_and_overflows_if_the_bottom_does():
    low, high = peak_range(1000, 400)
    capacities = (low - 1, low, high - 1, high)
    verdicts = [verdict(1000, 400, capacity) for capacity in capacities]
    assert verdicts == ["overflows", "too close to call", "too close to call", "fits"]


def test_a_sequence_one_token_short_costs_about_as_much(dense):
    assert 0.9 < llama(2047).step_seconds / dense.step_seconds < 1.15


def test_attention_over_part_of_a_block():
    q, k, v = np.random.default_rng(0).normal(size=(3, 1, 1031, 4)).astype(np.float32)
    padded = map(attention._in_whole_blocks, (q, k, v))
    got = attention._blockwise(*padded, jnp.int32(0), 1)[0, :1031]
    scores = np.where(np.tri(1031, dtype=bool), q[0] @ k[0].T, -np.inf)
    np.testing.assert_allclose(got, jax.nn.softmax(scores) @ v[0], atol=1e-5)
