"""What users stored with release 0771477 still opens, and nothing in it is dropped.

That release read each file in `stored/`, and wrote `stored/run` from `script.py`. The script's
folder was then cut from the paths in it. Never edit these files: add new ones for a new release.
"""

import base64
import gzip
import json
import re
import shutil
from dataclasses import asdict
from pathlib import Path

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from byways._cli import app
from byways._estimate.inputs import read_table, read_workload
from byways._net.scenario import make_scenarios
from byways.cluster.config.loader import load_config, read_yaml

STORED = Path(__file__).parent / "stored"
ESTIMATE_KEYS = """schema fleet step_seconds mxu_seconds memory_seconds ici_seconds dcn_seconds
    host_seconds flops hbm_peak_bytes hbm_capacity_bytes hbm_verdict bottleneck costliest_ops
    largest_buffers unpriced assumed fits tokens_per_second usd_per_million_tokens"""


def stored(name):
    return yaml.safe_load((STORED / name).read_text())


def byways(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_holds(actual, expected):
    """`actual` may have gained keys."""
    for key, value in expected.items():
        if isinstance(value, dict):
            assert_holds(actual[key], value)
        else:
            assert actual[key] == value, key


def test_a_configuration_with_every_key():
    expected = stored("config.yaml")
    expected["network"] |= {"dcn_gbps_per_chip": 50, "dcn_latency_us": 100}
    expected["recovery"]["provision_seconds"] = 120
    expected["tenants"]["max_upload_bytes"] = 2**30
    expected["cache"]["max_bytes"] = 500_000_000
    assert_holds(load_config(STORED / "config.yaml").model_dump(mode="json"), expected)


def test_the_configuration_in_a_summary(tmp_path):
    expected = json.loads((STORED / "run/summary.json").read_text())["config"]
    (tmp_path / "config.yaml").write_text(json.dumps(expected))
    assert_holds(load_config(tmp_path / "config.yaml").model_dump(mode="json"), expected)


def test_a_workload():
    workload = read_workload(STORED / "workload.yaml")
    expected = stored("workload.yaml")
    for key in ("version", "model", "tpu", "slices", "batch_per_device"):
        del expected[key]
    model = json.loads(json.dumps(asdict(workload.arch) | asdict(workload.recipe)))
    assert_holds(vars(workload) | model, expected)
    assert (workload.fleet.slices, workload.fleet.devices, workload.batch) == (2, 16, 32)


def test_a_custom_chip():
    expected = {
        "name": "mine",
        "bf16_flops_per_second": 100e12,
        "int8_flops_per_second": 200e12,
        "fp8_flops_per_second": 300e12,
        "mxu_size": 64,
        "usable_hbm_bytes": 32 * 2**30,
        "hbm_bytes_per_second": 1000e9,
        "vmem_bytes": 64 * 2**20,
        "pod_chips": 8,
        "ici_link_bytes_per_second": 150e9,
        "pcie_bytes_per_second": 20e9,
        "dcn_gbps": 100,
        "usd_per_hour": 2.5,
        "tuning": {"mxu_efficiency": 0.6, "vector_ops_per_second": 4e12},
    }
    assert_holds(asdict(read_workload(STORED / "workload.yaml").fleet.chip), expected)


def test_a_table():
    small, wide = read_table(STORED / "workloads.csv")
    assert (small.id, small.measured_seconds, wide.measured_seconds) == ("small", 0.002, None)
    job = wide.workload
    assert (job.fleet.shape.name, job.fleet.slices, job.seq_len, job.batch) == ("v6e-8", 2, 256, 32)
    assert (job.ici, job.dcn, job.recipe.remat) == ({"fsdp": 4, "tp": 2}, {"dp": 2}, "none")


def test_estimates_keep_their_keys():
    estimate = json.loads(byways("estimate", STORED / "workload.yaml", "--json"))
    assert estimate.keys() >= {*ESTIMATE_KEYS.split()}
    assert estimate["fleet"].startswith("2 slices of mine-8")
    small, _ = json.loads(byways("estimate", "--table", STORED / "workloads.csv", "--json"))
    assert small.keys() >= {*ESTIMATE_KEYS.split(), "id", "measured_seconds", "error"}


def test_a_scenario():
    first, second = make_scenarios("stored", read_yaml(STORED / "scenario.yaml"))
    setup, flows = first.setup, first.transfers
    assert (setup.transport.name, second.setup.transport.name) == ("mrc", "spray_nscc")
    assert flows.sources.tolist() == [0, 1]
    assert flows.targets.tolist() == [7, 6]
    assert flows.size_bytes.tolist() == [4 * 2**20, 2_000_000]
    assert flows.start_seconds.tolist() == [10e-6, 0]
    expected = stored("scenario.yaml")
    for key in ("version", "transport", "flows", "flow_bytes"):
        del expected[key]
    expected |= {"link_gbps": 200, "switch_latency_us": 0.5, "queue_bytes": 200e3}
    expected |= {"ecn_min_bytes": 40e3, "ecn_max_bytes": 160e3}
    expected |= {"pfc_pause_bytes": 60e3, "pfc_resume_bytes": 50e3}
    actual = vars(first) | asdict(setup.fabric) | asdict(setup.transport)
    actual |= {"seed": setup.seed, "faults": [fault.text for fault in setup.faults]}
    assert_holds(actual, expected)
    rows = json.loads(byways("net", STORED / "scenario.yaml", "--json"))
    assert [row["failed_flows"] for row in rows] == [0, 0]


def unpacked(text):
    return gzip.decompress(base64.b64decode(text))


def texts(column):
    planes = np.frombuffer(unpacked(column["packed"]), np.uint8).reshape(8, -1)
    return [column["choices"][int(index)] for index in planes.T.copy().view("<f8")[:, 0]]


def test_a_run_folder(tmp_path):
    folder = shutil.copytree(STORED / "run", tmp_path / "run")
    byways("report", folder)
    for file in (STORED / "run").iterdir():
        assert (folder / file.name).read_bytes() == file.read_bytes()
    page = (folder / "report.html").read_text("utf-8")
    assert "2 slices of v5e-4" in page
    assert "3 steps kept" in page
    data = json.loads(unpacked(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1]))
    assert "script.py:13" in json.dumps(data["programs"])
    drawn = list(zip(*(texts(data["events"][name]) for name in ("kind", "place")), strict=True))
    assert drawn.count(("span", "/")) == 3
    assert sum(kind == "compute" and place.startswith("0") for kind, place in drawn) == 12
    assert [fault["fault"] for fault in data["faults"]] == ["slice-down slice=1 for=1s"]
    [metric] = data["metrics"]
    assert metric["y"] == pytest.approx([48.742, 33.452, 17.062], abs=1e-3)
