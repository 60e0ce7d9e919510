"""What a TPU would refuse or round, and what happens when a program cannot be priced."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxlib import _jax, xla_client
from jaxlib.mlir.dialects import stablehlo

import byways
from byways.cluster.chips import CHIPS
from byways.programs.compiler import modules, reader
from byways.programs.compiler.cpu_rewrite import rewrite_for_cpu
from byways.programs.compiler.lowering import lower
from byways.programs.cost import fused, work
from byways.programs.cost.refusals import find_refusals, rounded_matmul_sources

LHS, RHS = np.random.default_rng(0).normal(size=(2, 16, 16)).astype("f4")


def program_of(function, *arguments):
    return lower(function, arguments)[0]


def copier(rows, block_mib, scratch_mib=0, **block_options):
    """Copies `rows` MiB."""

    def kernel(source, target, *scratch):
        target[...] = source[...]

    array = jax.ShapeDtypeStruct((rows * 256, 1024), "f4")
    block = pl.BlockSpec((block_mib * 256, 1024), lambda i: (i, 0), **block_options)
    scratch = [pltpu.VMEM((scratch_mib * 256, 1024), jnp.float32)] if scratch_mib else []
    call = pl.pallas_call(
        kernel,
        array,
        grid=(rows // block_mib,),
        in_specs=[block],
        out_specs=block,
        scratch_shapes=scratch,
    )
    return program_of(lambda v: call(v), array)


@pytest.mark.parametrize(
    ("chip", "kernel", "used"),
    [
        ("v5e", {"rows": 64, "block_mib": 32}, None),
        ("v5e", {"rows": 64, "block_mib": 32, "scratch_mib": 1}, "129.00M of 128.00M"),
        ("v5p", {"rows": 64, "block_mib": 32}, "128.00M of 64.00M"),  # of one of its two cores
        ("v5p", {"rows": 64, "block_mib": 32, "pipeline_mode": pl.Buffered(1)}, None),
        ("v5p", {"rows": 32, "block_mib": 32}, None),  # a whole array needs only one buffer
    ],
)
def test_blocks_and_scratch_must_fit_in_vmem(chip, kernel, used):
    refusals = find_refusals(copier(**kernel), CHIPS[chip])
    if used is None:
        assert refusals == ()
    else:
        (refusal,) = refusals
        assert refusal.status == "RESOURCE_EXHAUSTED"
        assert f"{used} vmem" in refusal.message
        assert "test_refusals.py" in refusal.source


def test_complex128_is_refused_and_complex64_is_not():
    with jax.enable_x64():
        wide = program_of(lambda v: jnp.fft.fft(v), np.ones(16, "f8"))
        narrow = program_of(lambda v: jnp.fft.fft(v) * 1j, np.ones(16, "f4"))
    (refusal,) = find_refusals(wide, CHIPS["v5e"])
    assert (refusal.status, "C128" in refusal.message) == ("INVALID_ARGUMENT", True)
    assert find_refusals(narrow, CHIPS["v5e"]) == ()


def convolve(a, b, precision=None):
    return jax.lax.conv(a[None], b[..., None], (1,), "VALID", precision=precision)[0]


def ragged(a, b, precision=None):
    return jax.lax.ragged_dot(b, a[None], np.int32([16]), precision=precision)


def with_tpu_precision(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("tpu",))
    client = xla_client.make_cpu_client(num_devices=1)
    devices = xla_client.DeviceList(tuple(client.devices()))
    code = _jax.mlir.serialize_portable_artifact(lowered.as_text(), stablehlo.get_current_version())
    with modules.open_module(code) as module:
        rewrite_for_cpu(module, tpu_precision=True)
        executable = client.compile_and_load(module, devices, xla_client.CompileOptions())
    results = executable.execute_sharded([jax.device_put(v, devices[0]) for v in arguments])
    return np.asarray(results.disassemble_into_single_device_arrays()[0][0])


@pytest.mark.parametrize("matmul", [lambda a, b, p: jnp.dot(b, a, precision=p), convolve, ragged])
@pytest.mark.parametrize(
    ("precision", "least", "most"), [(None, 1e-3, 1e-1), ("high", 1e-5, 1e-3), ("highest", 0, 1e-5)]
)
def test_f32_is_multiplied_in_passes_of_bf16(matmul, precision, least, most):
    def function(a, b):
        return matmul(a, b, precision)

    assert least <= np.abs(with_tpu_precision(function, LHS, RHS) - RHS @ LHS).max() < most
    assert len(rounded_matmul_sources(program_of(function, LHS, RHS))) == (0 if precision else 1)


def test_complex64_is_rounded_part_by_part():
    a, b = (v.astype(jnp.bfloat16).astype("f4") for v in (LHS, RHS))
    product = with_tpu_precision(jnp.dot, LHS + 1j * RHS, RHS + 1j * LHS)
    np.testing.assert_allclose(product, (a + 1j * b) @ (b + 1j * a), atol=1e-5)


def test_bf16_and_sums_of_products_lose_nothing():
    assert not rounded_matmul_sources(program_of(jnp.dot, *[LHS.astype(jnp.bfloat16)] * 2))
    assert not rounded_matmul_sources(program_of(jnp.dot, LHS[0], RHS[0]))


@pytest.mark.parametrize(
    ("module", "step", "listed"),
    [
        (reader, "f32_passes", "dot_general"),
        (reader._Reader, "_inline", "the operations of"),
        (work, "matmul_of", "dot_general"),
        (fused, "simplify", "the operations of"),
    ],
)
def test_what_cannot_be_priced_is_listed(monkeypatch, module, step, listed):
    working = getattr(module, step)

    def fail_once(*args):
        monkeypatch.setattr(module, step, working)
        raise IndexError("a gap in the model")

    monkeypatch.setattr(module, step, fail_once)
    estimate = byways.estimate(lambda a, b: a @ b, LHS, RHS, tpu="v5e-4")
    assert any(listed in note for note in estimate.unpriced)
