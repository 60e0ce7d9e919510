import json
import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_rl_demo_learns_as_a_ray_job(head, tmp_path):
    environment = {**os.environ, **head}
    del environment["RAY_ADDRESS"]
    submit = f"ray job submit --address {head['DASHBOARD']} --working-dir . --".split()
    job = subprocess.run(
        [*submit, "byways", "demo", "rl", "--out", tmp_path],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert job.returncode == 0, job.stdout + job.stderr
    assert f"ray={head['RAY_ADDRESS']}" in job.stdout
    summary = json.loads((tmp_path / "summary.json").read_text())
    rewards = summary["metrics"]["reward"]
    assert max(rewards[:5]) < 0.3
    assert min(rewards[-5:]) > 0.8
    assert {"jit_sample", "jit_score", "jit_train_step"} <= {
        c["name"] for c in summary["computations"]
    }
    assert all(part["busy_fraction"] > 0 for part in summary["slices"])
    assert summary["transfers"][0]["name"] == "DCN copy"


def test_the_matmul_demo_and_shapes_only(byways, head):
    fleet = ("matmul", "--set", "ray.max_host_processes=2")
    real = byways("demo", *fleet, "--", "--size", 1024, environment=head)
    hollow = byways("demo", *fleet, "--shapes-only", "--", "--size", 1024, environment=head)
    rows = real.finish().stdout.splitlines()[1:]
    assert [row.endswith(" 0%  matches NumPy") for row in rows] == [True, True, False]
    assert "Mismatched elements" in hollow.finish(1).stderr  # it read zeros, and says so
    assert "returned zeros, not real values" in hollow.stderr
