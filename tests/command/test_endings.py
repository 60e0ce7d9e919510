"""However a run ends, its status comes through, its results are written and nothing is left."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

ONE_HOST = ("--tpu", "v5e-4")


def test_an_exception(byways, scripts):
    run = byways("run", *ONE_HOST, scripts / "ending.py", "raise").finish(1)
    assert run.stderr.count('  File "') == 1
    assert 'KeyError: "the script\'s own"' in run.stderr
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []


def test_an_exit_status_arguments_and_the_simulated_clock(byways, scripts):
    arguments = ("exit", "--tpu", "-x")
    run = byways("run", "--embedded", *ONE_HOST, scripts / "ending.py", *arguments).finish(7)
    assert run.stdout == "recorded\nslept 7200 with ['--tpu', '-x'] as __main__\n7200\n"
    assert run.summary["simulated_seconds"] == pytest.approx(7200, abs=0.1)


@pytest.mark.long
def test_a_clean_exit_is_quiet_when_jax_was_imported_first(head):
    script = "import jax, byways; byways.start(tpu='v5e-1'); print(jax.numpy.arange(3).sum())"
    environment = {k: v for k, v in (os.environ | head).items() if k != "TF_CPP_MIN_LOG_LEVEL"}
    run = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert run.stdout == "3\n"
    assert [line for line in run.stderr.splitlines() if not line.startswith("byways: ")] == []


def test_ctrl_c(byways, scripts):
    run = byways("run", *ONE_HOST, scripts / "ending.py", "loop").until_printed("recorded")
    sockets = [s for process in run.processes for s in process.net_connections()]
    assert len(run.processes) > 6
    assert {address.ip for s in sockets for address in (s.laddr, s.raddr) if address} <= {
        "127.0.0.1",
        "::ffff:127.0.0.1",
        "::1",
    }
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish(130).summary["metrics"] == {"total": [6]}
    assert run.processes == []


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGINT, ["--embedded"]), pytest.param(signal.SIGTERM, [], marks=pytest.mark.long)],
)
def test_a_signal_ends_a_sweep_and_keeps_its_finished_seeds(byways, tmp_path, number, options):
    code = """
import os, threading
if os.environ["BYWAYS_SEED"] == "1":
    print(os.environ["BYWAYS_SCRATCH"], file=open("scratch.txt", "w"), flush=True)
    threading.Event().wait()
"""
    (script := tmp_path / "second_seed_waits.py").write_text(code)
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # as after a shell script's `&`
    try:
        run = byways("run", *options, *ONE_HOST, "--seed", "0-1", script)
    finally:
        signal.signal(signal.SIGINT, handler)
    note = run.folder / "scratch.txt"
    while not (note.exists() and note.read_text()):  # pytest's timeout ends this wait
        assert run.process.poll() is None, run.stderr
        time.sleep(0.1)
    run.process.send_signal(number)
    assert run.finish(128 + number).stdout == "seed 0: ok\n"
    assert all(line.startswith("byways: ") for line in run.stderr.splitlines())
    assert (run.out / "seed-0/summary.json").exists()
    while run.processes:
        time.sleep(0.1)
    assert not os.path.exists(note.read_text().strip())


def test_a_dead_controller(byways, scripts):
    run = byways("run", *ONE_HOST, scripts / "ending.py", "loop").until_printed("recorded")
    run.actors("Controller")[0].kill()
    assert "the controller was lost" in run.finish(1).summary["fleet_error"]
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs glibc")
def test_a_crash_of_an_embedded_fleet_leaves_the_results(byways):
    code = """
import ctypes, jax, byways
from jax.experimental import colocated_python
byways.record("total", 6)
[cpu] = colocated_python.colocated_cpu_devices(jax.devices()[:1])
crash = colocated_python.colocated_python(lambda x: ctypes.CDLL(None).abort())
crash(jax.device_put(1.0, cpu))
"""
    run = byways("run", "--embedded", *ONE_HOST, "python", "-c", code).finish(1)
    assert "crashed in native code" in run.summary["fleet_error"]
    assert run.summary["metrics"] == {"total": [6]}
    assert (run.out / "report.html").exists()


def test_a_script_that_takes_over_the_results_folder(byways, tmp_path):
    (script := tmp_path / "clear.py").write_text(
        "import os, pathlib, shutil, byways\n"
        "shutil.rmtree('out'); os.mkdir('out')\n"
        "pathlib.Path('out/summary.json').write_text('mine')\n"
        "with byways.span('odd \\udc80'): byways.record('total', 6)\n"
    )
    run = byways("run", "--embedded", script).finish()
    assert (run.out / "summary.json").read_text() == "mine"
    assert json.loads((run.out / "byways-summary.json").read_text())["metrics"] == {"total": [6]}
    assert (run.out / "report.html").exists()
    again = byways("run", "--out", run.out, script, out=False).finish(2)
    assert "summary.json, which it did not write" in again.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("actor", "name"), [("Controller", "the controller"), ("Slice", "slice 0")]
)
def test_a_frozen_actor(actor, name, byways, scripts):
    options = (*ONE_HOST, "--set", "ray.heartbeat_timeout_wall_seconds=4")
    run = byways("run", *options, scripts / "ending.py", "loop").until_printed("recorded")
    time.sleep(3)  # for a first heartbeat; until then, it has the time to start
    run.actors(actor)[0].send_signal(signal.SIGSTOP)
    assert f"{name} did not answer" in run.finish(1).summary["fleet_error"]
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []


@pytest.mark.long
def test_a_ray_job_that_is_stopped_leaves_its_results(started_head, scripts, tmp_path):
    job = started_head.submit("run", *ONE_HOST, "--out", tmp_path, scripts / "ending.py", "loop")
    printed = ""
    while "recorded" not in printed:
        line = job.stdout.readline()
        assert line, printed
        printed += line
    assert f"ray={started_head.environment['RAY_ADDRESS']}" in printed
    assert started_head.job("stop", re.search(r"raysubmit_\w+", printed)[0]).wait(60) == 0
    job.communicate(timeout=60)
    summary = json.loads((tmp_path / "summary.json").read_text())
    assert (summary["exit_status"], summary["metrics"]) == (128 + signal.SIGTERM, {"total": [6]})
    assert (tmp_path / "report.html").exists()
