"""`byways hunt` on scripts with planted bugs, and the commands that it prints."""

import contextlib
import json
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

FLEET = ("--tpu", "v5e-1", "--slices", 2)
SAME = ("--same", "loss", "--same", "count")
MULTI = ("--set", "controller.mode=multi")
EXAMPLES = Path(__file__).parents[2] / "examples"
long = pytest.mark.long


@pytest.fixture
def hunt(byways):
    def run(*arguments, status, schedules):
        options = ("--embedded", *FLEET, "--schedules", schedules)
        ended = byways("hunt", *options, *arguments).finish(status)
        assert not [path.name for path in ended.folder.glob("checkpoints")]
        return ended, json.loads((ended.out / "hunt.json").read_text())

    return run


def replay(byways, failure):
    program, command, *arguments = shlex.split(failure["command"])
    assert (program, command) == ("byways", "run")
    assert [
        word for index, word in enumerate(arguments) if arguments[index - 1] == "--fault"
    ] == failure["faults"]
    return byways(command, *arguments)


def check_replay(byways, failure):
    run = replay(byways, failure)
    reason = failure["reason"]
    if failure["kind"] == "crash":
        assert reason.split(": ", 1)[1].rpartition(" (at ")[0][:60] in run.finish(1).stderr
    elif failure["kind"] == "different result":
        name = reason.split()[2]
        assert f"{name} ends at {run.finish().summary['metrics'][name][-1]:.8g}," in reason
    else:  # it never ends, so see how far it has got by the first line of progress
        while "Running" not in run.stderr:
            assert run.process.poll() is None, run.stderr
            time.sleep(0.2)
        run.process.terminate()
        summary = run.finish(128 + signal.SIGTERM).summary
        assert summary["unfired_faults"] == []
        assert "count" not in summary["metrics"]
    assert not (run.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("bug", "reason", "faults", "schedules"),
    [
        ("data-position", "different result: loss", 1, 3),
        pytest.param("second-fault", "crash: JaxRuntimeError: DATA_LOSS", 2, 12, marks=long),
        pytest.param("uncommitted", "different result: loss", 1, 24, marks=long),
        pytest.param("counter", "different result: count", 1, 6, marks=long),
        pytest.param("momentum", "different result: loss", 1, 6, marks=long),
        pytest.param("held-lock", "hang: the script never gets past", 1, 6, marks=long),
        pytest.param("dead-arrays", "no progress", 1, 2, marks=long),
    ],
)
def test_a_planted_bug_is_found_shrunk_and_replayed(
    hunt, byways, scripts, bug, reason, faults, schedules
):
    run, result = hunt(*SAME, scripts / "planted.py", bug, status=1, schedules=schedules)
    (failure,) = result["failures"]
    assert (result["schema"], result["schedules"]) == (1, schedules)
    assert failure["reason"].startswith(reason)
    assert [text.split()[0] for text in failure["faults"]] == ["slice-down"] * faults
    assert failure["replayed"]
    assert failure["command"] in run.stdout
    assert "all its arrays are lost" in run.stdout
    check_replay(byways, failure)


@long
def test_the_correct_script_has_no_findings_in_any_situation(hunt, scripts):
    _, result = hunt(*SAME, scripts / "planted.py", "none", status=0, schedules=100)
    assert result["failures"] == result["set_aside"] == result["not_reached"] == []
    assert result["never_arose"] == ["in a transfer", "in a pause"]  # it sleeps only in recoveries
    assert result["repeats"]


@long
def test_a_restarted_script_and_its_torn_checkpoint(hunt, byways, scripts):
    hunt(*MULTI, "--same", "x", scripts / "restarted.py", "whole", status=0, schedules=8)
    _, result = hunt(*MULTI, "--same", "x", scripts / "restarted.py", "torn", status=1, schedules=8)
    (failure,) = result["failures"]
    assert failure["reason"].startswith("crash: FileNotFoundError")
    assert "during=checkpoint" in failure["faults"][0]
    assert "FileNotFoundError" in replay(byways, failure).finish(1).stderr


def test_a_clear_error_with_nothing_left_is_no_finding(hunt, scripts):
    run, result = hunt("--same", "value", scripts / "replicas.py", status=0, schedules=6)
    assert result["covered"]["two at once"]
    assert "every replica is lost" in result["set_aside"][0]["reason"]
    assert "no recovery was possible" in run.stdout


@long
def test_retrying_with_no_pause_is_not_taken_for_a_bug(hunt, scripts):
    arguments = ("--kinds", "slice-down", scripts / "replicas.py", "eager")
    run, result = hunt(*arguments, status=0, schedules=9)
    assert "not judged" in [each["kind"] for each in result["set_aside"]]
    assert "Not judged" in run.stdout


@long
def test_corruption_changes_a_result(hunt, byways, scripts):
    arguments = ("--kinds", "corrupt", "--same", "value", scripts / "replicas.py")
    _, result = hunt(*arguments, status=1, schedules=6)
    (failure,) = result["failures"]
    assert failure["faults"][0].startswith("corrupt slice=0 chip=0")
    check_replay(byways, failure)


@long
def test_a_script_that_does_not_repeat(hunt, byways, scripts):
    run, result = hunt(scripts / "replicas.py", "random", status=0, schedules=1)
    assert "does not repeat: value was" in run.stderr
    assert result["repeats"] is False
    run = byways("hunt", "--embedded", "--same", "value", scripts / "replicas.py", "random")
    assert "does not repeat" in run.finish(2).stderr


def test_a_metric_that_is_never_recorded(byways, scripts):
    run = byways("hunt", "--embedded", "--same", "valeu", scripts / "replicas.py").finish(2)
    assert "never records that metric (it records value)" in run.stderr


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--kinds slice-dwon", "no kind 'slice-dwon'"),
        ("--kinds cube-down", "does not suit this fleet"),
        ("--seed 0-9", "one seed"),
    ],
)
def test_mistaken_options(byways, scripts, option, words):
    assert words in byways("hunt", *option.split(), scripts / "replicas.py").finish(2).stderr


@long
def test_ctrl_c_keeps_the_findings_and_leaves_no_process(byways, scripts):
    options = ("--embedded", *FLEET, *SAME, "--time-budget", "1h")
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as after a shell script's `&`
    try:
        run = byways("hunt", *options, scripts / "planted.py", "data-position")
    finally:
        signal.signal(signal.SIGINT, handler)
    while "different result" not in run.stderr:
        assert run.process.poll() is None, run.stderr
        time.sleep(0.1)
    run.process.send_signal(signal.SIGINT)
    result = json.loads((run.finish(1).out / "hunt.json").read_text())
    assert result["ending"] == "interrupted"
    assert not result["failures"][0]["shrunk"]
    assert run.processes == []


def test_a_killed_worker_ends_the_hunt_and_leaves_no_process(byways, scripts):
    options = ("--embedded", *FLEET, "--jobs", 1, "--kinds", "slice-down")
    run = byways("hunt", *options, scripts / "replicas.py", "eager")
    while "With no faults" not in run.stderr:
        assert run.process.poll() is None, run.stderr
        time.sleep(0.1)
    [worker] = psutil.Process(run.process.pid).children()
    while len(started := worker.children(recursive=True)) < 3:  # a template, a fleet and a script
        time.sleep(0.1)
    worker.kill()
    assert "a worker's process was lost" in run.finish(1).stderr
    while any(map(is_alive, started)):  # pytest's timeout ends this wait
        time.sleep(0.1)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@long
def test_ray_tasks_find_what_threads_do(hunt, byways, head):
    arguments = ("--same", "loss", EXAMPLES / "resumable_train.py")
    _, alone = hunt("--jobs", 1, *arguments, status=1, schedules=8)
    options = (*FLEET, "--schedules", 8, "--jobs", 2)
    run = byways("hunt", *options, *arguments, environment=head).finish(1)
    assert json.loads((run.out / "hunt.json").read_text()) == alone


@long
def test_a_private_ray_runs_one_schedule_for_each_cpu(byways, scripts):
    all_cpus = psutil.Process().cpu_affinity()
    psutil.Process().cpu_affinity(all_cpus[:1])  # which the hunt inherits
    try:
        run = byways("hunt", *FLEET, "--schedules", 12, scripts / "planted.py", "none")
    finally:
        psutil.Process().cpu_affinity(all_cpus)
    counts = set()
    while run.process.poll() is None:
        with contextlib.suppress(psutil.Error):
            counts.add(len(run.actors("_run_task")))
        time.sleep(0.2)
    run.finish()
    assert max(counts) in (1, 2)  # a look can span the end of one task and the start of the next


SETS_UP_JAX_AND_WRITES = """
import os, sys
from pathlib import Path
os.environ["JAX_ENABLE_X64"] = "1"
import jax.numpy as jnp
import byways

assert jnp.ones(1).dtype == "float64"
for path in map(Path, ("made.txt", Path(__file__).with_name("beside.txt"), *sys.argv[1:])):
    path.touch(exist_ok=False)
assert Path("data.txt").read_text() == "mine"
Path("data.txt").write_text("spoilt")
try:
    Path(".git/HEAD").write_text("spoilt")
except PermissionError:
    byways.record("refused", 1)
"""


def test_runs_see_neither_each_others_files_nor_change_the_users(tmp_path):
    folder = tmp_path / "project"
    (folder / ".git").mkdir(parents=True)
    files = {"train.py": SETS_UP_JAX_AND_WRITES, "data.txt": "mine", ".git/HEAD": "mine"}
    for name, text in files.items():
        (folder / name).write_text(text)
    options = ["--embedded", "--tpu", "v5e-1", "--schedules", "2", "--same", "refused"]
    options += ["--kinds", "straggler", "--out", tmp_path / "out"]
    script = ["train.py", folder / "absolute.txt", tmp_path / "outside.txt"]
    command = [sys.executable, "-m", "byways", "hunt", *options, *script]
    run = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)

    assert run.returncode == 0, run.stderr
    assert "does not repeat" not in run.stderr
    assert "order of its imports" not in run.stderr
    left = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert left == files
    assert not (tmp_path / "outside.txt").exists()
