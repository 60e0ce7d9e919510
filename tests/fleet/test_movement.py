"""Copies, reshards and host memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.arange(48 * 32, dtype=np.float32).reshape(48, 32)


def check(array, sharding, data=X):
    assert array.sharding.is_equivalent_to(sharding, data.ndim)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, data[shard.index])
    np.testing.assert_array_equal(array + 1, data + 1)


def test_devices_look_like_a_multislice_reservation():
    devices = jax.devices()
    assert jax.default_backend() == "tpu"
    assert devices == jax.devices("tpu") == jax.local_devices()
    assert {d.device_kind for d in devices} == {"TPU v5 lite"}
    assert len({(d.slice_index, tuple(d.coords)) for d in devices}) == 48
    mesh = mesh_utils.create_hybrid_device_mesh((1, 4, 4), (3, 1, 1))
    assert [{d.slice_index for d in part.flat} for part in mesh] == [{0}, {1}, {2}]


@pytest.mark.parametrize("spec", [P(), P("x"), P("y", "x"), P(None, ("x", "y"))], ids=str)
def test_device_put_between_slices(spec, slices):
    x = jax.device_put(X, NamedSharding(slices[0], P("y", "x"))) * 1
    target = NamedSharding(slices[2], spec)
    check(jax.device_put(x, target), target)


@pytest.mark.parametrize("kind", ["pinned_host", "unpinned_host"])
def test_host_memory(kind, slices):
    device = NamedSharding(slices[1], P("x"))
    host = device.with_memory_kind(kind)
    parked = jax.device_put(jax.device_put(X, device), host)
    assert parked.sharding.memory_kind == kind
    doubled = jax.jit(lambda x: 2 * jax.device_put(x, device), out_shardings=host)(parked)
    assert doubled.sharding.memory_kind == kind
    check(jax.device_put(doubled, device), device, 2 * X)


def test_assembling_shards_from_different_programs(slices):
    sharding = NamedSharding(slices[0], P(("x", "y")))
    parts = [jax.device_put(X[i], d) for d, i in sharding.devices_indices_map(X.shape).items()]
    parts[5] = jnp.abs(parts[5])
    whole = jax.make_array_from_single_device_arrays(X.shape, sharding, parts)
    del parts
    check(whole, sharding)
    assert whole.sum() == X.sum()


def test_arrays_cross_between_the_fleet_and_the_clients_cpu(slices):
    sharding = NamedSharding(slices[0], P("x"))
    on_cpu = jax.device_put(jax.device_put(X, sharding), jax.devices("cpu")[0])
    check(jax.device_put(on_cpu, sharding), sharding)


class TestPathwaysutils:
    @pytest.fixture(autouse=True)
    def _initialized(self):
        pytest.importorskip("pathwaysutils").initialize()

    @pytest.mark.parametrize(
        "module", ["pathwaysutils.reshard", "pathwaysutils.experimental.reshard"]
    )
    def test_reshard_to_fewer_devices(self, module, slices):
        x = jax.device_put(X, NamedSharding(slices[0], P("x", "y")))
        target = NamedSharding(Mesh(slices[1].devices[:2], ("x", "y")), P("y"))
        check(pytest.importorskip(module).reshard({"x": x}, {"x": target})["x"], target)

    def test_split_and_concatenate(self):
        from pathwaysutils.experimental.concatenate_by_mesh_axis import concatenate_by_mesh_axis
        from pathwaysutils.experimental.split_by_mesh_axis import split_by_mesh_axis

        sharding = NamedSharding(Mesh(np.reshape(jax.devices(), (3, 16)), ("s", "d")), P("s", "d"))
        parts = split_by_mesh_axis(jax.device_put(X, sharding), "s")
        assert [{d.slice_index for d in part.devices()} for part in parts] == [{0}, {1}, {2}]
        np.testing.assert_equal(jax.device_get(parts), np.split(X, 3))
        check(concatenate_by_mesh_axis([part + 1 for part in parts], "s"), sharding, X + 1)

    def test_orbax_checkpoint(self, slices, tmp_path):
        ocp = pytest.importorskip("orbax.checkpoint")
        target = NamedSharding(slices[1], P("y"))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(
                tmp_path / "c", {"x": jax.device_put(X, NamedSharding(slices[0], P("x")))}
            )
            checkpointer.wait_until_finished()
            like = {"x": jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=target)}
            check(checkpointer.restore(tmp_path / "c", like)["x"], target)


def test_thousands_of_shards_go_up_and_come_down_at_once(slices):
    rows = NamedSharding(slices[0], P(("x", "y")))
    data = [np.arange(16, dtype=np.float32) + i for i in range(200)]
    np.testing.assert_equal(jax.device_get(jax.device_put(data, rows)), data)
