"""These tests run the `byways` command, on a private Ray or on one shared head."""

import contextlib
import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

HERE = Path(__file__).parent


def guarded_environment(log):
    paths = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(HERE / "guard"),
    }
    return {**os.environ, **paths, "OFF_LOOPBACK_LOG": str(log)}


def tagged_processes(tag):
    """A run's processes are known by their folder, which even orphans keep."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.status() != psutil.STATUS_ZOMBIE and process.cwd() == str(tag):
                found.append(process)
    return found


class Run:
    """One `byways` command, in a folder and a process group of its own."""

    def __init__(self, folder, environment, command, arguments):
        self.folder, self.out = folder.resolve(), folder / "out"
        with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "byways", command, "--out", "out", *map(str, arguments)],
                cwd=folder,
                env={**guarded_environment(folder / "off-loopback"), **environment},
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )

    stdout = property(lambda self: (self.folder / "stdout").read_text())
    stderr = property(lambda self: (self.folder / "stderr").read_text())
    summary = property(lambda self: json.loads((self.out / "summary.json").read_text()))
    processes = property(lambda self: tagged_processes(self.folder))

    def actors(self, name):
        """Of a private Ray."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        return [child for child in children if "".join(child.cmdline()).startswith(f"ray::{name}")]

    def until_printed(self, text):
        while text not in self.stdout:  # pytest's timeout ends this wait
            assert self.process.poll() is None, self.stderr
            time.sleep(0.1)
        return self

    def finish(self, status=0):
        assert self.process.wait(280) == status, self.stderr
        assert not (self.folder / "off-loopback").exists(), (
            self.folder / "off-loopback"
        ).read_text()
        return self


@pytest.fixture(scope="session")
def byways(tmp_path_factory):
    runs = []

    def start(command, *arguments, environment=None):
        runs.append(Run(tmp_path_factory.mktemp("run"), environment or {}, command, arguments))
        return runs[-1]

    yield start
    for run in runs:
        if run.process.poll() is None:
            os.killpg(run.process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def scripts():
    return HERE / "scripts"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def head():
    """A real `ray start --head` with token authentication. Yields the environment to join it."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home, port, dashboard = Path(folder), free_port(), free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray asks which cloud it is on
        settings = {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
        }
        environment = {**guarded_environment(home / "off-loopback"), **settings}
        options = f"--node-ip-address 127.0.0.1 --port {port} --dashboard-port {dashboard}"
        options += f" --dashboard-agent-listen-port {free_port()} --num-cpus 2"
        with open(home / "log", "w") as log:
            process = subprocess.Popen(
                f"ray start --head --block --disable-usage-stats {options}".split(),
                cwd=home,
                env={**environment, "PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            while "runtime started" not in (home / "log").read_text():
                assert process.poll() is None, (home / "log").read_text()
                time.sleep(0.2)
            yield {
                **{name: environment[name] for name in (*settings, "PATH")},
                "RAY_ADDRESS": f"127.0.0.1:{port}",
                "DASHBOARD": f"http://127.0.0.1:{dashboard}",
            }
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
