import subprocess
import sys

import pytest


@pytest.mark.long
def test_a_few_seeded_schedules(request):
    script = request.config.rootpath / "benchmarks/fault_schedules.py"
    run = subprocess.run([sys.executable, script, "4"], capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-3000:]
    assert run.stdout.startswith("4 schedules, ")
    assert " 0 recoveries" not in run.stdout
