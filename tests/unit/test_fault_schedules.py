import subprocess
import sys

import pytest


@pytest.mark.long
def test_a_short_hunt_over_the_elastic_example(request):
    script = request.config.rootpath / "benchmarks/fault_schedules.py"
    command = [sys.executable, script, "soak", "8"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-3000:]
    assert "in a recovery" in run.stdout.partition("Faults struck:")[2].partition("\n")[0]
    assert "8 schedules, 0 findings, 0 causes set aside" in run.stdout
