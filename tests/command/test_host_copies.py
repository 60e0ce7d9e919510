"""Copies between a host and its chip take the same time, whoever asks for them."""

import pytest

COPIES = """
import jax, numpy as np, byways
def time(work):
    start = byways.now()
    jax.block_until_ready(work())
    print(byways.now() - start)
ones = np.ones(2**25, np.float32)
x = jax.block_until_ready(jax.device_put(ones))
time(lambda: jax.device_put(ones))
time(lambda: jax.device_put(x, x.sharding.with_memory_kind("pinned_host")))
time(lambda: np.asarray(x))
"""


def test_an_upload_and_a_read_cross_pcie_as_fast_as_an_offload(byways):
    options = ("--embedded", "--tpu", "v6e-1", "--set", "network.client_gbps=8000")
    run = byways("run", *options, "--", "python", "-c", COPIES).finish()
    upload, offload, read = map(float, run.stdout.split())
    assert [upload, read] == pytest.approx([offload, offload], rel=0.03)
