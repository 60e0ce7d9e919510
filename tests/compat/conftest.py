"""Stock frameworks on a fleet. `make compat` names each file to pytest, in its own environment."""

import subprocess
import sys
from pathlib import Path

import pytest
from loopback_guard import guarded_environment

collect_ignore_glob = ["test_*.py"]  # unless they are named, so `make test` leaves them out

_ROOT = Path(__file__).parents[2]


@pytest.fixture
def python(tmp_path):
    """Runs Python from the checkout's root, and returns all that it printed."""

    def run(*arguments, **variables):
        off_loopback = tmp_path / "off-loopback.log"
        process = subprocess.run(
            [sys.executable, *arguments],
            cwd=_ROOT,
            env=guarded_environment(off_loopback) | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert process.returncode == 0, process.stdout[-6000:]
        assert not off_loopback.exists(), off_loopback.read_text()
        return process.stdout

    return run
