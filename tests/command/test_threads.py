"""The script's side of the clock: its threads, saves, frameworks and CPU time."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pyarrow.parquet as pq
import pytest

SCRIPTS = Path(__file__).parent / "scripts"
ONE_CHIP = ("run", "--embedded", "--tpu", "v5e-1", "--shapes-only")


def events(run):
    return pq.read_table(run.out / "events.parquet").to_pylist()


@pytest.fixture(scope="module")
def threaded(byways):
    return byways(*ONE_CHIP, SCRIPTS / "threads.py").finish()


def test_threads_share_the_clock(threaded):
    *lines, last = threaded.stdout.splitlines()
    seconds = {line.split()[0]: float(line.split()[1]) for line in lines}
    step_seconds = seconds["alone"] / 10
    assert step_seconds > 0.04
    assert seconds["slow_loader"] == pytest.approx(10 * 0.5 + step_seconds, abs=0.02)
    assert seconds["quick_loader"] == pytest.approx(0.02 + 10 * step_seconds, abs=0.02)
    assert lines[3:] == [
        "executor 1003.0 [8, 8, 24]",
        "watchdog 600.0 (160, False)",
        "timeouts 2500.0 2",
        "held_locks 3.0 None",
        "polling 0.1 None",
    ]
    assert last == "outlived"
    assert threaded.summary["repeatable"]


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_threaded_script_repeats_with_and_without_load(byways, threaded):
    def check(runs):
        for run in runs:
            assert events(run.finish()) == events(threaded)
            assert run.summary["repeatable"]

    for _ in range(5):
        check([byways(*ONE_CHIP, SCRIPTS / "threads.py") for _ in range(2)])
    load = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(2)]
    try:
        for _ in range(2):
            check([byways(*ONE_CHIP, SCRIPTS / "threads.py") for _ in range(5)])
    finally:
        for process in load:
            process.kill()
            process.wait()


def test_a_script_ends_with_an_executor_still_open(byways, tmp_path):
    (tmp_path / "open_pool.py").write_text(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "pool = ThreadPoolExecutor()\n"
        "print(pool.submit(int, '7').result())\n"
    )
    assert byways(*ONE_CHIP, tmp_path / "open_pool.py").finish().stdout == "7\n"


def test_a_wait_that_cannot_be_seen_never_hangs_the_run(byways):
    run = byways("run", "--embedded", "--tpu", "v5e-1", SCRIPTS / "unseen_waits.py").finish()
    assert run.stdout.split() == ["slept", "received", "7.0", "spun", "True"]
    [free_sleep] = run.summary["unpriced"]
    assert free_sleep.endswith("unseen_waits.py:34, on a library's thread")
    assert not run.summary["repeatable"]
    assert "a library's thread waited for the fleet" in run.summary["unrepeatable_reasons"]
    assert any("MainThread blocked" in reason for reason in run.summary["unrepeatable_reasons"])


@pytest.mark.parametrize(
    ("persistence", "after_loss"),
    [("1", "DATA_LOSS False"), ("0", "True")],
    ids=["hosts", "client"],
)
def test_a_save_goes_on_in_the_background(byways, persistence, after_loss):
    """16 MiB take 13.4 s. What the client has read out, it can write whatever befalls a slice."""
    fleet = ("--embedded", "--tpu", "v5e-1", "--slices", 2, "--set", "network.storage_gbps=0.01")
    environment = {"ENABLE_PATHWAYS_PERSISTENCE": persistence}
    run = byways("run", *fleet, SCRIPTS / "background_saves.py", environment=environment).finish()
    assert run.stdout.splitlines() == [
        "returned 0 False",
        "slept 20 True",
        "queued 33 False",
        "waited 47 True",
        "[3]",
        "v1 returned 0 False",
        "v1 waited 13 True",
        "loop waited 13 True",
        after_loss,
    ]
    assert run.summary["repeatable"]


def test_an_installed_framework_gets_the_clock_and_other_libraries_do_not(byways, tmp_path):
    scheme = sysconfig.get_preferred_scheme("user")
    installed = Path(sysconfig.get_path("purelib", scheme, {"userbase": tmp_path}))
    timer = "import time\ndef read(): return time.time()\n"
    for package, source in {"trainer": "import jax", "logger": ""}.items():
        (installed / package).mkdir(parents=True)
        (installed / package / "__init__.py").write_text(source)
        (installed / package / "timer.py").write_text(timer)
    (tmp_path / "launch.py").write_text(
        f"import sys, time; sys.path.append({str(installed)!r})\n"
        "import trainer.timer, logger.timer\n"
        "time.sleep(10_000)\n"
        "print(round((trainer.timer.read() - logger.timer.read()) / 10_000))\n"
    )
    environment = {"PYTHONUSERBASE": str(tmp_path)}
    assert (
        byways(*ONE_CHIP, tmp_path / "launch.py", environment=environment).finish().stdout == "1\n"
    )


def test_the_scripts_cpu_time_is_measured_and_charged_only_on_request(byways):
    free = byways(*ONE_CHIP, SCRIPTS / "busy_script.py").finish().summary
    assert free["steps"]["script_cpu_seconds"] == pytest.approx(0.05, abs=0.01)
    assert free["step_seconds"] < 0.01
    assert "Only --host-time counts that" in free["bottleneck"]
    assert free["repeatable"]

    charged = byways(*ONE_CHIP, "--host-time", SCRIPTS / "busy_script.py").finish().summary
    assert charged["step_seconds"] == pytest.approx(free["step_seconds"] + 0.05, abs=0.01)
    assert charged["bottleneck"].endswith("most of the rest goes to script's CPU.")
    [compiles] = [span for span in charged["spans"] if span["name"] == "compile"]
    assert compiles["total_seconds"] == pytest.approx(free["compile"]["seconds"], rel=1e-3)
    assert charged["unrepeatable_reasons"] == ["--host-time charged real CPU time"]


def test_a_restore_repeats_however_the_disk_answers(byways):
    runs = [byways("run", "--embedded", "--tpu", "v5e-4", SCRIPTS / "restores.py") for _ in "ab"]
    first, second = (events(run.finish()) for run in runs)
    assert sum(event["kind"] == "upload" for event in first) > 4 * 24
    assert first == second
