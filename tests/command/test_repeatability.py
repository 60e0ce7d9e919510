"""One sharded Optax script: its values, its timeline and its results."""

import gzip
import json
import re
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

FLEET = ("--tpu", "v5e-4", "--slices", 2)


@pytest.fixture(scope="module")
def baseline(byways, scripts):
    return byways("run", *FLEET, scripts / "train.py").finish()


def test_values_are_the_cpu_backends(baseline, scripts):
    plain = subprocess.run(
        [sys.executable, scripts / "train.py"],
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    assert baseline.stdout == plain.stdout
    assert len(plain.stdout.split()) == 4


def test_a_private_ray_leaves_nothing_behind(baseline):
    assert "ray=private" in baseline.stderr
    assert baseline.processes == []


def test_the_timeline_ignores_load_and_batching(baseline, byways, scripts, head):
    load = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        one_by_one = ("--set", "controller.max_batch_nodes=1")
        other = byways("run", *FLEET, *one_by_one, scripts / "train.py", environment=head).finish()
    finally:
        load.kill()
        load.wait()
    events = [pq.read_table(run.out / "events.parquet").to_pylist() for run in (baseline, other)]
    assert events[0] == events[1]
    assert re.findall("took .*", other.stderr) == re.findall("took .*", baseline.stderr) != []


def test_the_results_agree_with_each_other(baseline):
    summary = baseline.summary
    step = next(row for row in summary["computations"] if row["name"] == "jit_step")
    events = pq.read_table(baseline.out / "events.parquet").to_pylist()
    durations = [(e["end_ns"] - e["start_ns"]) / 1e9 for e in events if e["name"] == "jit_step"]
    trace = json.loads(gzip.decompress((baseline.out / "trace.json.gz").read_bytes()))
    drawn = [event for event in trace["traceEvents"] if event["name"] == "jit_step"]
    assert summary["schema"] == 1
    assert step["runs"] == len(durations) == len(drawn) / 2 == 30
    assert step["mean_seconds"] == pytest.approx(sum(durations) / 30)
    assert step["dcn_seconds"] > 0 < step["ici_seconds"]
    assert max(e["end_ns"] for e in events) / 1e9 <= summary["simulated_seconds"]
    for part in summary["slices"]:
        assert part["busy_fraction"] == pytest.approx(
            sum(durations) / summary["simulated_seconds"], 0.02
        )
    assert "jit_step" in baseline.stderr
