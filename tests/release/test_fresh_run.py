"""A run today writes all that release 0771477 wrote for the same script."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest

HERE = Path(__file__).parent
STORED = HERE / "stored" / "run"
UNFIRED = "straggler slice=0 factor=2 step=99"


@pytest.fixture(scope="module")
def fresh(tmp_path_factory):
    """The results folder. What the script printed is beside it, in `stdout`."""
    folder = tmp_path_factory.mktemp("release")
    options = ["--tpu", "v5e-4", "--slices", "2", "--seed", "3", "--fault", UNFIRED, "--out", "run"]
    command = [sys.executable, "-m", "byways", "run", "--embedded", *options, HERE / "script.py"]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    (folder / "stdout").write_text(result.stdout)
    return folder / "run"


def summary(folder):
    return json.loads((folder / "summary.json").read_text())


def key_paths(value, path=""):
    """Every key at any depth, as in `.slices[].nodes`. JAX chooses the names under `programs`."""
    if isinstance(value, list):
        return {found for item in value for found in key_paths(item, f"{path}[]")}
    if not isinstance(value, dict):
        return set()
    if path == ".programs":
        return key_paths(list(value.values()), path)
    nested = (found for key, item in value.items() for found in key_paths(item, f"{path}.{key}"))
    return {*(f"{path}.{key}" for key in value), *nested}


def test_the_script_sees_the_same(fresh):
    printed = (fresh.parent / "stdout").read_text().splitlines()
    assert printed == ["first to finish: 1", "slept: 2.0 2.0", "seed: 3 scratch: True"]


def test_the_same_files_are_written(fresh):
    expected = {file.name for file in STORED.iterdir()} | {"report.html"}
    assert {file.name for file in fresh.iterdir()} >= expected


def test_the_summary_has_every_key(fresh):
    old, new = summary(STORED), summary(fresh)
    # Whether the cache lists misses depends on what other tests have left in it.
    old["cache"]["causes"] = old["cache"]["causes"] if new["cache"]["misses"] else []
    assert key_paths(old) - key_paths(new) == set()
    for key in ("schema", "fleet", "exit_status", "unfired_faults", "repeatable"):
        assert new[key] == old[key]
    assert new["metrics"]["trace"] == pytest.approx(old["metrics"]["trace"], rel=1e-5)
    assert new["goodput"]["steps"] == old["goodput"]["steps"]


def test_the_events_have_every_column_and_kind(fresh):
    old, new = (pq.read_table(folder / "events.parquet") for folder in (STORED, fresh))
    for field in old.schema:
        assert new.schema.field(field.name).type == field.type
    assert new.schema.metadata.items() >= old.schema.metadata.items()
    assert set(new["kind"].to_pylist()) >= set(old["kind"].to_pylist())


def test_the_trace_has_every_key(fresh):
    old, new = (
        json.loads(gzip.decompress((folder / "trace.json.gz").read_bytes()))
        for folder in (STORED, fresh)
    )
    assert key_paths(old) - key_paths(new) == set()
    assert new["otherData"]["schema"] == old["otherData"]["schema"]
