"""However a run ends, its status comes through, its results are written and nothing is left."""

import os
import signal

import psutil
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
    assert run.stdout == "recorded\nslept 7200 with ['--tpu', '-x'] as __main__\n"
    assert run.summary["simulated_seconds"] == pytest.approx(7200, abs=0.1)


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
    ("harm", "message"),
    [(signal.SIGKILL, "was lost"), (signal.SIGSTOP, "did not answer")],
    ids=["dies", "freezes"],
)
def test_a_host_process_that(harm, message, byways, scripts):
    impatient = ("--set", "ray.heartbeat_timeout_wall_seconds=4")
    run = byways("run", *ONE_HOST, *impatient, scripts / "ending.py", "loop")
    children = psutil.Process(run.until_printed("recorded").process.pid).children(recursive=True)
    [host] = [child for child in children if "".join(child.cmdline()).startswith("ray::Host")]
    host.send_signal(harm)
    assert f"host 0 of slice 0 {message}" in run.finish(1).summary["fleet_error"]
    assert run.summary["metrics"] == {"total": [6]}
    assert run.processes == []
