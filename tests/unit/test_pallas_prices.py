"""A Pallas kernel is priced from its grid, blocks, body and mask."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash
from jax.experimental.pallas.ops.tpu.paged_attention import paged_attention
from jax.sharding import PartitionSpec as P

import byways
from byways.programs.compiler import mosaic

TILE_FLOPS = 2 * 256**3


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def estimate(function, *arguments, tpu="v6e-1"):
    result = byways.estimate(jax.jit(function), *arguments, tpu=tpu)
    assert result.unpriced == ()
    return result


def square(x, out):
    out[...] = jnp.dot(x[...], x[...], preferred_element_type=jnp.float32).astype(out.dtype)


def over_tiles(body, count, **options):
    tile = pl.BlockSpec((256, 256), lambda i: (i, 0))
    shape = shaped(256 * count, 256)
    call = pl.pallas_call(body, shape, grid=(count,), in_specs=[tile], out_specs=tile, **options)
    return call, shape


def attention(mask, heads=8, block=1024):
    blocks = splash.BlockSizes(block_q=block, block_kv=block, block_kv_compute=block)
    masks = splash.MultiHeadMask([mask] * heads)
    return splash.make_splash_mha(masks, head_shards=1, q_seq_shards=1, block_sizes=blocks)


def test_a_block_is_fetched_whenever_its_index_changes():
    """On v5e this took 35.0 ms (keras-io pull request 2284). It reads one operand 64 times."""
    n = 8192

    def product(a, b, c):
        c[...] = jnp.maximum(a[...] @ b[...], 0)

    matrix = shaped(n, n, dtype=jnp.float32)
    strips = pl.pallas_call(
        product,
        matrix,
        grid=(n // 128, n // 128),
        in_specs=[
            pl.BlockSpec((128, n), lambda i, j: (i, 0)),
            pl.BlockSpec((n, 128), lambda i, j: (0, j)),
        ],
        out_specs=pl.BlockSpec((128, 128), lambda i, j: (i, j)),
    )
    result = estimate(strips, matrix, matrix, tpu="v5e-1")
    assert result.flops == 2 * n**3
    assert 0.035 / 1.6 < result.step_seconds < 0.035 * 1.6


def test_the_body_counts_and_a_declared_cost_does_not():
    hint = pl.CostEstimate(flops=10**15, transcendentals=0, bytes_accessed=0)
    result = estimate(*over_tiles(square, 4, cost_estimate=hint))
    assert (result.flops, result.assumed) == (4 * TILE_FLOPS, ())


def test_a_kernel_that_cannot_be_read_costs_what_it_declares(monkeypatch):
    def unreadable(*_, **__):
        raise ValueError("another version of Mosaic")

    monkeypatch.setattr(mosaic, "_read_kernel", unreadable)
    hint = pl.CostEstimate(flops=2**40, transcendentals=0, bytes_accessed=0)
    result = estimate(*over_tiles(square, 4, cost_estimate=hint))
    assert result.flops == 2**40
    assert "cost_estimate" in result.assumed[0]
    undeclared = byways.estimate(*over_tiles(square, 4), tpu="v6e-1")
    assert "no cost_estimate" in undeclared.unpriced[0]


@pytest.mark.parametrize("count", [64, 2**22])
def test_skipped_steps_do_no_work_even_in_a_huge_grid(count):
    def body(x, out):
        pl.when(pl.program_id(0) % 4 == 0)(lambda: square(x, out))

    flops = estimate(*over_tiles(body, count)).flops
    assert flops == pytest.approx(count / 4 * TILE_FLOPS, rel=0.02)


def test_only_one_of_two_opposite_branches_on_data_runs():
    def body(flags, x, out):
        flag = flags[pl.program_id(0)] > 0
        pl.when(flag)(lambda: square(x, out))
        pl.when(~flag)(lambda: square(x, out))

    tile = pl.BlockSpec((256, 256), lambda i, flags: (i, 0))
    grid = pltpu.PrefetchScalarGridSpec(1, grid=(8,), in_specs=[tile], out_specs=tile)
    call = pl.pallas_call(body, shaped(2048, 256), grid_spec=grid)
    result = estimate(call, shaped(8, dtype=jnp.int32), shaped(2048, 256))
    assert result.flops == 8 * TILE_FLOPS
    assert "branches on data" in result.assumed[0]


def test_a_loop_costs_its_trips_in_each_step():
    def body(x, out):
        pl.loop(0, pl.program_id(0))(lambda _: square(x, out))

    assert estimate(*over_tiles(body, 10)).flops == sum(range(10)) * TILE_FLOPS


def test_both_cores_of_a_chip_share_only_a_parallel_grid():
    def mxu_seconds(semantics):
        params = pltpu.CompilerParams(dimension_semantics=(semantics,))
        return estimate(*over_tiles(square, 64, compiler_params=params), tpu="v5p-8").mxu_seconds

    assert mxu_seconds("arbitrary") == pytest.approx(2 * mxu_seconds("parallel"))


def test_splash_attention_skips_the_blocks_that_its_mask_leaves_empty():
    shape = (16384, 16384)
    masks = splash.FullMask(shape), splash.CausalMask(shape), splash.LocalMask(shape, (1024, 0), 0)
    arrays = [shaped(8, 16384, 128)] * 3
    full, causal, local = (estimate(attention(mask).__call__, *arrays) for mask in masks)
    block_flops = 8 * 4 * 1024**2 * 128
    assert [each.flops / block_flops for each in (full, causal, local)] == [256, 136, 31]
    assert full.step_seconds > 1.5 * causal.step_seconds > 3 * local.step_seconds
    assert causal.assumed == ()


def test_a_mask_is_followed_through_a_loop_and_shard_map():
    mesh = byways.abstract_mesh("v6e-4", ici={"batch": 4})
    kernel = attention(splash.CausalMask((1024, 1024)), heads=2, block=256)

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("batch")), out_specs=P("batch"), check_vma=False)
    def layer(kernel, x):
        return jax.vmap(kernel)(x, x, x)

    def model(x):
        return jax.lax.scan(lambda x, _: (layer(kernel, x), None), x, length=3)[0]

    sharding = jax.NamedSharding(mesh, P("batch"))
    x = jax.ShapeDtypeStruct((4, 2, 1024, 128), jnp.bfloat16, sharding=sharding)
    assert estimate(model, x, tpu="v6e-4").flops == 3 * 2 * 10 * 4 * 256**2 * 128


def test_a_grouped_matmul_uses_its_group_sizes_or_says_what_it_assumed():
    def product(lhs, rhs, sizes):
        return megablox.gmm(lhs, rhs, sizes, tiling=(256, 256, 256))

    arrays = shaped(8192, 256), shaped(4, 256, 256)
    sizes = np.array([256, 0, 512, 256], np.int32)
    known = estimate(lambda lhs, rhs: product(lhs, rhs, sizes), *arrays)
    assert (known.flops, known.assumed) == (4 * TILE_FLOPS, ())
    unknown = estimate(product, *arrays, shaped(4, dtype=jnp.int32))
    assert unknown.flops == (32 + 3) * TILE_FLOPS  # two groups share the tile at each boundary
    assert "at random" in unknown.assumed[0]


def test_a_pipeline_in_the_body_costs_what_the_same_grid_does():
    tile = pl.BlockSpec((256, 256), lambda i: (i, 0))
    in_hbm = pl.BlockSpec(memory_space=pl.ANY)

    def body(x, out):
        pltpu.emit_pipeline(square, grid=(2048,), in_specs=[tile], out_specs=[tile])(x, out)

    on_grid, shape = over_tiles(square, 2048)
    by_hand = estimate(pl.pallas_call(body, shape, in_specs=[in_hbm], out_specs=in_hbm), shape)
    assert by_hand.flops == pytest.approx(2048 * TILE_FLOPS)
    assert by_hand.step_seconds == pytest.approx(estimate(on_grid, shape).step_seconds, rel=0.05)


def test_a_copy_that_the_body_waits_for_at_once_is_not_hidden():
    def body(x, out, scratch):
        pltpu.sync_copy(x.at[pl.ds(256 * pl.program_id(0), 256)], scratch)
        square(scratch, out)

    on_grid, shape = over_tiles(square, 2048)
    waiting = pl.pallas_call(
        body,
        shape,
        grid=(2048,),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        out_specs=pl.BlockSpec((256, 256), lambda i: (i, 0)),
        scratch_shapes=[pltpu.VMEM((256, 256), jnp.bfloat16)],
    )
    assert estimate(waiting, shape).step_seconds > 1.1 * estimate(on_grid, shape).step_seconds


def test_paged_attention_is_taken_to_read_its_whole_cache():
    pages = shaped(2, 4 * 32, 16, 128)
    result = estimate(
        lambda *arrays: paged_attention(*arrays, pages_per_compute_block=4),
        shaped(4, 16, 128),
        pages,
        pages,
        shaped(4, dtype=jnp.int32),
        shaped(4, 32, dtype=jnp.int32),
    )
    assert result.flops == pytest.approx(4 * 4 * 16 * 512 * 128)
    assert any("reads its arrays in HBM once" in note for note in result.assumed)


def test_a_kernel_can_ask_about_its_chip():
    def as_wide_as_the_mxu(x):
        return x[:, : pltpu.get_tpu_info().mxu_column_size] + 1

    peaks = [estimate(as_wide_as_the_mxu, shaped(256, 256), tpu=t) for t in ("v5e-1", "v6e-1")]
    assert peaks[1].hbm_peak_bytes - peaks[0].hbm_peak_bytes == 256 * 128 * 2
