"""What XLA fuses, copies and multiplies twice, as the estimate shows it."""

import jax
import jax.numpy as jnp
import pytest

import byways


def shaped(*shape, dtype=jnp.bfloat16):
    return jax.ShapeDtypeStruct(shape, dtype)


def seconds(function, *arguments, tpu="v6e-1"):
    return byways.estimate(jax.jit(function), *arguments, tpu=tpu).step_seconds


def test_an_approximate_top_k_is_faster_than_an_exact_one():
    scores = shaped(1, 1024, 65536, dtype=jnp.float32)
    exact = seconds(lambda x: jax.lax.top_k(x, 2048), scores)
    close = seconds(lambda x: jax.lax.approx_max_k(x, 2048), scores)
    rough = seconds(lambda x: jax.lax.approx_max_k(x, 2048, recall_target=0.5), scores)
    assert exact > 1.5 * close > 3 * rough


def test_a_small_top_k_is_faster_than_a_sort():
    scores = shaped(1024, 65536, dtype=jnp.float32)
    assert 3 * seconds(lambda x: jax.lax.top_k(x, 2), scores) < seconds(jnp.sort, scores)


def test_the_six_pass_algorithm_costs_what_the_highest_precision_does():
    matrix = shaped(8192, 8192, dtype=jnp.float32)
    named = seconds(lambda a: jnp.dot(a, a, precision="BF16_BF16_F32_X6"), matrix)
    highest = seconds(lambda a: jnp.dot(a, a, precision="highest"), matrix)
    assert named == pytest.approx(highest, rel=0.1)


def test_int4_multiplies_twice_as_fast_as_int8():
    def product(a):
        return jax.lax.dot(a, a, preferred_element_type=jnp.int32)

    int4 = seconds(product, shaped(16384, 16384, dtype=jnp.int4))
    int8 = seconds(product, shaped(16384, 16384, dtype=jnp.int8))
    assert int8 / int4 == pytest.approx(2, rel=0.05)


def test_a_reduction_joins_the_kernel_that_makes_its_input():
    def with_maximum(a, b):
        product = a @ b
        return product, product.max(axis=1)

    operands = shaped(16384, 128), shaped(128, 16384)
    alone = seconds(jnp.matmul, *operands)
    assert seconds(with_maximum, *operands) == pytest.approx(alone, rel=0.05)


def test_two_reductions_of_one_array_read_it_once():
    array = shaped(16384, 16384, dtype=jnp.float32)
    both = seconds(lambda x: (x.sum(axis=0), x.max(axis=0)), array)
    assert both == pytest.approx(seconds(lambda x: x.sum(axis=0), array), rel=0.05)


def test_paired_gates_are_written_out_and_copied():
    def gated(product):
        gate, up = jnp.split(product.reshape(len(product), -1), 2, axis=1)
        return gate * up

    x = shaped(2**18, 128)
    plain = seconds(jnp.matmul, x, shaped(128, 512))
    joined = seconds(lambda x, w: gated(x @ w), x, shaped(128, 1024))
    paired = seconds(lambda x, w: gated(jnp.tensordot(x, w, 1)), x, shaped(128, 2, 512))
    assert joined > 3 * plain
    assert paired > 1.5 * joined


def test_a_convolution_copies_arguments_whose_features_are_not_last():
    def convolve(x, kernel):
        return jax.lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
        )

    images = shaped(64, 128, 128, 128)
    kernel = shaped(1, 1, 128, 128)
    transposed = seconds(lambda x, k: convolve(x.transpose(0, 2, 3, 1), k), images, kernel)
    assert transposed > 1.5 * seconds(convolve, images, kernel)


def test_a_ragged_dot_multiplies_shared_tiles_once_for_each_group():
    def ragged(groups):
        weights = shaped(groups, 4096, 4096)
        sizes = shaped(groups, dtype=jnp.int32)
        return seconds(jax.lax.ragged_dot, shaped(32768, 4096), weights, sizes)

    assert ragged(64) / ragged(1) == pytest.approx(2, rel=0.15)


def test_v5p_masks_a_ragged_dot_unless_its_weights_are_transposed():
    def ragged(contracted):
        numbers = jax.lax.RaggedDotDimensionNumbers((([1], [contracted]), ([], [])), [0], [0])
        return seconds(
            lambda *operands: jax.lax.ragged_dot_general(*operands, numbers),
            shaped(65536, 2048),
            shaped(64, 2048, 2048),
            shaped(64, dtype=jnp.int32),
            tpu="v5p-8",
        )

    assert ragged(contracted=1) > 20 * ragged(contracted=2)


def test_a_gather_costs_what_was_measured():
    """From SJTU-IFS/pallas-kernel-corpus at 628b161. The time of a row comes from it."""
    rows = shaped(32768, dtype=jnp.int32)
    assert seconds(lambda x, i: x[i], shaped(4096, 1024), rows) == pytest.approx(158.5e-6, rel=0.2)


def test_a_factorization_costs_the_cube_of_its_side():
    small, large = (
        byways.estimate(
            jax.jit(jnp.linalg.cholesky), shaped(side, side, dtype=jnp.float32), tpu="v6e-1"
        )
        for side in (8192, 16384)
    )
    assert large.mxu_seconds == pytest.approx(8 * small.mxu_seconds)
    assert small.mxu_seconds > 0
    assert not large.unpriced


def test_two_transposes_that_undo_each_other_cost_nothing():
    keys = shaped(16384, 128, dtype=jnp.float32)
    assert seconds(lambda x: jnp.sort(x.T.T), keys) == seconds(jnp.sort, keys)
