"""Prices of other people's programs stay near their measurements. The subsets are fixed."""

import importlib
import statistics

import pytest

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def benchmark(request, monkeypatch):
    monkeypatch.syspath_prepend(request.config.rootpath / "benchmarks")
    return importlib.import_module


@pytest.mark.parametrize(
    ("group", "stride", "limit"), [("kernel xla", 25, 0.12), ("kernel pallas", 15, 0.15)]
)
def test_single_kernels(group, stride, limit, benchmark, tmp_path):
    kernels = benchmark("kernels")
    rows = [row for row in kernels.read_rows() if row.group == group][::stride]
    kernels.lower(rows, tmp_path)
    time_errors = []
    memory_errors = []
    for row in rows:
        price = benchmark("saved_programs").case(row, tmp_path).price(row.fleet.chip.tuning)
        time_errors.append(abs(price.seconds / row.measured_seconds - 1))
        if row.compiler_peak_bytes:
            memory_errors.append(abs(price.memory.peak_bytes / row.compiler_peak_bytes - 1))
    assert statistics.median(time_errors) <= limit
    assert statistics.median(memory_errors) <= 0.02


def test_maxtext_runs(python, tmp_path):
    rows = ["qwen3-8b-v6e8-b4-s2048", "7x-512-qwen3-235b-a22b-4k-bf16", "v6e-256-mixtral-8x22b"]
    table = python("benchmarks/maxtext.py", "lower", tmp_path, *rows).splitlines()
    cells = [line.split(" | ") for line in table if line.startswith(tuple(f"| {r} " for r in rows))]
    errors = [abs(float(row[1]) / float(row[2]) - 1) for row in cells]
    assert len(errors) == len(rows)
    assert max(errors) <= 0.25
