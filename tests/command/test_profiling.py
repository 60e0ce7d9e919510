"""Operations under `byways run`: in a profile, in the trace and in the run folder."""

import gzip
import json
import re
import signal

import jax
import pyarrow.parquet as pq
import pytest

from byways._report.program_file import read_programs

FLEET = ("--embedded", "--tpu", "v5e-4")


@pytest.fixture(scope="module")
def profiled(byways, scripts):
    return byways("run", *FLEET, scripts / "profiled.py", "gs://bucket/../../tb").finish()


def matmuls_in(folder):
    [file] = folder.glob("plugins/profile/*/*.xplane.pb")
    device = jax.profiler.ProfileData.from_file(str(file)).find_plane_with_name("/device:TPU:0")
    [line] = [line for line in device.lines if line.name == "XLA Ops"]
    return sum(event.name.startswith("%dot_general") for event in line.events)


def events_of(run):
    return pq.read_table(run.out / "events.parquet").to_pylist()


def test_a_profile_for_a_bucket_goes_in_the_results_folder(profiled):
    folder = profiled.out / "profiles" / "bucket" / "tb"
    assert matmuls_in(folder) == 3 * 2
    assert str(folder) in profiled.stderr


def test_profiling_leaves_the_timeline_as_it_was(profiled, byways, scripts):
    plain = byways("run", *FLEET, scripts / "profiled.py").finish()
    assert events_of(plain) == events_of(profiled)


def test_each_run_names_a_program_whose_operations_add_up_to_it(profiled):
    programs = read_programs(profiled.out)
    runs = [event for event in events_of(profiled) if event["kind"] == "compute"]
    assert len(runs) >= 5
    for run in runs:
        leaves = programs[run["program"]].schedule.leaves()
        seconds = sum(op.exposed_seconds * op.count for op in leaves)
        assert seconds * 1e9 == pytest.approx(run["end_ns"] - run["start_ns"], abs=1)


def test_the_trace_opens_the_first_three_runs_of_a_program(profiled, scripts):
    trace = json.loads(gzip.decompress((profiled.out / "trace.json.gz").read_bytes()))
    runs = [event for event in trace["traceEvents"] if event["name"] == "jit__lambda"]
    matmuls = [event for event in trace["traceEvents"] if event["name"].startswith("dot_general")]
    assert len(runs) == 5
    assert len(matmuls) == 3 * 2
    for index, matmul in enumerate(matmuls):
        run = runs[index // 2]
        assert run["ts"] < matmul["ts"] < run["ts"] + run["dur"]
        assert matmul["args"]["source"].startswith(str(scripts / "profiled.py"))


@pytest.mark.long
def test_a_tenant_can_profile(byways, scripts):
    server = byways("serve", "--port", 0, "--tpu", "v5e-4").until_printed("=true")
    [address] = re.findall(r"JAX_BACKEND_TARGET=grpc://(\S+)", server.stdout)
    tenant = byways("run", "--server", address, scripts / "profiled.py", "tb", out=False).finish()
    server.process.send_signal(signal.SIGTERM)
    server.finish()
    assert matmuls_in(tenant.folder / "tb") == 3 * 2
