"""These tests share one embedded fleet, started with `byways.start` in pytest's own process."""

import jax
import numpy as np
import pytest

import byways


@pytest.fixture(scope="session", autouse=True)
def fleet(tmp_path_factory):
    """Three slices of four hosts, each slice on two host actors."""
    config = tmp_path_factory.mktemp("fleet") / "ray_config.yaml"
    config.write_text("ray: {max_host_processes: 6}")
    byways.start(tpu="v5e-16", slices=3, config=config, embedded=True)
    return config


@pytest.fixture
def slices():
    """A 4x4 mesh for each slice."""
    return [jax.sharding.Mesh(d, ("x", "y")) for d in np.reshape(jax.devices(), (3, 4, 4))]
