"""However a run ends, its status comes through, its results are written and nothing is left."""

import os
import signal
import subprocess
import sys

import pytest

ONE_HOST = ("--tpu", "v5e-4")


def test_an_exception(byways, scripts):
    run = byways("run", *ONE_HOST, scripts / "ending.py", "raise").finish(1)
    assert run.stderr.count('  File "') == 1
    assert 'KeyError: "the script\'s own"' in run.stderr
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []


def test_an_exit_status_arguments_and_the_simulated_clock(byways, scripts, head):
    arguments = ("exit", "--tpu", "-x")
    run = byways("run", *ONE_HOST, scripts / "ending.py", *arguments, environment=head).finish(7)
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


def test_a_dead_controller(byways, scripts):
    run = byways("run", *ONE_HOST, scripts / "ending.py", "loop").until_printed("recorded")
    run.actors("Controller")[0].kill()
    assert "the controller was lost" in run.finish(1).summary["fleet_error"]
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []
