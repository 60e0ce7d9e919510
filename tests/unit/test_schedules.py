"""A program's operations: they add up to its price, and say where each came from."""

import gzip
from collections import Counter
from dataclasses import astuple
from itertools import pairwise

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways._report.program_file import ProgramFile, read_programs
from byways.cluster.config.schema import NetworkConfig
from byways.cluster.errors import ConfigError
from byways.cluster.network.links import Links
from byways.cluster.slice_names import parse_slice
from byways.cluster.topology import Fleet
from byways.programs.compiler.lowering import lower
from byways.programs.cost import scheduling
from byways.programs.cost.price import price_program
from byways.programs.cost.schedule import module_path, weighted_sum
from byways.programs.cost.unroll import unroll

WIDTH = 2048
ROWS = 8192


def price_of(function, *arguments, slices=1):
    program, _ = lower(function, arguments)
    links = Links(Fleet(parse_slice("v5e-4"), slices), NetworkConfig())
    return price_program(program, tuple(range(program.devices)), links)


@jax.jit
def dense(x, w):
    return jnp.tanh(x @ w)


def training_price(layers=6, slices=2, sharded=True):
    """A scanned, rematerialized model, with FSDP in a slice and data parallelism across them."""
    mesh = byways.abstract_mesh("v5e-4", slices, {"fsdp": 4}, {"data": slices})

    def shaped(shape, spec):
        sharding = NamedSharding(mesh, spec) if sharded else None
        return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=sharding)

    @jax.checkpoint
    def layer(x, w):
        with jax.named_scope('up "é"'):
            x = dense(x, w)
        with jax.named_scope("down"):
            return dense(x, w.T), None

    def loss(weights, x):
        with jax.named_scope("decoder"):
            return jax.lax.scan(layer, x, weights)[0].astype(jnp.float32).sum()

    weights = shaped((layers, WIDTH, WIDTH), P(None, "fsdp"))
    x = shaped((ROWS, WIDTH), P(("data", "fsdp")))
    return price_of(jax.grad(loss), weights, x, slices=slices)


@pytest.fixture(scope="module")
def training():
    return training_price()


def assert_adds_up(price):
    leaves = list(price.schedule.leaves())
    total = weighted_sum((op.split, op.count) for op in leaves)
    assert astuple(total) == pytest.approx(astuple(price.split))
    for amount in ("flops", "model_flops", "hbm_bytes"):
        summed = sum(getattr(op, amount) * op.count for op in leaves)
        assert summed == pytest.approx(getattr(price, amount))


def assert_fills(bars, duration_ns):
    core = [bar for bar in bars if bar.is_on_core and not bar.operation.body]
    assert core[0].start_ns == 0
    assert all(a.end_ns == pytest.approx(b.start_ns) for a, b in pairwise(core))
    assert core[-1].end_ns == pytest.approx(duration_ns)
    assert all(0 <= bar.start_ns <= bar.end_ns <= duration_ns * (1 + 1e-9) for bar in bars)


def test_operations_add_up_to_each_part_of_the_price(training):
    assert all(astuple(training.split))
    assert_adds_up(training)


@pytest.mark.parametrize("sharded", [True, False])
def test_matmuls_have_their_scopes_through_shared_functions_and_loops(sharded):
    price = training_price(sharded=sharded)
    matmuls = [op for op in price.schedule.leaves() if op.category == "matmul"]
    assert Counter((op.module_path, op.phase) for op in matmuls) == {
        (("decoder", name), phase): count
        for name in ('up "é"', "down")
        for phase, count in (("forward", 1), ("recomputed", 1), ("backward", 2))
    }
    line = dense.__wrapped__.__code__.co_firstlineno + 2
    assert {(op.source, op.count, op.bound) for op in matmuls} == {(f"{__file__}:{line}", 6, "mxu")}
    assert price.model_flops == pytest.approx(price.flops * 3 / 4)


def test_operations_in_a_shard_map_have_the_scopes_around_it():
    mesh = byways.abstract_mesh("v5e-4", ici={"x": 4})
    mapped = jax.shard_map(lambda x: dense(x, x), mesh=mesh, in_specs=P("x"), out_specs=P("x"))

    @jax.checkpoint
    @jax.jit
    def layer(x):
        with jax.named_scope("inner"):
            return mapped(x)

    def loss(x):
        with jax.named_scope("outer"):
            return (layer(x) ** 2).sum()

    x = jax.ShapeDtypeStruct((ROWS, WIDTH), jnp.float32, sharding=NamedSharding(mesh, P("x")))
    leaves = price_of(jax.grad(loss), x).schedule.leaves()
    matmuls = [op for op in leaves if op.category == "matmul"]
    assert {op.module_path for op in matmuls} == {("outer", "inner")}
    assert Counter(op.phase for op in matmuls) == {"forward": 1, "recomputed": 1, "backward": 2}


def test_a_collective_overlaps_compute_and_shows_what_is_exposed(training):
    bars = unroll(training.schedule, limit=10_000)
    transfers = [bar for bar in bars if not bar.is_on_core]
    matmuls = [bar for bar in bars if bar.operation.category == "matmul"]
    assert {bar.operation.bound for bar in transfers} == {"ici", "dcn"}
    assert any(t.start_ns < m.end_ns and m.start_ns < t.end_ns for t in transfers for m in matmuls)
    assert any(t.operation.exposed_seconds < t.operation.seconds / 2 for t in transfers)
    assert len(matmuls) == 6 * 8
    assert_fills(bars, training.seconds * 1e9)


@pytest.mark.parametrize("limit", [30, 200, 3000])
def test_a_long_loop_is_drawn_within_the_limit_and_loses_no_work(limit):
    price = training_price(layers=5000)
    bars = unroll(price.schedule, limit)
    assert len(bars) <= limit
    assert sum(bar.operation.flops * bar.runs for bar in bars) == pytest.approx(price.flops)
    assert_fills(bars, price.seconds * 1e9)


def test_a_run_on_a_slow_network_stretches_only_its_waits(training):
    ici_ns = round(training.ici_seconds * 1e9)
    dcn_ns = round(training.dcn_seconds * 1e10)
    duration_ns = round(training.gang.compute_seconds * 1e9) + ici_ns + dcn_ns
    bars = unroll(training.schedule, 10_000, duration_ns, ici_ns, dcn_ns)
    assert_fills(bars, duration_ns)
    for bar in bars:
        if bar.operation.category == "matmul":
            assert bar.end_ns - bar.start_ns == pytest.approx(bar.operation.seconds * 1e9, rel=1e-4)


def test_a_very_long_program_merges_like_operations(monkeypatch):
    def layers(x):
        for index in range(40):
            with jax.named_scope(f"layer_{index}"):
                x = jnp.tanh(x @ x)
        return x

    monkeypatch.setattr(scheduling, "MOST_OPERATIONS", 10)
    price = price_of(layers, jax.ShapeDtypeStruct((512, 512), jnp.bfloat16))
    assert price.schedule.is_condensed
    matmuls = [op for op in price.schedule.operations if op.category == "matmul"]
    assert {op.scope for op in matmuls} == {"layer_*"}
    assert sum(op.count for op in matmuls) == 40
    assert_adds_up(price)
    assert_fills(unroll(price.schedule, 100), price.seconds * 1e9)


def test_branches_offloads_and_nested_loops_add_up():
    def program(x, flag):
        saved = jax.device_put(x * 2, jax.memory.Space.Host)
        inner = lambda _, y: jax.lax.fori_loop(0, 7, lambda _, z: z @ z, y)  # noqa: E731
        x = jax.lax.cond(flag, lambda y: jax.lax.fori_loop(0, 3, inner, y), jnp.sin, x)
        return x + jax.device_put(saved, jax.memory.Space.Device)

    x = jax.ShapeDtypeStruct((WIDTH, WIDTH), jnp.bfloat16)
    price = price_of(program, x, jax.ShapeDtypeStruct((), bool))
    counts = {op.kind: op.count for op in price.schedule.leaves()}
    assert (counts["dot_general"], counts["to_host"], counts["to_device"]) == (21, 1, 1)
    assert_adds_up(price)
    assert_fills(unroll(price.schedule, 20), price.seconds * 1e9)


def test_programs_of_one_name_differ_in_their_ids(training):
    assert training.program_id == training_price().program_id
    assert training.program_id != training_price(layers=7).program_id


@pytest.mark.parametrize("spec", [None, P("x")])
def test_an_operation_in_one_of_jaxs_functions_has_the_line_that_called_it(spec):
    mesh = byways.abstract_mesh("v5e-4", ici={"x": 4})
    x = jax.ShapeDtypeStruct(
        (ROWS, WIDTH), jnp.float32, sharding=spec and NamedSharding(mesh, spec)
    )
    leaves = price_of(lambda x: jnp.sort(x) + 1, x).schedule.leaves()
    [sort] = [op for op in leaves if op.category == "sort"]
    assert sort.source.startswith(f"{__file__}:")


def test_a_source_file_keeps_its_name():
    path = '/tmp/caf\xe9 %41\\"/model.py'
    function = eval(compile("lambda x: x @ x", path, "eval"))
    price = price_of(function, jax.ShapeDtypeStruct((512, 512), jnp.bfloat16))
    assert price.schedule.operations[-1].source == f"{path}:1"


@pytest.mark.parametrize(
    ("scope", "path"),
    [
        ("transpose(jvp(Model))/while/body/checkpoint/mlp/jit(silu)", ("Model", "mlp")),
        ("jvp()/cond/branch_1_fun/f(x)", ("f(x)",)),
        ("vmap(jvp(a/b))/c", ("a", "b", "c")),
        ("transpose(jvp(a))/b/jvp(a)/b/checkpoint/c", ("a", "b", "c")),
        ("jvp(jit(f))", ()),
    ],
)
def test_a_module_path_has_only_the_names_that_the_user_gave(scope, path):
    assert module_path(scope) == path


def test_the_programs_file_gives_back_what_was_written(tmp_path, training):
    assert read_programs(tmp_path) == {}
    file = ProgramFile()
    file.add("jit_loss", training)
    file.complete()
    data = file.spool.rewound().read()
    (tmp_path / file.name).write_bytes(data)
    [record] = read_programs(tmp_path).values()
    assert (record.id, record.schedule) == (training.program_id, training.schedule)
    assert record.memory.peak_bytes == training.memory.peak_bytes

    later = gzip.compress(gzip.decompress(data).replace(b'"schema": 1', b'"schema": 2'))
    for unreadable in (data[:-20], later):
        (tmp_path / file.name).write_bytes(unreadable)
        with pytest.raises(ConfigError, match="cannot be read"):
            read_programs(tmp_path)
