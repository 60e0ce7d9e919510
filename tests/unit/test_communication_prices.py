"""What communication costs, against closed forms and published measurements."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways.cluster.calibration import SLICE_SKEW
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.network.links import Links, Traffic
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.cost.libtpu_flags import ignored_flags

N = 4096
HOST = jax.memory.Space.Host


def shaped(mesh, shape, spec, dtype=jnp.float32):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, spec))


def kinds(estimate):
    return {op["kind"] for op in estimate.costliest_ops}


def across_slices(function, arrays, slices=3):
    """`function` on each slice's own row of arrays of these lengths."""
    mesh = byways.abstract_mesh("v5e-4", slices, {"ici": 4}, {"dcn": slices})
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("dcn"), out_specs=P("dcn"))
    rows = [shaped(mesh, (slices, length), P("dcn")) for length in arrays]
    return byways.estimate(mapped, rows, tpu="v5e-4", slices=slices)


def sum_each(rows):
    return [jax.lax.psum(row, "dcn") for row in rows]


def test_independent_sums_over_dcn_pay_their_latency_together():
    one = across_slices(sum_each, [102_400])
    many = across_slices(sum_each, [1024] * 100)
    assert many.step_seconds == pytest.approx(one.step_seconds, rel=0.1)


def test_dependent_sums_over_dcn_pay_their_latency_in_turn():
    def chain(rows):
        (row,) = rows
        for _ in range(10):
            row = jnp.sin(row + jax.lax.psum(row, "dcn"))
        return row

    one = across_slices(sum_each, [1024])
    assert across_slices(chain, [1024]).dcn_seconds == pytest.approx(10 * one.dcn_seconds, rel=0.01)


def test_independent_small_sums_over_ici_pay_their_latency_together():
    mesh = byways.abstract_mesh("v5e-16", ici={"d": 16})

    def seconds(count):
        rows = [shaped(mesh, (16, 8), P("d"))] * count
        return byways.estimate(lambda xs: [x.sum() for x in xs], rows, tpu="v5e-16").ici_seconds

    assert seconds(50) == pytest.approx(seconds(1), rel=0.1)


@pytest.mark.parametrize("slices", [2, 8])
def test_slices_that_communicate_wait_for_the_slowest(slices):
    def work(rows):
        x = rows[0].reshape(N, N)
        return jax.lax.fori_loop(0, 200, lambda _, y: y @ x, x)

    apart = across_slices(work, [N * N, 8], slices)
    joined = across_slices(lambda rows: (work(rows), sum_each(rows[1:])), [N * N, 8], slices)
    assert apart.dcn_seconds == 0
    expected_seconds = apart.step_seconds * SLICE_SKEW * math.log2(slices)
    assert joined.dcn_seconds == pytest.approx(expected_seconds, rel=0.02)


@pytest.mark.parametrize(("summed", "rest"), [(("b",), set()), (("a", "b"), {"all_reduce"})])
def test_a_psum_that_is_then_cut_is_a_reduce_scatter(summed, rest):
    mesh = byways.abstract_mesh("v5e-16", ici={"a": 4, "b": 4})
    total = jax.shard_map(
        lambda x: jax.lax.psum(x, summed), mesh=mesh, in_specs=P(summed), out_specs=P()
    )
    cut = jax.jit(total, out_shardings=NamedSharding(mesh, P("b")))
    estimate = byways.estimate(cut, shaped(mesh, (16 * N, N), P(summed)), tpu="v5e-16")
    assert kinds(estimate) & {"all_reduce", "reduce_scatter"} == {"reduce_scatter", *rest}


@pytest.mark.parametrize(
    "index",
    [
        lambda x, rows, columns: x.at[rows, columns].set(1.0 * columns),
        lambda x, rows, columns: x[rows, columns],
    ],
    ids=["scatter", "gather"],
)
def test_indices_that_count_along_the_batch_stay_on_their_shard(index):
    mesh = byways.abstract_mesh("v5e-16", ici={"d": 16})
    x = shaped(mesh, (N, 256), P("d"))
    columns = shaped(mesh, (N, 8), P("d"), jnp.int32)

    def ici_seconds(function):
        jitted = jax.jit(function, out_shardings=x.sharding)
        return byways.estimate(jitted, x, columns, tpu="v5e-16").ici_seconds

    assert ici_seconds(lambda x, columns: index(x, jnp.arange(N)[:, None], columns)) == 0
    assert ici_seconds(lambda x, columns: index(x, columns + 1, columns)) > 0


def test_zeros_are_filled_in_their_new_sharding_and_not_gathered():
    mesh = byways.abstract_mesh("v5e-16", ici={"d": 16})
    x = shaped(mesh, (N, N), P("d"))

    def gathered_zeros(_):
        return jax.lax.with_sharding_constraint(jnp.zeros((N, N)), x.sharding)

    whole = jax.jit(gathered_zeros, out_shardings=NamedSharding(mesh, P()))
    assert byways.estimate(whole, x, tpu="v5e-16").ici_seconds == 0


def test_a_transfer_and_a_collective_get_the_same_rate_from_a_link():
    mesh = byways.abstract_mesh("v5e-4", ici={"a": 2, "b": 2})
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    estimate = byways.estimate(gather, shaped(mesh, (8 * N, N), P("b")), tpu="v5e-4")
    half = Traffic(np.array([0]), np.array([1]), np.array([4.0 * 4 * N * N]))
    load = Links(Fleet(parse_slice("v5e-4"), 1), NetworkConfig()).load(half)
    assert estimate.ici_seconds == pytest.approx(load.busy_seconds.max(), rel=0.005)


def test_an_offload_on_v6e_takes_the_measured_time():
    five_gib = jax.ShapeDtypeStruct((5, 1024, 1024, 256), jnp.float32)
    estimate = byways.estimate(lambda x: jax.device_put(x, HOST), five_gib, tpu="v6e-1")
    assert estimate.step_seconds == pytest.approx(0.182361, rel=0.04)


@pytest.mark.parametrize(("tpu", "is_hidden"), [("v6e-4", True), ("v5p-8", False)])
def test_compute_hides_an_offload_except_on_v5p(tpu, is_hidden):
    x = jax.ShapeDtypeStruct((N, N), jnp.bfloat16)

    def offload_beside_matmuls(x):
        return jax.device_put(x, HOST), jax.lax.fori_loop(0, 100, lambda _, y: y @ x, x)

    alone = byways.estimate(lambda x: jax.device_put(x, HOST), x, tpu=tpu).host_seconds
    beside = byways.estimate(offload_beside_matmuls, x, tpu=tpu).host_seconds
    assert (beside < alone / 2) == is_hidden


def test_ignored_flags_are_named_once_each():
    given = ' --xla_a=1  "--xla_b" \\\n--xla_a=2 --xla_c 4'
    assert ignored_flags(given) == ("--xla_a", "--xla_b", "--xla_c")
    assert ignored_flags("") == ()
