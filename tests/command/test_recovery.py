"""The elastic example, under simulated faults and real ones."""

import itertools
import re
import signal
import time

import jax
import numpy as np
import pytest

from byways import transformer
from byways.transformer import PRESETS, Model, Recipe

STEPS = 60
ELASTIC = ("demo", "elastic", "--tpu", "v5e-1")
JOB = ("--", "--steps", STEPS, "--checkpoint-every", 25)


@pytest.fixture(scope="module")
def fault_free_norm():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:1]), "dp")
    model, optimizer = (
        Model(PRESETS["tiny"], Recipe("dense", precision="f32"), mesh),
        transformer.adamw(3e-3),
    )
    state = transformer.make_init(model, optimizer)(np.zeros(2, np.uint32))
    train = transformer.make_step(model, optimizer)
    for batch in itertools.islice(transformer.counting_batches(model, 6, 16), STEPS):
        state, _ = train(state, *batch)
    return np.linalg.norm(np.concatenate([np.ravel(x) for x in jax.tree.leaves(state[0])]))


def check_weights(run, expected):
    assert float(re.search(r"norm (\S+),", run.stdout)[1]) == pytest.approx(expected, rel=1e-5)


def attempts(run):
    return re.findall(r"from step (\d+) on slices \((.*)\)", run.stdout)


def test_three_slices_then_two_then_three(byways, fault_free_norm):
    faults = (
        "--fault",
        "slice-down slice=1 step=9 for=90s",
        "--fault",
        "slice-down slice=0 step=99",
    )
    run = byways(*ELASTIC, "--embedded", *faults, *JOB).finish()
    check_weights(run, fault_free_norm)
    assert attempts(run) == [("0", "0, 1, 2"), ("8", "0, 2"), ("17", "0, 1, 2")]
    goodput = run.summary["goodput"]
    assert sum(goodput["seconds"].values()) == pytest.approx(run.summary["simulated_seconds"])
    assert goodput["seconds"]["WASTED_PROGRESS_FROM_DISRUPTION"] == pytest.approx(10, abs=0.2)
    assert goodput["available_slice_efficiency"] == pytest.approx(1 - 30 / 613, abs=1e-3)
    assert run.summary["unfired_faults"] == ["slice-down slice=0 step=99"]


@pytest.mark.long
def test_many_controllers_restart_from_the_checkpoint_on_a_spare(byways, fault_free_norm):
    settings = ("--set", "controller.mode=multi", "--set", "recovery.spare_slices=1")
    fault = ("--fault", "slice-down slice=2 step=30")
    run = byways(*ELASTIC, "--embedded", *settings, *fault, *JOB).finish()
    check_weights(run, fault_free_norm)
    assert attempts(run) == [("0", "0, 1, 2"), ("25", "0, 1, 2")]
    seconds = run.summary["goodput"]["seconds"]
    assert seconds["INFRASTRUCTURE_RECOVERY_FROM_DISRUPTION"] == pytest.approx(60 + 300, abs=0.1)
    assert seconds["WASTED_PROGRESS_FROM_DISRUPTION"] == pytest.approx(50, abs=0.5)


@pytest.mark.long
def test_a_restart_amid_a_checkpoint_does_not_stop_later_saves(byways, fault_free_norm):
    fault = ("--fault", "slice-down slice=1 during=checkpoint for=5s")
    options = ("--embedded", "--set", "controller.mode=multi", *fault)
    run = byways(*ELASTIC, *options, *JOB, environment={"ENABLE_PATHWAYS_PERSISTENCE": "1"})
    check_weights(run.finish(), fault_free_norm)
    assert attempts(run) == [("0", "0, 1, 2")] * 2
    assert next(row for row in run.summary["spans"] if row["name"] == "checkpoint")["runs"] >= 3


@pytest.mark.long
def test_real_hosts_are_killed_and_frozen(byways, fault_free_norm):
    run = byways(*ELASTIC, "--set", "ray.heartbeat_timeout_wall_seconds=6", *JOB)
    hosts = run.until_printed("from step 0").actors("Host")
    while "checkpoints/25" not in run.stderr:  # Orbax's notice of the first save
        time.sleep(0.02)
    busiest = max(hosts, key=lambda host: host.cpu_times().user)  # it runs the steps
    busiest.kill()
    while len(attempts(run)) < 2:
        assert run.process.poll() is None, run.stderr
        time.sleep(0.02)
    next(host for host in hosts if host != busiest).send_signal(signal.SIGSTOP)
    check_weights(run.finish(), fault_free_norm)
    died, froze = run.summary["real_failures"]
    assert ("was lost" in died, "did not answer" in froze) == (True, True)
    assert (run.summary["repeatable"], run.summary["faults"]) == (False, [])
    assert run.processes == []


@pytest.mark.long
def test_a_busy_host_is_not_taken_for_a_frozen_one(byways, scripts):
    options = ("--tpu", "v5e-1", "--set", "ray.heartbeat_timeout_wall_seconds=4")
    run = byways("run", *options, scripts / "busy_host.py").finish()
    assert (run.stdout, run.summary["real_failures"]) == ("7\n", [])


@pytest.mark.parametrize("persistence", "01")
def test_a_save_that_loses_a_slice_is_never_restored(persistence, byways, scripts, tmp_path):
    fleet = ("--tpu", "v5e-1", "--slices", 2, "--set", "network.storage_gbps=32Mbps")
    environment = {"ENABLE_PATHWAYS_PERSISTENCE": persistence}
    run = byways(
        "run",
        "--embedded",
        *fleet,
        scripts / "interrupted_save.py",
        tmp_path,
        environment=environment,
    )
    assert run.finish().stdout.splitlines() == ["saved in 2.1 s", "DATA_LOSS", "[1] [1.]"]


def test_a_sweep_gives_a_replay_command_and_hopeless_polling_ends(byways, scripts):
    script = scripts / "polling.py"
    run = byways("run", "--embedded", "--seed", "0-1", script, "--seed", "mine").finish(1)
    replay = f"seed 1: exit status 1; replay: byways run --embedded --seed 1 {script} --seed mine"
    assert run.stdout.splitlines()[:2] == ["seed 0: ok", replay]
    assert "slice 0 will never return" in (run.out / "seed-1/output.txt").read_text()


@pytest.mark.long
def test_a_lost_ray_node(byways, scripts, cluster):
    cluster.toggle_third_node()
    fleet = ("--tpu", "v5e-1", "--slices", 3)
    run = byways("run", *fleet, scripts / "retrying.py", environment=cluster.environment)
    run.until_printed("counting")
    cluster.toggle_third_node()
    assert run.finish().stdout.endswith("that was no simulated fault 3\n")
    assert len(run.summary["real_failures"]) == 1


def add_and_kill_a_node(cluster):
    """Ray goes on listing it as alive for some seconds."""
    cluster.toggle_third_node()
    cluster.toggle_third_node()


@pytest.mark.long
def test_a_job_starts_before_ray_knows_that_a_node_has_died(cluster, tmp_path):
    add_and_kill_a_node(cluster)
    script = "import jax; print(f'sum {jax.numpy.arange(5).sum()}')"
    fleet = ("--tpu", "v5e-1", "--slices", 3, "--out", tmp_path)
    job = cluster.submit("run", *fleet, "--", "python", "-c", script)
    output = job.communicate(timeout=200)[0]
    assert job.returncode == 0, output
    assert "sum 10" in output


@pytest.mark.long
def test_a_run_does_not_wait_for_room_on_a_dead_node(byways, cluster):
    add_and_kill_a_node(cluster)
    command = ("--tpu", "v5e-1", "--slices", 3, "--", "python", "-c", "import jax; jax.devices()")
    run = byways("run", *command, environment=cluster.environment)
    if run.process.wait(280):
        assert re.search(r"Ray node \w+ died as slice \d started", run.finish(1).stderr)
    else:  # on a slow machine, Ray knows of the death by the time that hosts are placed
        assert len({node for row in run.finish().summary["slices"] for node in row["nodes"]}) == 2
