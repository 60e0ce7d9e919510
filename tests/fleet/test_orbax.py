"""Orbax's v1 API, and Pathways' persistence requests for one array."""

import datetime

import jax
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways._client.connection import Connection

ocp = pytest.importorskip("orbax.checkpoint.experimental.v1")
X = np.arange(64 * 8, dtype=np.float32).reshape(64, 8)


@pytest.fixture
def state(slices):
    return {"x": jax.device_put(X, NamedSharding(slices[0], P("x")))}


@pytest.fixture
def like(slices):
    """On another slice than `state`, and cut along another axis."""
    sharding = NamedSharding(slices[1], P(None, "y"))
    return {"x": jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=sharding)}


@pytest.fixture
def spans(monkeypatch):
    """The names of the spans that the fleet has been told of."""
    names = []
    span = Connection.span

    def note(self, name, *args):
        names.append(name)
        return span(self, name, *args)

    monkeypatch.setattr(Connection, "span", note)
    return names


@pytest.fixture(params=["0", "1"], ids=["through the client", "with persistence"])
def each_handler(request, monkeypatch):
    monkeypatch.setenv("ENABLE_PATHWAYS_PERSISTENCE", request.param)


def check(restored, like):
    assert restored["x"].sharding == like["x"].sharding
    np.testing.assert_array_equal(restored["x"], X)


@pytest.mark.usefixtures("each_handler")
def test_save_and_load(state, like, spans, tmp_path):
    ocp.save(tmp_path / "c", state)
    check(ocp.load(tmp_path / "c", like), like)
    assert spans == ["checkpoint", "restore"]


@pytest.mark.usefixtures("each_handler")
def test_checkpointables_saved_in_the_background(state, like, spans, tmp_path):
    ocp.save_checkpointables_async(tmp_path / "c", {"model": state}).result()
    check(ocp.load_checkpointables(tmp_path / "c", {"model": like})["model"], like)
    assert spans == ["checkpoint", "restore"]


def test_a_training_checkpointer_marks_only_the_steps_that_it_saves(state, like, spans, tmp_path):
    policy = ocp.training.save_decision_policies.SpecificStepsPolicy([2])
    with ocp.training.Checkpointer(tmp_path, save_decision_policy=policy) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state)
        check(checkpointer.load(2, like), like)
    assert spans == ["checkpoint", "restore"]


@pytest.mark.usefixtures("each_handler")
def test_a_fault_finds_a_save(state, tmp_path):
    byways.inject("slice-down slice=0 during=checkpoint for=1s")
    with pytest.raises(jax.errors.JaxRuntimeError, match="DATA_LOSS"):
        ocp.save(tmp_path / "c", state)
    byways.sleep(90)
    assert not (tmp_path / "c").exists()


def test_persistence_requests_for_one_array(state, like, tmp_path):
    from orbax.checkpoint._src.serialization import cloud_pathways_helper as requests
    from orbax.checkpoint._src.serialization.cloud_pathways_plugin_executable import (
        PluginExecutable,
    )

    timeout = datetime.timedelta(minutes=1)
    write = requests.get_write_request(str(tmp_path), "x", state["x"], timeout)
    _, written = PluginExecutable(write).call([state["x"]])
    written.result()

    sharding = like["x"].sharding
    devices = sharding.mesh.devices
    read = requests.get_read_request(
        str(tmp_path), "x", X.dtype, X.shape, sharding, devices, timeout
    )
    [restored], was_read = PluginExecutable(read).call(
        out_shardings=[sharding], out_avals=[jax.core.ShapedArray(X.shape, X.dtype)]
    )
    was_read.result()
    check({"x": restored}, like)
