"""Runs the `byways` command for a benchmark."""

import json
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

BYWAYS = [sys.executable, "-m", "byways"]
SCRIPTS = Path(__file__).parent / "scripts"


def summary_of(command, environment=None):
    """`command` starts with run or demo. The summary also gets what the script printed."""
    first, *rest = shlex.split(command)
    with tempfile.TemporaryDirectory() as out:
        arguments = [*BYWAYS, first, "--out", out, *rest]
        run = subprocess.run(
            arguments, capture_output=True, text=True, env=environment, timeout=1800
        )
        if run.returncode:
            raise SystemExit(f"byways {command} failed:\n{run.stderr[-3000:]}")
        return json.loads(Path(out, "summary.json").read_text()) | {"stdout": run.stdout}
