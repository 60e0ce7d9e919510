"""Mistakes are refused before Ray starts."""

import re
import socket

import pytest

MISTAKES = {
    "--tpu v5e-17": "v5e-17.*v5e-16",
    "--tpu h100": "h100.*v5e",
    "--slices 0": "fleet.slices.*0.*1",
    "--slices two": "fleet.slices.*two.*integer",
    "--set fleet.slice=2": "fleet.slice.*fleet.slices",
    "--set network.dcn_latency_us=-1": "network.dcn_latency_us.*-1.*0",
    "--set seed": "KEY=VALUE",
    "--fault slice-down": "slice-down needs slice=",
    "--config missing.yaml": "missing.yaml",
    "--out /dev/null/out": "/dev/null/out.*folder",
    "--tpus v5e-8": "--tpus.*--tpu",
}


def check_refused(run, pattern):
    stderr = run.finish(2).stderr
    assert re.search(pattern, stderr, re.DOTALL), stderr
    assert "Traceback" not in stderr
    assert "Starting" not in stderr


@pytest.mark.parametrize("options", MISTAKES)
def test_options(options, byways, scripts):
    check_refused(byways("run", *options.split(), scripts / "train.py"), MISTAKES[options])


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        ("run missing.py", "missing.py"),
        ("run --weight 2 -m json", "--server"),
        ("compare --vary seed rl", "KEY=A,B"),
        ("compare --vary controller.mode=one,multi rl", "one.*single"),
        ("serve --host 0.0.0.0", "--allow-remote"),
        ("run -m missing.module", "missing.module"),
        ("demo rll", "rll.*rl, matmul"),
        ("demo matmul --slices 1", "1.*at least 2"),
    ],
)
def test_programs(arguments, pattern, byways):
    check_refused(byways(*arguments.split()), pattern)


def test_a_file(byways, scripts, tmp_path):
    (tmp_path / "bad.yaml").write_text("ray: {max_host_processes: many}")
    run = byways("run", "--config", tmp_path / "bad.yaml", scripts / "train.py")
    check_refused(run, "ray.max_host_processes.*many.*integer")


def test_a_ray_address_where_nothing_listens(byways, scripts):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        run = byways("run", "--set", f"ray.address={address}", scripts / "train.py").finish(1)
    assert f"no Ray head answers at {address}" in run.stderr
