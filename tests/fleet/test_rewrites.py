"""What only the TPU compiler knows gives the right values on the hosts' CPUs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.state.primitives import pin, unpin

RANDOM = np.random.default_rng(0)
LHS, RHS = RANDOM.normal(size=(2, 16, 16)).astype("f4")


def rows(count):
    return jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:count]), "d"), jax.P("d"))


@pytest.mark.parametrize("devices", [1, 16])
def test_complex_constants(devices):
    data = np.arange(64, dtype="f4")
    table = np.exp(1j * data).astype("c8")
    result = jax.jit(lambda v: v * 1j + v * 2j + table)(jax.device_put(data, rows(devices)))
    np.testing.assert_allclose(result, data * 3j + table, rtol=1e-6)


@pytest.mark.parametrize(
    ("select", "sign"), [(jax.lax.approx_max_k, -1), (jax.lax.approx_min_k, 1)]
)
def test_approximate_top_k_is_exact(select, sign):
    data = RANDOM.permutation(4 * 4096).reshape(4, 4096).astype("f4")
    _, indices = jax.jit(lambda v: select(v, 8))(jax.device_put(data, rows(4)))
    np.testing.assert_array_equal(indices, np.argsort(sign * data)[:, :8])
    _, candidates = select(data, 8, aggregate_to_topk=False)
    assert set(np.asarray(indices)[0]) <= set(np.asarray(candidates)[0])


def test_ragged_all_to_all_within_groups():
    """Two groups of four devices, in which each device sends two slices to each member."""
    data = RANDOM.normal(size=(2, 4, 16, 3)).astype("f4")
    sizes = RANDOM.integers(0, 3, size=(2, 4, 4, 2))  # by group, sender, receiver and slice
    received = sizes.transpose(0, 2, 1, 3)

    def offsets(counts):
        return counts.reshape(2, 4, 8).cumsum(-1).reshape(counts.shape) - counts

    starts, targets = offsets(sizes), offsets(received).transpose(0, 2, 1, 3)
    blank = np.full((2, 4, 20, 3), -1, "f4")
    expected = blank.copy()
    for at in np.ndindex(sizes.shape):
        group, sender, receiver, _ = at
        sent = data[group, sender, starts[at] :][: sizes[at]]
        expected[group, receiver, targets[at] :][: sizes[at]] = sent
    mesh = jax.sharding.Mesh(np.reshape(jax.devices()[:8], (2, 4)), ("group", "d"))
    spec = jax.P(("group", "d"))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=spec, out_specs=spec)
    def exchange(*args):
        return jax.lax.ragged_all_to_all(*args, axis_name="d")

    vectors = [v.ravel().astype("i4") for v in (starts, sizes, targets, received)]
    arguments = (data.reshape(-1, 3), blank.reshape(-1, 3), *vectors)
    np.testing.assert_array_equal(exchange(*arguments), expected.reshape(-1, 3))
    assert exchange.lower(*arguments).compile().cost_analysis()["ici_seconds"] > 0


def test_only_the_donations_that_results_reuse_are_deleted():
    first, second, larger = (jax.device_put(np.ones(n, "f4"), rows(4)) for n in (8, 8, 16))
    jax.jit(lambda a, b, c: a + b + c.sum(), donate_argnums=(0, 1, 2))(first, second, larger)
    assert [v.is_deleted() for v in (first, second, larger)] == [True, False, False]


@pytest.mark.parametrize("devices", [4, 16])
def test_a_program_may_return_nothing(devices):
    data = jax.device_put(np.ones(16), rows(devices))
    assert jax.jit(lambda v: None, keep_unused=True)(data) is None
    assert data.sum() == 16


def test_a_pinned_buffer_keeps_its_values():
    np.testing.assert_array_equal(jax.jit(lambda v: unpin(pin(v + 1)))(LHS), LHS + 1)


def test_decompositions():
    @jax.jit
    def rebuild(a):
        q, r = jnp.linalg.qr(a)
        values, vectors = jnp.linalg.eigh(a + a.T)
        p, lower, upper = jax.scipy.linalg.lu(a)
        return q @ r, (vectors * values) @ vectors.T - a.T, p @ lower @ upper

    for rebuilt in rebuild(LHS):
        np.testing.assert_allclose(rebuilt, LHS, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "least", "most"),
    [
        ("BF16_BF16_F32", 1e-3, 1e-1),
        ("BF16_BF16_F32_X3", 1e-5, 1e-3),
        ("BF16_BF16_F32_X6", 0, 1e-5),
    ],
)
def test_dot_algorithms_are_honoured(algorithm, least, most):
    error = np.abs(np.asarray(jnp.dot(LHS, RHS, precision=algorithm)) - LHS @ RHS).max()
    assert least <= error < most
