"""`jax.profiler` on a fleet from `byways.start`."""

import gzip
import json
import socket
from collections import defaultdict

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import byways
from byways._report import xspace


@jax.jit
def layers(x, weights):
    def layer(x, w):
        with jax.named_scope("mlp"):
            return jnp.tanh(x @ w), None

    return jax.lax.scan(layer, x, weights)[0]


def arguments(mesh, count=4):
    x = jax.device_put(jnp.ones((256, 128)), NamedSharding(mesh, P("x")))
    weights = jax.device_put(jnp.ones((count, 128, 128)), NamedSharding(mesh, P(None, "x")))
    return jax.block_until_ready((x, weights))


def planes_in(folder):
    """The events of each line of each plane."""
    [file] = folder.glob("plugins/profile/*/*.xplane.pb")
    planes = defaultdict(lambda: defaultdict(list))
    for plane in jax.profiler.ProfileData.from_file(str(file)).planes:
        for line in plane.lines:
            planes[plane.name][line.name] += line.events
    return planes


def matmuls(device):
    return [event for event in device["XLA Ops"] if event.name.startswith("%dot_general")]


def test_a_profile_has_steps_modules_operations_and_the_hosts_spans(slices, tmp_path):
    x, weights = arguments(slices[1])
    layers(x, weights).block_until_ready()
    with jax.profiler.trace(tmp_path):
        for step in range(7, 10):
            with jax.profiler.StepTraceAnnotation("train", step_num=step):
                x = layers(x, weights)
        with jax.profiler.TraceAnnotation("last wait"):
            x.block_until_ready()

    planes = planes_in(tmp_path)
    assert set(planes) == {"/device:TPU:16", "/host:CPU"}
    device = planes["/device:TPU:16"]
    assert [event.name for event in device["Steps"]] == ["7", "8", "9"]
    assert [event.name.partition("(")[0] for event in device["XLA Modules"]] == ["jit_layers"] * 3
    assert len(matmuls(device)) == 3 * 4
    assert {event.name for event in device["Framework Name Scope"]} == {"mlp"}
    assert any(event.name.startswith("%all_gather") for event in device["Async XLA Ops"])
    leaves = [event for event in device["XLA Ops"] if not event.name.startswith("%while")]
    modules_ns = sum(event.duration_ns for event in device["XLA Modules"])
    assert sum(event.duration_ns for event in leaves) == pytest.approx(modules_ns, rel=0.01)
    annotations = [event.name for event in planes["/host:CPU"]["Annotations"]]
    assert annotations == ["train", "train", "train", "last wait"]


def test_devices_that_ran_other_programs_have_planes_of_their_own(slices, tmp_path):
    work = [arguments(slices[0], count=2), arguments(slices[2], count=5)]
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([layers(*each) for each in work])
    planes = planes_in(tmp_path)
    assert [len(matmuls(planes[f"/device:TPU:{first}"])) for first in (0, 32)] == [2, 5]


def test_a_loop_that_depends_on_data_shows_the_trips_that_it_made(tmp_path):
    @jax.jit
    def power(x, trips):
        return jax.lax.fori_loop(0, trips, lambda _, y: y @ x, x)

    x = jnp.eye(128).block_until_ready()
    with jax.profiler.trace(tmp_path):
        jax.block_until_ready([power(x, 9), power(x, 2)])
    assert len(matmuls(planes_in(tmp_path)["/device:TPU:0"])) == 9 + 2


@pytest.mark.parametrize("name", ["first", "second"])
def test_the_cache_gives_no_names_of_a_program_that_differs_only_in_them(name, tmp_path):
    x = jnp.ones((384, 384)).block_until_ready()
    with jax.profiler.trace(tmp_path):
        jax.jit(lambda x: jax.named_scope(name)(jnp.dot)(x, x))(x).block_until_ready()
    scopes = planes_in(tmp_path)["/device:TPU:0"]["Framework Name Scope"]
    assert [event.name for event in scopes] == [name]


def test_a_long_profile_folds_its_loops_and_then_ends_early(slices, tmp_path, monkeypatch, capsys):
    x, weights = arguments(slices[0], count=50)
    monkeypatch.setattr(xspace, "MOST_BARS", 150)

    def profile(folder, runs):
        with jax.profiler.trace(tmp_path / folder):
            for _ in range(runs):
                layers(x, weights).block_until_ready()
        device = planes_in(tmp_path / folder)["/device:TPU:0"]
        assert len(device["XLA Ops"]) + len(device["Async XLA Ops"]) <= 150
        return len(device["XLA Modules"])

    assert profile("folded", runs=3) == 3
    assert "leaves out" not in capsys.readouterr().err
    kept = profile("cut", runs=40)
    assert f"leaves out all but the first {kept} of 40 program runs" in capsys.readouterr().err


def test_profiling_takes_no_simulated_time(tmp_path):
    start = byways.now()
    with jax.profiler.trace(tmp_path):
        pass
    assert byways.now() == start
    assert not planes_in(tmp_path)


def test_jaxs_options_and_errors_stay(tmp_path):
    with pytest.raises(RuntimeError, match="No profile started"):
        jax.profiler.stop_trace()
    options = jax.profiler.ProfileOptions()
    options.session_id = "mine"
    jax.profiler.start_trace(tmp_path, create_perfetto_trace=True, profiler_options=options)
    with pytest.raises(RuntimeError, match="already been started"):
        jax.profiler.start_trace(tmp_path)
    jnp.sin(jnp.ones(256)).block_until_ready()
    jax.profiler.stop_trace()
    perfetto = tmp_path / "plugins/profile/mine/perfetto_trace.json.gz"
    events = json.loads(gzip.decompress(perfetto.read_bytes()))["traceEvents"]
    assert any(event.get("name", "").startswith("jit_sin") for event in events)


def test_a_profiler_server_opens_no_port(capsys):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    jax.profiler.start_server(port)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    jax.profiler.stop_server()
    assert "use jax.profiler.trace" in capsys.readouterr().err


def test_the_memory_profile_names_the_function_that_made_an_array():
    def make_ballast():
        return jnp.ones((256, 256)) + 1

    ballast = make_ballast()
    assert b"make_ballast" in gzip.decompress(jax.profiler.device_memory_profile())
    del ballast
