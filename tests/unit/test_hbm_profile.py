"""The curve and the live buffers that explain a program's peak of HBM."""

import jax
import jax.numpy as jnp

from byways.cluster.chips import CHIPS
from byways.programs.compiler.lowering import lower
from byways.programs.cost.fused import Fused

N = 8192
SQUARE = jax.ShapeDtypeStruct((N, N), jnp.float32)
SQUARE_BYTES = 4 * N * N


def memory_of(function, *arguments):
    program, _ = lower(function, arguments)
    return Fused(program, CHIPS["v5e"]).memory


def listed_bytes(profile):
    return sum(group.size_bytes for group in profile.buffers) - profile.vmem_bytes


def test_the_buffers_at_the_peak_add_up_to_it_and_name_their_lines():
    def step(weights, x):
        kept = [jax.lax.sort(x @ weight) for weight in weights]
        return [
            weight + jax.lax.sort(sum(kept) @ own)
            for weight, own in zip(weights, kept, strict=True)
        ]

    memory = memory_of(jax.jit(step, donate_argnums=0), [SQUARE] * 6, SQUARE)
    profile = memory.profile
    assert listed_bytes(profile) == memory.peak_bytes
    assert max(point.temporary_bytes for point in profile.curve) == memory.temporary_bytes
    assert profile.curve[0].temporary_bytes == SQUARE_BYTES
    arguments = {group.name: group.count for group in profile.buffers if group.role == "argument"}
    assert arguments == {"weights[*]": 6, "x": 1}
    assert "result" not in {group.role for group in profile.buffers}  # they reuse the weights
    temporaries = [group for group in profile.buffers if group.role == "temporary"]
    assert sum(group.count for group in temporaries) >= 6
    assert all("test_hbm_profile.py:" in group.source for group in temporaries)


def test_a_long_program_gives_a_bounded_profile_that_keeps_the_peak():
    def long(arrays):
        products = [jax.lax.sort(jnp.outer(array, array)) for array in arrays]
        return [(product @ product).sum() for product in products]

    vectors = [jax.ShapeDtypeStruct((4096 + 8 * i,), jnp.float32) for i in range(250)]
    memory = memory_of(long, vectors)
    profile = memory.profile
    assert len(profile.curve) <= 400 < profile.curve[-1].kernel
    assert len(profile.buffers) < 200
    assert listed_bytes(profile) == memory.peak_bytes
    assert max(point.temporary_bytes for point in profile.curve) == memory.temporary_bytes > 0
