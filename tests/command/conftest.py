"""These tests run the `byways` command, embedded, on a private Ray or on a shared cluster."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from loopback_guard import guarded_environment

from byways._launcher.ray_runtime import private_environment

HERE = Path(__file__).parent


@dataclass
class Cluster:
    environment: dict
    dashboard: str
    toggle_third_node: Callable | None = None

    def job(self, verb, *arguments):
        """Starts `ray job VERB`."""
        environment = os.environ | self.environment
        del environment["RAY_ADDRESS"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        command = ["ray", "job", verb, "--address", self.dashboard, *map(str, arguments)]
        return subprocess.Popen(command, cwd=HERE.parents[1], env=environment, **output)

    def submit(self, *arguments):
        """Starts `byways` as a Ray job, with this checkout as its working directory."""
        return self.job("submit", "--working-dir", ".", "--", "byways", *arguments)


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

    def __init__(self, folder, environment, arguments):
        self.folder, self.out = folder.resolve(), folder / "out"
        with open(folder / "stdout", "w") as stdout, open(folder / "stderr", "w") as stderr:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "byways", *map(str, arguments)],
                cwd=folder,
                env={**guarded_environment(folder / "off-loopback"), **environment},
                stdin=subprocess.PIPE,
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
        log = self.folder / "off-loopback"
        assert not log.exists(), log.read_text()
        return self


@pytest.fixture(scope="session")
def byways(tmp_path_factory):
    runs = []

    def start(command, *arguments, environment=None, out=True):
        arguments = (command, *("--out", "out") * out, *arguments)
        runs.append(Run(tmp_path_factory.mktemp("run"), environment or {}, arguments))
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
def cluster():
    """A real Ray cluster of two nodes, with token authentication."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home, dashboard = Path(folder), free_port()
        settings = private_environment(home)
        environment = {**guarded_environment(home / "off-loopback"), **settings}
        process = subprocess.Popen(
            [sys.executable, HERE / "scripts/cluster.py", str(dashboard), str(free_port())],
            cwd=home,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

        def toggle_third_node():
            print(file=process.stdin, flush=True)
            assert process.stdout.readline() == "done\n"

        try:
            joining = {name: environment[name] for name in (*settings, "PATH")}
            joining["RAY_ADDRESS"] = process.stdout.readline().strip()
            assert joining["RAY_ADDRESS"].startswith("127.0.0.1:")
            yield Cluster(joining, f"http://127.0.0.1:{dashboard}", toggle_third_node)
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="module")
def started_head():
    """A cluster of one node, started as its users start one."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        home, port, dashboard = Path(folder), free_port(), free_port()
        environment = guarded_environment(home / "off-loopback") | private_environment(home)
        command = (
            f"ray start --head --block --node-ip-address 127.0.0.1 --port {port} "
            f"--dashboard-port {dashboard} --dashboard-agent-listen-port {free_port()} "
            f"--ray-client-server-port {free_port()} --disable-usage-stats"
        )
        with (home / "log").open("w") as log:
            output = {"stdout": log, "stderr": log, "start_new_session": True}
            environment["PYTHONUNBUFFERED"] = "1"
            process = subprocess.Popen(command.split(), cwd=home, env=environment, **output)
        try:
            while "runtime started" not in (home / "log").read_text():  # or pytest's timeout
                assert process.poll() is None, (home / "log").read_text()
                time.sleep(0.2)
            joining = environment | {"RAY_ADDRESS": f"127.0.0.1:{port}"}
            yield Cluster(joining, f"http://127.0.0.1:{dashboard}")
            assert not (home / "off-loopback").exists(), (home / "off-loopback").read_text()
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(20)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def head(cluster):
    """The environment in which a command joins the cluster."""
    return cluster.environment
