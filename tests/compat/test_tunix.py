import re

import pytest

SCRIPT = "benchmarks/scripts/tunix_grpo.py"


def distance_moved(output):
    return float(re.search(r"3 steps moved the weights by (\S+)", output)[1])


@pytest.mark.timeout(600)
def test_grpo_across_two_slices_moves_the_weights_as_on_cpus(python, tmp_path):
    fleet = ["--embedded", "--tpu", "v5e-4", "--slices", "2", "--out", tmp_path / "run"]
    on_fleet = distance_moved(python("-m", "byways", "run", *fleet, SCRIPT))
    on_cpus = distance_moved(python(SCRIPT, JAX_NUM_CPU_DEVICES="8"))
    assert on_cpus > 1e-4
    assert on_fleet == pytest.approx(on_cpus, abs=2e-6)
