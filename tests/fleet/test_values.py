"""Stock JAX gives the CPU backend's values, bit for bit."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.layout import Format, Layout
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

X = np.random.default_rng(0).normal(size=(32, 32)).astype(np.float32)
SPD = X @ X.T + 32 * np.eye(32, dtype=np.float32)
EXPERTS = np.stack([X, -X])
GROUP_SIZES = np.array([20, 12], np.int32)
PLACES = {"one host": slice(0, 4), "one slice": slice(16, 32), "two slices": slice(0, 32)}


def on_both(function, where):
    """Calls `function(mesh)` on the fleet and on as many CPU devices."""
    results = []
    for devices in (jax.devices(), jax.devices("cpu")):
        with jax.default_device(devices[0]):
            mesh = Mesh(np.reshape(devices[where], (2, -1)), ("x", "y"))
            results.append(jax.device_get(function(mesh)))
    return results


def put(x, mesh, *axes):
    return jax.device_put(x, NamedSharding(mesh, P(*axes)))


def collectives(mesh):
    def body(x):
        ring = [(i, (i + 1) % mesh.shape["y"]) for i in range(mesh.shape["y"])]
        x = lax.ppermute(x, "y", ring) + lax.psum(x, "x") + lax.axis_index("y")
        x = lax.psum_scatter(lax.all_gather(x, "x", tiled=True), "x", tiled=True)
        return lax.all_to_all(x, "y", 0, 0, tiled=True)

    spec = P("x", "y")
    return jax.jit(jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec))(
        put(X, mesh, *spec)
    )


def local_shard_map(mesh):
    spec = P("x", "y")
    shifted = jax.shard_map(
        lambda x: jnp.cumsum(x, 0)[::-1], mesh=mesh, in_specs=spec, out_specs=spec
    )
    return jax.jit(shifted)(put(X, mesh, *spec))


def pmap(mesh):
    mean = jax.pmap(lambda x: x - lax.pmean(x, "i"), "i", devices=list(mesh.devices.flat))
    return mean(X[: mesh.size])


def scanned_gradient(mesh):
    def loss(w, x):
        return lax.scan(lambda h, _: (jnp.tanh(h @ w), None), x, length=3)[0].sum()

    return jax.jit(jax.grad(loss))(put(X / 8, mesh, None, "y"), put(X, mesh, "x"))


def sharded_constants(mesh):
    make = jax.jit(
        lambda: (jnp.arange(1024.0).reshape(32, 32), jnp.ones((32, 32)), jnp.asarray(X) + 1),
        out_shardings=NamedSharding(mesh, P("y", "x")),
    )
    return make()


def random_numbers(mesh):
    normal = jax.jit(
        lambda k: jax.random.normal(k, (32, 32)), out_shardings=NamedSharding(mesh, P("x", "y"))
    )
    return normal(jax.random.key(1))


def explicit_axes(mesh):
    mesh = Mesh(mesh.devices, mesh.axis_names, axis_types=(jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        x = jax.device_put(X, P("x", "y"))
        return jnp.einsum("ab,cb->ac", x, jax.reshard(x, P(None, "y")), out_sharding=P("x"))


def local_experts(mesh):
    def multiply(x):
        return lax.ragged_dot(x, EXPERTS, np.array([10, 6], np.int32))

    spec = P("x")
    mapped = jax.shard_map(multiply, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    return jax.jit(mapped)(put(X, mesh, *spec))


SHARDED = {
    "elementwise": lambda m: jnp.tanh(put(X, m, "x", "y")) * put(X, m, "x", "y"),
    "local reduction": lambda m: put(X, m, ("y", "x")).max(axis=1),
    "matmul": lambda m: put(X, m, "x", "y") @ put(X, m, "y"),
    "ragged dot": lambda m: lax.ragged_dot(
        put(X, m, "x"), put(EXPERTS, m, None, None, "y"), GROUP_SIZES
    ),
    "roll and slice": lambda m: jnp.roll(put(X, m, "x", "y"), 3, 1)[5:, 1::2],
    **{f.__name__: f for f in (collectives, local_shard_map, pmap, scanned_gradient)},
    **{f.__name__: f for f in (sharded_constants, random_numbers, explicit_axes, local_experts)},
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("name", SHARDED)
def test_sharded_programs(name, place):
    np.testing.assert_equal(*on_both(SHARDED[name], PLACES[place]))


SINGLE = {
    "fft": lambda: jnp.fft.fft(X),
    "sort": lambda: (jnp.sort(X), jnp.argsort(X), lax.top_k(X, 3)),
    "convolution": lambda: lax.conv(X[None, None], X[None, None, :3, :3], (1, 1), "SAME"),
    "rbg keys": lambda: jax.random.uniform(jax.random.key(0, impl="rbg"), (8,)),
    "while and cond": lambda: lax.while_loop(
        lambda x: x < 100, lambda x: lax.cond(x % 2 == 0, lambda: x + 3, lambda: 2 * x), 1
    ),
    "scatter": lambda: jnp.zeros(8).at[np.array([1, 1, 5])].add(X[0, :3]),
    "empty arrays": lambda: jnp.asarray(X[:0]) + 1,
    "transposed upload": lambda: jnp.asarray(X[:8].copy().T) + 0,
    "large constant": lambda: jax.jit(lambda i: jnp.asarray(np.arange(2**21, dtype="f"))[i])(77),
    "many arguments": lambda: jax.jit(lambda xs: xs[0] + xs[-1], keep_unused=True)(
        [jnp.ones(2)] * 2100
    ),
    "ragged dot": lambda: lax.ragged_dot(X, EXPERTS, GROUP_SIZES),
    "ragged dot of int8": lambda: lax.ragged_dot(
        np.int8(30 * X), np.int8(30 * EXPERTS), GROUP_SIZES, preferred_element_type=jnp.int32
    ),
    "ragged dot of int4": lambda: lax.ragged_dot(
        X.astype(jnp.int4), EXPERTS.astype(jnp.int4), GROUP_SIZES, preferred_element_type=jnp.int32
    ),
    "ragged dot of bf16": lambda: lax.ragged_dot(
        X.astype(jnp.bfloat16), EXPERTS.astype(jnp.bfloat16), GROUP_SIZES
    ),
    "ragged dot's gradient": lambda: jax.jit(
        jax.grad(lambda x, w: jnp.tanh(lax.ragged_dot(x, w, GROUP_SIZES)).sum(), (0, 1))
    )(X, EXPERTS),
    "no results": lambda: jax.jit(lambda x: None)(X),
}


@pytest.mark.parametrize("name", SINGLE)
def test_single_device_programs(name):
    np.testing.assert_equal(*on_both(lambda _: SINGLE[name](), PLACES["one host"]))


@pytest.mark.parametrize("name", ["cholesky", "inv", "eigvalsh", "svdvals", "slogdet", "qr"])
def test_linear_algebra(name):
    """TPU programs use other algorithms than LAPACK's, so the last bits differ."""
    got, want = getattr(jnp.linalg, name)(SPD), getattr(np.linalg, name)(SPD)
    np.testing.assert_allclose(np.array(got), np.array(want), rtol=1e-3, atol=1e-3)


DTYPE_NAMES = r"bool|b?float16|float(32|64|[48]_(?!e5m3)\w+)|u?int([248]|\d\d)|complex(64|128)"
DTYPES = [getattr(jnp, name).dtype for name in dir(jnp) if re.fullmatch(DTYPE_NAMES, name)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_goes_up_through_a_program_and_back(dtype, slices):
    data = (np.arange(64).reshape(8, 8) % 3 + 1).astype(dtype)
    with jax.enable_x64():
        result = np.asarray(jax.jit(jnp.transpose)(put(data, slices[0], "x")))
    assert result.dtype == data.dtype
    np.testing.assert_array_equal(result, data.T)


def test_tokens_pass_between_programs():
    token = jax.jit(lax.create_token)()
    token, value = jax.jit(lambda token, x: (lax.after_all(token), x + 1))(token, 1)
    assert value == 2


def test_donation_deletes_the_argument_and_spares_its_copy(slices):
    x = put(X, slices[0], "x")
    copy = jax.device_put(x, x.sharding, may_alias=False)
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    np.testing.assert_equal(jax.device_get((y, copy)), (X + 1, X))


def test_ahead_of_time_compilation(slices):
    x = put(X, slices[1], "x", "y")
    compiled = jax.jit(lambda x: x @ x).lower(x).compile()
    assert compiled.input_shardings[0] == (x.sharding,)
    assert compiled.cost_analysis()["flops"] >= 2 * 32**3 / 16
    assert jax.jit(jnp.matmul).lower(X, X).cost_analysis()["flops"] == 2 * 32**3
    assert "dot_general" in compiled.as_text()
    assert re.search(r"all-gather.*test_values.py", compiled.as_text())
    np.testing.assert_allclose(compiled(x), X @ X, atol=1e-4)


def test_pallas_in_interpret_mode():
    from jax.experimental import pallas

    def double(x, out):
        out[...] = 2 * x[...]

    call = pallas.pallas_call(double, jax.ShapeDtypeStruct(X.shape, X.dtype), interpret=True)
    np.testing.assert_array_equal(call(X), 2 * X)


@pytest.mark.parametrize("shape", ["6", "n"])
def test_export(shape):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    exported = jax.export.export(jax.jit(lambda v: 2 * v))(like)
    np.testing.assert_array_equal(exported.call(X[0, :6]), 2 * X[0, :6])


def test_a_result_with_a_layout_of_its_own(slices):
    layout = Layout((1, 0), tiling=((8, 128),))
    result = jax.jit(jnp.negative, out_shardings=Format(layout, NamedSharding(slices[0], P("x"))))(
        X
    )
    assert result.format.layout == layout
    np.testing.assert_array_equal(result + 0, -X)


def test_custom_partitioning_gives_its_functions_values(slices):
    @custom_partitioning
    def row_sums(x):
        return x.cumsum(axis=1)

    row_sums.def_partition(partition=None, sharding_rule="i j -> i j")
    result = jax.jit(row_sums)(put(X, slices[0], "x"))
    np.testing.assert_allclose(result, X.cumsum(axis=1), atol=1e-5)
