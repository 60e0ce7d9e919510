"""Pallas TPU kernels give real values with no change, and keep their price."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.experimental.pallas.ops.tpu import megablox
from jax.experimental.pallas.ops.tpu import splash_attention as splash

import byways

RANDOM = np.random.default_rng(0)
DATA = RANDOM.normal(size=(32, 128)).astype("f4")
IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def like(array):
    return jax.ShapeDtypeStruct(array.shape, array.dtype)


def double(source, target):
    target[...] = 2 * source[...]


def on_four_devices(function):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), "d")
    spec = jax.P("d")
    return jax.jit(
        jax.shard_map(function, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )


def test_splash_attention_inside_shard_map():
    q, k, v = RANDOM.normal(size=(3, 4, 256, 128)).astype("f4") / 4
    mask = splash.MultiHeadMask([splash.CausalMask((256, 256))])
    attend = on_four_devices(splash.make_splash_mha(mask, head_shards=1, q_seq_shards=1))
    weights = np.exp(q @ k.transpose(0, 2, 1)) * np.tri(256)
    np.testing.assert_allclose(attend(q, k, v), weights / weights.sum(-1)[..., None] @ v, atol=1e-4)


def test_megablox_and_its_gradient():
    lhs, *rhs = RANDOM.normal(size=(3, 128, 128)).astype("f4") / 8
    sizes = np.int32([40, 88])

    def gradient(matmul):
        loss = jax.grad(lambda a, b: (matmul(a, b, sizes) ** 2).sum(), argnums=(0, 1))
        return jax.jit(loss)(lhs, np.stack(rhs))

    for found, expected in zip(gradient(megablox.gmm), gradient(jax.lax.ragged_dot), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-3)


def pipelined_double(source, target, **options):
    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    pipeline = pltpu.emit_pipeline(
        double, grid=(4,), in_specs=[block], out_specs=[block], **options
    )
    pipeline(source, target)


@pytest.mark.parametrize("data", [DATA, DATA[:28]], ids=["even", "uneven"])
def test_a_pipeline_of_dmas(data):
    call = pl.pallas_call(pipelined_double, like(data), in_specs=[IN_HBM], out_specs=IN_HBM)
    np.testing.assert_array_equal(call(data), 2 * data)


def test_a_pipeline_traced_as_a_primitive():
    call = pl.pallas_call(pipelined_double, like(DATA), in_specs=[IN_HBM], out_specs=IN_HBM)
    jax.config.update("jax_use_emit_pipeline_primitive", val=True)
    try:
        np.testing.assert_array_equal(call(DATA), 2 * DATA)
    finally:
        jax.config.update("jax_use_emit_pipeline_primitive", val=False)


def test_packing_and_unpacking():
    def kernel(low, high, packed, unpacked):
        packed[...] = pltpu.pack_elementwise([low[...], high[...]], packed_dtype=jnp.int16)
        unpacked[...] = pltpu.unpack_elementwise(
            packed[...], index=1, packed_dtype=jnp.int16, unpacked_dtype=jnp.int32
        )

    low, high = RANDOM.integers(-(2**15), 2**15, size=(2, 8, 128), dtype="i4")
    words = np.stack([low, high], axis=-1).astype("i2").view("u4")[..., 0]
    call = jax.jit(pl.pallas_call(kernel, (like(words), like(high)), metadata={"does": "packing"}))
    packed, unpacked = call(low, high)
    np.testing.assert_array_equal(packed, words)
    np.testing.assert_array_equal(unpacked, high)
    assert '"does":"packing"' in call.lower(low, high).compile().as_text()


def test_a_dma_of_computed_size_from_a_reshaped_array():
    def kernel(count, source, target):
        target[...] = jnp.zeros_like(target)
        tiles = source.reshape(4, 8, 128).at[pl.ds(1, count[0])]
        pltpu.sync_copy(tiles, target.reshape(4, 8, 128).at[pl.ds(2, count[0])])

    in_smem = pl.BlockSpec(memory_space=pltpu.SMEM)
    result = pl.pallas_call(kernel, like(DATA), in_specs=[in_smem, IN_HBM])(np.int32([1]), DATA)
    np.testing.assert_array_equal(result, np.pad(DATA[8:16], ((16, 8), (0, 0))))


def cores(count):
    create = getattr(pltpu, "TensorCoreMesh", None) or pltpu.create_tensorcore_mesh
    return create(axis_name="core", num_cores=count)


def test_two_cores_share_a_pipeline():
    kernel = partial(pipelined_double, core_axis_name="core", dimension_semantics=(pltpu.PARALLEL,))
    np.testing.assert_array_equal(
        jax.jit(pl.kernel(kernel, like(DATA), mesh=cores(2)))(DATA), 2 * DATA
    )


def test_a_kernel_may_write_to_its_input():
    def kernel(source, *outputs):
        pipelined_double(source, source)

    @jax.jit
    def through_a_ref(data):
        ref = jax.new_ref(data)
        pl.kernel(kernel, (), mesh=cores(1))(ref)
        return ref[...]

    aliased = pl.pallas_call(
        kernel, like(DATA), in_specs=[IN_HBM], out_specs=IN_HBM, input_output_aliases={0: 0}
    )
    np.testing.assert_array_equal(through_a_ref(DATA), 2 * DATA)
    np.testing.assert_array_equal(aliased(DATA), 2 * DATA)


def pass_right(shard):
    def kernel(source, target, sent, received):
        right = jax.lax.rem(jax.lax.axis_index("d") + 1, 4)
        copy = pltpu.make_async_remote_copy(source, target, sent, received, device_id=(right,))
        copy.start()
        copy.wait()

    semaphores = [pltpu.SemaphoreType.DMA] * 2
    return pl.pallas_call(
        kernel, like(shard), in_specs=[IN_HBM], out_specs=IN_HBM, scratch_shapes=semaphores
    )(shard)


def test_independent_remote_dmas_in_loops_and_branches():
    @on_four_devices
    def shift(shard):
        twice = jax.lax.fori_loop(0, 2, lambda _, v: pass_right(v), shard)
        once = jax.lax.cond(shard[0, 0] < 100, pass_right, lambda v: v, shard)
        return twice + once + pass_right(-2 * shard)

    start = byways.now()
    result = np.asarray(shift(DATA))
    np.testing.assert_allclose(result, np.roll(DATA, 16, 0) - np.roll(DATA, 8, 0), atol=1e-5)
    assert byways.now() - start < 0.005  # the interpreter's callbacks are free


def test_the_price_is_the_kernels_and_not_the_interpreters():
    block = pl.BlockSpec((8, 128), lambda i: (i, 0))
    call = jax.jit(pl.pallas_call(double, like(DATA), grid=(4,), in_specs=[block], out_specs=block))
    assert call.lower(DATA).compile().cost_analysis()["bytes accessed"] == 2 * DATA.nbytes


def test_an_exported_kernel_runs():
    exported = jax.export.export(jax.jit(pl.pallas_call(double, like(DATA))))(DATA)
    np.testing.assert_array_equal(exported.call(DATA), 2 * DATA)


def test_mosaic_still_checks_blocks():
    block = pl.BlockSpec((4, 64), lambda i: (i, 0))
    with pytest.raises(ValueError, match="divisible by 8 and 128"):
        pl.pallas_call(double, like(DATA), grid=(8,), in_specs=[block], out_specs=block)(DATA)


def test_the_hardwares_random_bits_are_refused_and_not_made_up():
    def kernel(target):
        pltpu.prng_seed(1)
        target[...] = pltpu.prng_random_bits(target.shape)

    with pytest.raises(jax.errors.JaxRuntimeError, match="random number generator"):
        pl.pallas_call(kernel, jax.ShapeDtypeStruct((8, 128), jnp.int32))()
