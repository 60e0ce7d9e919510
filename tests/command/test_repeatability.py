"""One sharded Optax script: its values, its timeline and its results."""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

FLEET = ("--tpu", "v5e-4", "--slices", 2)


@pytest.fixture(scope="module")
def baseline(byways, scripts):
    return byways("run", "--embedded", *FLEET, scripts / "train.py").finish()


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


@pytest.mark.long
@pytest.mark.timeout(900)  # an RL run and a second job share two cores
def test_two_ray_jobs_at_once_on_two_nodes(baseline, scripts, cluster, tmp_path):
    """One learns. The other repeats the baseline, despite the load and batches of one node."""
    one_by_one = ("--set", "controller.max_batch_nodes=1", "--out", tmp_path / "again")
    learner = ("rl", "--tpu", "v5e-1", "--", "--off-policy-steps", 2)
    first, started = cluster.submit("demo", *learner), ""
    while "Fleet ready" not in started and (line := first.stdout.readline()):
        started += line  # Ray's own unpacking of a new folder is not safe for two jobs at once
    jobs = [cluster.submit("run", *FLEET, *one_by_one, scripts / "train.py"), first]
    outputs = [jobs[0].communicate(timeout=600)[0], started + first.stdout.read()]
    first.wait(10)
    assert [job.returncode for job in jobs] == [0, 0], "".join(outputs)
    folders = (re.search(r"Results are in (\S+);", output)[1] for output in outputs)
    again, rl = (json.loads(Path(folder, "summary.json").read_text()) for folder in folders)
    assert len({node for part in again["slices"] for node in part["nodes"]}) == 2
    assert all(line in outputs[0] for line in baseline.stdout.splitlines())
    events = [
        pq.read_table(out / "events.parquet").to_pylist()
        for out in (baseline.out, tmp_path / "again")
    ]
    assert events[0] == events[1]
    assert re.findall("took .*", outputs[0]) == re.findall("took .*", baseline.stderr) != []
    assert max(rl["metrics"]["reward"][:5]) < 0.3 < 0.8 < min(rl["metrics"]["reward"][-5:])
    assert max(rl["metrics"]["staleness"]) == 2
    assert all(part["busy_fraction"] > 0 for part in rl["slices"])
    assert f"ray={cluster.environment['RAY_ADDRESS']}" in outputs[1]
    assert {"jit_extend", "jit_score", "jit_train_step"} <= {c["name"] for c in rl["computations"]}
    assert rl["transfers"][0]["name"] == "DCN copy"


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
