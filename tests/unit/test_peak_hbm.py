"""Peak HBM against closed forms and the TPU compiler's recorded figures."""

import importlib
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas
from jax.lax import optimization_barrier as stored

import byways

MIB = 2**20
N = 8192
SQUARE_BYTES = 2 * N * N


def shaped(*shape, dtype=jnp.bfloat16, sharding=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def peak_bytes(function, *arguments, tpu="v5e-1"):
    return byways.estimate(function, *arguments, tpu=tpu).hbm_peak_bytes


def copy_kernel(x, **options):
    def body(source, target):
        target[...] = source[...]

    block = pallas.BlockSpec((128, x.shape[1]), lambda row: (row, 0))
    grid = (x.shape[0] // 128,)
    out = shaped(*x.shape)
    return pallas.pallas_call(body, out, grid=grid, in_specs=[block], out_specs=block, **options)(x)


def test_a_result_lends_its_room_to_one_temporary_at_a_time():
    def program(x):
        first, second = stored((x[: N // 2] * 2, x[N // 2 :] * 3))
        return x * stored((first * second).sum())

    assert peak_bytes(program, shaped(N, N)) == pytest.approx(2.5 * SQUARE_BYTES, rel=0.001)


def test_an_elementwise_kernel_overwrites_its_operand_but_a_matmul_does_not():
    def peak(step):
        return peak_bytes(lambda x: stored(step(stored(x * 2), x)).sum(), shaped(N, N))

    assert peak(lambda y, x: y + x) == pytest.approx(2 * SQUARE_BYTES, rel=0.001)
    assert peak(lambda y, x: y + x @ x) == pytest.approx(3 * SQUARE_BYTES, rel=0.001)


def test_vmem_holds_a_few_small_temporaries_but_not_many():
    def extra_mib(count, tpu):
        def program(x):
            return sum(stored([x * (2 + index) for index in range(count)])).sum()

        return peak_bytes(program, shaped(4096, 2048), tpu=tpu) / MIB - 16

    assert extra_mib(2, "v5e-1") == pytest.approx(0, abs=0.1)
    assert 19 * 16 - 64 < extra_mib(20, "v5e-1") < 20 * 16 - 32


@pytest.mark.parametrize(("width", "copies"), [(128, 0), (64, 2)])
def test_a_pallas_kernel_needs_row_major_padded_arrays(width, copies):
    rows = 2**20
    padded_bytes = 2 * rows * 128
    expected = 2 * (2 * rows * width) + copies * padded_bytes
    assert peak_bytes(copy_kernel, shaped(rows, width)) == expected


def test_a_pallas_kernel_overwrites_the_operand_that_it_aliases():
    def peak(aliases):
        kernel = partial(copy_kernel, input_output_aliases=aliases)
        return peak_bytes(lambda x: kernel(x * 2).sum(), shaped(N, N))

    assert peak({}) - peak({0: 0}) == pytest.approx(SQUARE_BYTES, rel=0.001)


def test_a_batched_matmul_copies_arguments_whose_tiles_span_the_batch():
    def peak(pattern, *shape):
        return peak_bytes(partial(jnp.einsum, pattern), shaped(*shape), shaped(*shape))

    heads_first = peak("hqd,hkd->hqk", 64, 1024, 1024)
    assert peak("qhd,khd->hqk", 1024, 64, 1024) == heads_first + 2 * 128 * MIB


def test_the_listed_buffers_are_those_of_the_peak():
    """The half-size values at the start take more room, but the results lend it."""

    def program(x):
        halves = stored([x[: N // 2] * (2 + index) for index in range(3)])
        square = stored(x * stored(sum(halves).sum()))
        total = stored(square.sum())
        return [x[: N // 2] * total + index for index in range(3)]

    estimate = byways.estimate(program, shaped(N, N), tpu="v5e-1")
    assert estimate.hbm_peak_bytes == pytest.approx(3.5 * SQUARE_BYTES, rel=0.001)
    labels = [buffer["label"] for buffer in estimate.largest_buffers]
    assert labels.count(f"bfloat16[{N},{N}]") == 2


def test_logits_outlive_the_backward_loop_only_if_they_fit():
    def loss(layers, unembedding, x):
        def layer(x, weight):
            return jnp.tanh(stored(x @ weight) @ weight.T), None

        logits = jax.lax.scan(jax.checkpoint(layer), x, layers)[0] @ unembedding
        return jax.nn.logsumexp(logits, axis=1).sum()

    arguments = shaped(2, 1024, 40960), shaped(1024, 81920), shaped(65536, 1024)
    roomy, tight = (
        peak_bytes(jax.grad(loss, (0, 1)), *arguments, tpu=tpu) for tpu in ("v6e-1", "v5e-1")
    )
    assert roomy > 15 * 2**30  # 10 GiB of logits, beside the loop's 5 GiB
    assert tight < 12 * 2**30


def test_peaks_are_close_to_the_compilers(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    for name in ("JAX_PLATFORMS", "TPU_SKIP_MDS_QUERY"):  # which the benchmark sets
        monkeypatch.delenv(name, raising=False)
    hbm = importlib.import_module("hbm")
    recorded = hbm.recorded_bytes()
    errors = {
        name: hbm.predicted_bytes(tpu, mesh, build) / recorded[name] - 1
        for name, tpu, mesh, build in hbm.programs()
    }
    assert len(errors) == len(recorded)
    if jax.__version_info__ >= (0, 11):
        del errors["RNN gradient"]  # its figure is for a scan that saves one more stack
    assert max(map(abs, errors.values())) < 0.12, errors
    assert sum(map(abs, errors.values())) / len(errors) < 0.06, errors


def test_a_rematerialized_softmax_stores_its_exponentials():
    def loss(queries, keys, values):
        weights = jax.nn.softmax((queries @ keys).astype(jnp.float32))
        return jnp.tanh(weights.astype(values.dtype) @ values).sum()

    gradient = jax.grad(jax.checkpoint(loss), (0, 1, 2))
    arguments = shaped(N, 128), shaped(128, N), shaped(N, 128)
    estimate = byways.estimate(gradient, *arguments, tpu="v5e-1")
    assert estimate.largest_buffers[0]["label"] == f"float32[{N},{N}]"
