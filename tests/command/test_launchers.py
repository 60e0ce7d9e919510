"""`byways run` takes what people type: `python` commands, and launchers that start Python."""

import json
import os
import re
import signal
import sys
import time
import venv

import pytest

FLEET = ("--embedded", "--tpu", "v5e-4")

TRAIN = """
import subprocess, sys, threading
from time import perf_counter, sleep
start = perf_counter()
import jax, byways
threads = [threading.Thread(target=lambda: sleep(1000)) for _ in range(2)]
for thread in threads: thread.start()
for thread in threads: thread.join()
total = jax.numpy.arange(4).sum()
print(jax.devices()[0].platform, total, round(perf_counter() - start), round(byways.now()))
if "child" in sys.argv:
    subprocess.run(["python3", "-c", "import jax; print('child', jax.devices()[0].platform)"])
"""
LOOP = """
import threading, jax
jax.numpy.arange(4).sum().item()
try:
    print("looping", flush=True)
    threading.Event().wait(250)
except KeyboardInterrupt:
    print("interrupted", flush=True)
    raise
"""


@pytest.fixture
def write(tmp_path):
    def write(name, text):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
        return tmp_path / name

    write("train.py", TRAIN)
    write("loop.py", LOOP)
    return write


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    venv.create(folder := tmp_path_factory.mktemp("other"), symlinks=True)
    return folder / "bin/python"


def test_python_with_options_and_variables(byways):
    code = (
        "import os, sys, jax\n"
        "print(sys.argv, os.environ['A'], os.environ['B'], __debug__, sys._xoptions)\n"
        "print(jax.devices()[0].platform); 1 / 0"
    )
    command = ("A=1", "env", "B=x=y", "python3", "-uO", "-X", "utf8", "-c", code, "--tpu", "3")
    run = byways("run", *FLEET, "--", *command).finish(1)
    assert run.stdout == "['-c', '--tpu', '3'] 1 x=y False {'utf8': True}\ntpu\n"
    assert re.findall('File "(.*)", line (.)', run.stderr) == [("<string>", "3")]


def test_a_launcher_with_helpers_and_two_programs(byways, write, tmp_path):
    write("package/main.py", "from time import perf_counter as now\nimport inner\ninner.go(now)")
    write(
        "inner.py",
        "import os, time, jax\n"
        "def go(now):\n"
        "    start = now(); time.sleep(500)\n"
        "    print(round(time.perf_counter() - start), os.environ['LIBTPU_INIT_ARGS'])",
    )
    launcher = write(
        "launch.sh",
        f"""
        set -e
        export PYTHONPATH={tmp_path} LIBTPU_INIT_ARGS=--flag JAX_PLATFORMS=tpu
        python3 -c 'import sys, time; time.sleep(0.01); print("byways" in sys.modules)'
        JAX_PLATFORMS=cpu python -c 'import jax; print(jax.devices()[0].platform)'
        python3 -u {tmp_path}/train.py "$1" | tee log
        python -m package.main
        python -m train
        exec python -c 'raise SystemExit(7)'
        """,
    )
    run = byways("run", *FLEET, launcher, "child").finish(7)
    assert run.stdout.splitlines() == [
        "False",
        "cpu",
        "tpu 6 1000 1000",
        "child cpu",
        "500 --flag",
        "tpu 6 1000 2500",
    ]
    assert run.summary["ignored_libtpu_flags"] == ["--flag"]
    assert "byways: warning" not in run.stderr
    assert run.summary["simulated_seconds"] == pytest.approx(2500, abs=0.1)


def test_a_second_program_at_once_is_refused_and_nothing_is_left(byways, write, tmp_path):
    launcher = f"""
        (python {tmp_path}/loop.py > log &)
        until grep -qs looping log; do sleep 0.1; done
        {sys.executable} -c 'import jax; jax.devices()'
    """
    run = byways("run", *FLEET, "bash", "-c", launcher).finish(1)
    assert "another of the launcher's Pythons is using the fleet" in run.stderr
    assert re.search("Ending .*loop.py, which the launcher left running", run.stderr)
    assert run.processes == []


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_to_byways_alone_ends_the_launcher(number, byways, write, tmp_path):
    launcher = f"sleep 250 & python {tmp_path}/loop.py; echo went on"
    run = byways("run", *FLEET, "bash", "-c", launcher).until_printed("looping")
    os.kill(run.process.pid, number)
    run.finish(130 if number == signal.SIGINT else -number)
    while run.processes:  # pytest's timeout ends this wait
        time.sleep(0.1)
    assert run.stdout == ("looping\ninterrupted\n" if number == signal.SIGINT else "looping\n")


def test_a_launcher_is_restarted(byways, scripts):
    options = ("--set", "controller.mode=multi", "--fault", "slice-down slice=0 at=5s for=9s")
    code = "import time, jax; time.sleep(10); print(jax.numpy.arange(4).sum())"
    run = byways("run", *FLEET, *options, "sh", "-c", f"echo start; python -c '{code}'").finish()
    assert run.stdout == "start\nstart\n6\n"


def test_a_launcher_that_misses_the_fleet_is_told_why(byways, write, other_python):
    run = byways("run", *FLEET, "sh", "-c", "python -c pass").finish()
    assert "no Python that the launcher started imported JAX" in run.stderr
    lazy = write(
        "lazy.py",
        "import sys, importlib.util as util\n"
        "spec = util.find_spec('jax'); sys.modules['jax'] = util.module_from_spec(spec)\n"
        "spec.loader.exec_module(sys.modules['jax'])",
    )
    launcher = f"""
        {other_python} -c 'print("helped")'
        {other_python} -c 'import jax' || echo refused
        python -I -c 'import jax; jax.devices()' || echo missed
        python {lazy} || echo stopped
        python -c 'import time; start = time.time(); __import__("jax")'
    """
    run = byways("run", *FLEET, "sh", "-c", launcher).finish()
    assert run.stdout == "helped\nrefused\nmissed\nstopped\n"
    assert f"{other_python} cannot import Byways" in run.stderr
    assert "byways cannot reach this Python" in run.stderr
    assert "<string>:1 used the real clock" in run.stderr


def test_compare_runs_a_launcher_for_each_case(byways, write):
    code = "import sys, time, jax; time.sleep(float(sys.argv[2])); jax.numpy.ones(4).sum().item()"
    launcher = write("launch", f"#!/bin/sh\npython -c '{code}' \"$@\"")
    run = byways("compare", *FLEET, "--vary", "--wait=10,20", "--", launcher).finish()
    summaries = [json.loads(path.read_text()) for path in sorted(run.out.glob("*/summary.json"))]
    assert [round(summary["simulated_seconds"]) for summary in summaries] == [10, 20]


def test_a_sweep_of_a_python_command_says_how_to_replay(byways):
    code = "import os, sys; sys.exit(os.environ['BAD'] == os.environ['BYWAYS_SEED'])"
    run = byways("run", *FLEET, "--seed", "1-2", "--", "BAD=2", "python", "-c", code).finish(1)
    assert re.match(r"seed 1: ok\nseed 2: .*--seed 2 -- BAD=2 python -c ", run.stdout)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("run -- {other} -m json.tool", "cannot import Byways.*install"),
        ("run -- python -u missing.py", "missing.py: no such file"),
        ("run -- bash missing.sh", "missing.sh: no such file"),
        ("run -- env A=1", "nothing to run"),
        ("hunt -- sh -c true", "a hunt.*Python command"),
    ],
)
def test_mistakes(arguments, pattern, byways, other_python):
    stderr = byways(*arguments.format(other=other_python).split()).finish(2).stderr
    assert re.search(pattern, stderr), stderr
    assert "Starting" not in stderr
