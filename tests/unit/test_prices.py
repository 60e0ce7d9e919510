"""Prices against closed forms, through `byways.estimate`."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways.cluster.chips import CHIPS

V5E = CHIPS["v5e"]
MXU_FLOPS = 197e12 * V5E.tuning.mxu_efficiency
HBM_BYTES = 819e9 * V5E.tuning.hbm_efficiency
LINK_BYTES = 45e9 * V5E.tuning.ici_efficiency
N = 8192
on_one_chip = partial(byways.estimate, tpu="v5e-1")


def shaped(*shape, dtype=jnp.bfloat16, on=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=on and NamedSharding(on[0], P(*on[1:])))


def test_a_large_matmul_runs_at_the_mxus_rate():
    estimate = on_one_chip(jnp.matmul, shaped(N, N), shaped(N, N))
    parts = [getattr(estimate, f"{p}_seconds") for p in ("mxu", "memory", "ici", "dcn", "host")]
    assert estimate.flops == 2 * N**3
    assert estimate.step_seconds == pytest.approx(sum(parts))
    assert estimate.step_seconds == pytest.approx(2 * N**3 / MXU_FLOPS, rel=0.01)
    assert estimate.hbm_peak_bytes == 3 * 2 * N * N
    assert "MXU" in estimate.bottleneck


@pytest.mark.parametrize(
    ("tpu", "dtype", "doubled"),
    [
        ("v5e-1", jnp.int8, True),
        ("v5e-1", jnp.float8_e4m3fn, False),
        ("tpu7x-2", jnp.float8_e4m3fn, True),
    ],
)
def test_narrow_types_are_faster_where_the_chip_has_them(tpu, dtype, doubled):
    wide, narrow = (
        byways.estimate(jnp.matmul, *[shaped(N, N, dtype=d)] * 2, tpu=tpu).mxu_seconds
        for d in (jnp.bfloat16, dtype)
    )
    assert wide / narrow == pytest.approx(2 * V5E.tuning.narrow_efficiency if doubled else 1, 0.01)


def test_padding_and_small_batches_are_named():
    padded = on_one_chip(lambda a, b: (a @ b).sum(), shaped(N, 129), shaped(129, N))
    assert padded.mxu_seconds == pytest.approx(2 * N * N * 256 / MXU_FLOPS, rel=0.01)
    assert "Padding" in padded.bottleneck
    assert "batch is too small" in on_one_chip(jnp.matmul, shaped(8, N), shaped(N, N)).bottleneck


def test_a_fused_chain_crosses_hbm_once_each_way():
    estimate = on_one_chip(lambda x: jnp.maximum(2 * x + 1, 0), shaped(N, N, dtype=jnp.float32))
    assert estimate.step_seconds == pytest.approx(2 * 4 * N * N / HBM_BYTES, rel=0.04)


def test_a_loop_is_multiplied_out_and_one_with_no_bound_is_reported():
    x = shaped(N, N)
    assert (
        on_one_chip(lambda x: jax.lax.fori_loop(3, 10, lambda _, y: y @ x, x), x).flops == 14 * N**3
    )
    endless = on_one_chip(
        lambda x: jax.lax.while_loop(lambda y: y[0, 0] > 0, lambda y: y @ x, x), x
    )
    assert "no static bound" in endless.unpriced[0]
    assert "test_prices.py" in endless.unpriced[0]


@pytest.mark.parametrize(
    ("tpu", "axes", "links"),
    [
        ("v5e-256", {"a": 16, "b": 16}, 2),
        ("v5e-64", {"a": 8, "b": 8}, 1),
        ("v5e-256", {"b": 256}, 4),
    ],
)
def test_an_all_gather_uses_the_links_of_its_axes(tpu, axes, links):
    mesh = byways.abstract_mesh(tpu, ici=axes)
    gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
    estimate = byways.estimate(gather, shaped(4 * N, N, on=(mesh, "b")), tpu=tpu)
    received_bytes = 8 * N * N * (1 - 1 / axes["b"])
    assert estimate.ici_seconds == pytest.approx(received_bytes / links / LINK_BYTES, rel=0.02)


def test_independent_compute_hides_a_collective_and_dependent_compute_does_not():
    mesh = byways.abstract_mesh("v5e-4", ici={"d": 4})
    whole, x, w = NamedSharding(mesh, P()), shaped(N, N, on=(mesh, "d")), shaped(N, N, on=(mesh,))
    gather = partial(jax.lax.with_sharding_constraint, shardings=whole)
    apart, chained = (
        byways.estimate(jax.jit(f, out_shardings=whole), x, w, tpu="v5e-4").ici_seconds
        for f in (lambda x, w: (gather(x), w @ w), lambda x, w: gather(x) @ w)
    )
    assert chained > 1e-3
    assert apart == pytest.approx(chained * (1 - V5E.tuning.overlap), abs=1e-6)


def test_tensor_parallelism_over_dcn_is_named():
    def seconds(ici, dcn):
        mesh = byways.abstract_mesh("v5e-4", 2, ici, dcn)
        matmul = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P("dp")))
        shapes = shaped(N, N, on=(mesh, "dp", "tp")), shaped(N, N, on=(mesh, "tp"))
        return byways.estimate(matmul, *shapes, tpu="v5e-4", slices=2)

    within, across = seconds({"dp": 2, "tp": 2}, {"dp": 2}), seconds({"dp": 4, "tp": 1}, {"tp": 2})
    assert within.dcn_seconds == 0
    assert across.dcn_seconds > 10 * within.ici_seconds
    assert "keep tensor parallelism" in across.bottleneck


@pytest.mark.parametrize(
    ("function", "rows"),
    [
        (lambda x: jnp.roll(x, 1024, 0), 1024),
        (lambda x: jnp.cumsum(x, 0), 3 * N // 4),
        (lambda x: jnp.roll(x, 5, 1), 0),
    ],
)
def test_communication_that_shardy_leaves_out(function, rows):
    mesh = byways.abstract_mesh("v5e-16", ici={"a": 4, "b": 4})
    estimate = byways.estimate(function, shaped(N, N, on=(mesh, "b")), tpu="v5e-16")
    halos = sum(op["seconds"] for op in estimate.costliest_ops if op["kind"] == "halo")
    least_seconds = 2 * rows * N / LINK_BYTES
    assert least_seconds <= halos <= 3 * least_seconds


def test_offloading_crosses_pcie_and_frees_hbm():
    estimate = on_one_chip(lambda x: jax.device_put(x, jax.memory.Space.Host), shaped(N, N))
    assert estimate.host_seconds == pytest.approx(2 * N * N / 16e9, rel=0.01)
    assert estimate.hbm_peak_bytes == 2 * N * N


def test_a_results_room_is_lent_only_to_what_fits_in_it():
    def program(x, y):
        square = jax.lax.optimization_barrier(x @ x)
        return y[: N // 4] + square.sum(), y[N // 4 : N // 2] + square.max()

    arguments, square, results = 2, 1, 0.5
    peak_bytes = on_one_chip(program, shaped(N, N), shaped(N, N)).hbm_peak_bytes
    assert peak_bytes == pytest.approx((arguments + square + results) * 2 * N * N, rel=0.001)


@pytest.mark.parametrize("pattern", ["bd,d->bd", "bd,bd->b"])
def test_an_einsum_that_is_no_matmul_costs_its_bytes(pattern):
    other = shaped(N) if pattern.endswith("d") else shaped(N, N)
    estimate = on_one_chip(partial(jnp.einsum, pattern), shaped(N, N), other)
    assert estimate.mxu_seconds == 0
    assert estimate.step_seconds == pytest.approx(4 * N * N / HBM_BYTES, rel=0.1)


def test_donation_and_the_three_verdicts():
    big = shaped(10 * 2**15, 2**14)  # 10 GiB of 15.75
    assert on_one_chip(jnp.sin, big).fits is False
    assert on_one_chip(jax.jit(jnp.sin, donate_argnums=0), big).fits is True
    close = on_one_chip(lambda x: jnp.sort(x, axis=0)[0], shaped(8 * 2**15, 2**14))
    assert (close.fits, close.hbm_verdict) == (None, "too close to call")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: byways.abstract_mesh("v5e-16", ici={"fsdp": 8, "tp": 4}),
            "32.*16.*'fsdp': 4, 'tp': 4",
        ),
        (lambda: byways.abstract_mesh("v5e-16", 2, {"fsdp": 16}), "1.*2 slices.*'dp': 2"),
        (lambda: byways.abstract_mesh("v5e-16", ici={"a": -1, "b": -1}), "only one"),
        (lambda: _estimate_on("v5e-8", 32), "16 devices.*8 devices.*'fsdp': 8"),
        (lambda: _estimate_on("v5e-16", 20), "20.*16.*valid.*32"),
    ],
)
def test_mismatches_give_both_numbers_and_an_alternative(call, message):
    with pytest.raises(byways.BywaysError, match=message):
        call()


def _estimate_on(tpu, rows):
    mesh = byways.abstract_mesh("v5e-16", ici={"fsdp": 16})
    return byways.estimate(jnp.sin, shaped(rows, 8, on=(mesh, "fsdp")), tpu=tpu)
