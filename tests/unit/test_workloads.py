"""`byways estimate` and `byways plan`, called in this process since they start no other."""

import json
import statistics

import numpy as np
import pytest
import yaml
from typer.testing import CliRunner

from byways import BywaysError
from byways._cli import app
from byways._estimate.reliability import Reliability
from byways.transformer import PRESETS

SMALL = {"model": "mistral-7b", "layers": 8, "tpu": "v5p-16", "seq_len": 2048, "batch": 32}


def byways(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.fixture
def estimate(tmp_path):
    def run(settings, *options):
        (tmp_path / "w.yaml").write_text(yaml.safe_dump(settings))
        output = byways("estimate", tmp_path / "w.yaml", *options or ["--json"])
        return output if options else json.loads(output)

    return run


@pytest.mark.parametrize(
    ("stride", "count"), [(5, 10), pytest.param(1, 52, marks=pytest.mark.long)]
)
def test_the_published_training_runs(stride, count, request, tmp_path):
    lines = (request.config.rootpath / "benchmarks/data/training-runs.csv").read_text().splitlines()
    (tmp_path / "runs.csv").write_text("\n".join(lines[::stride]))
    rows = json.loads(byways("estimate", "--table", tmp_path / "runs.csv", "--json"))
    errors = [abs(row["step_seconds"] / row["measured_seconds"] - 1) for row in rows]
    assert len(errors) == count
    assert statistics.mean(errors) <= 0.05
    assert max(errors) <= 0.2
    assert all(row["hbm_peak_bytes"] < row["hbm_capacity_bytes"] for row in rows)
    assert not any(row["unpriced"] for row in rows)


def test_scanned_and_unrolled_cost_the_same(estimate):
    # With no remat, JAX saves more residuals under scan, and that traffic is priced.
    for remat, tolerance in (("none", 0.04), ("full", 0.005)):
        scanned, unrolled = (
            estimate(SMALL | {"remat": remat, "scan_layers": s}) for s in (True, False)
        )
        assert unrolled["flops"] == scanned["flops"]
        assert unrolled["step_seconds"] == pytest.approx(scanned["step_seconds"], rel=tolerance)


def test_remat_adds_its_recomputation_and_saves_hbm(estimate):
    plain, full = (estimate(SMALL | {"remat": r, "attention": "dense"}) for r in ("none", "full"))
    arch = PRESETS["mistral-7b"]
    tokens = 4 * 2048
    # All of a layer's forward pass but its last matmul, whose result no gradient needs.
    weights = 2 * arch.d_model * (arch.head_dim * (arch.heads + arch.kv_heads) + arch.d_ff)
    attention = 2 * 2048 * arch.heads * arch.head_dim
    assert full["flops"] - plain["flops"] == 8 * 2 * tokens * (weights + attention)
    assert full["hbm_peak_bytes"] < plain["hbm_peak_bytes"] / 2


def test_the_report_explains_itself_and_marks_a_defined_chip(estimate):
    report = estimate(SMALL | {"tpu": "gb200-8"}, "--set", "network.dcn_latency_us=5")
    for words in ("exposed ICI", "matmul.py:", "HBM for each device", "gb200 is unvalidated"):
        assert words in report


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ici": {"fsdp": 4, "tp": 4}}, "16.*8 devices.*valid"),
        ({"batch": 12}, "12.*8.*valid is 16"),
        ({"heads": 12, "kv_heads": 12, "ici": {"tp": 8}}, "heads is 12.*8.*tp = 4"),
        ({"ici": {"model": 8}}, "model.*valid are dp"),
        ({"model": "lama", "layers": None}, "lama.*llama3.1-8b"),
        ({"seq_length": 8}, "seq_length.*seq_len"),
        ({"remat_keep": "q"}, "remat: custom"),
        ({"tpu": "gb200-100"}, "gb200-1 to gb200-72"),
    ],
)
def test_mistakes(change, message, estimate):
    with pytest.raises(BywaysError, match=message):
        estimate(SMALL | change)


def test_a_table_needs_no_measurements_and_names_a_bad_line(tmp_path):
    (table := tmp_path / "runs.csv").write_text(
        "id,chip,topology,model,seq_len\na,v5e,2x2,tiny,8\n"
    )
    assert "measured" not in byways("estimate", "--table", table)
    table.write_text(table.read_text() + "b,v5e,2x2,tiny,long\n")
    with pytest.raises(BywaysError, match="line 3: seq_len is 'long'"):
        byways("estimate", "--table", table)


def test_a_plan_keeps_its_budget_and_can_be_estimated_again(estimate):
    options = "--model mistral-7b --tokens 10B --chips 8 --chip v6e --price v6e=2 --seq-len 4096"
    plans = json.loads(byways("plan", *options.split(), "--max-batch-tokens", "40K", "--json"))
    assert [plan["workload"]["tpu"] for plan in plans] == ["v6e-8"]
    best = plans[0]
    assert best["fits"]
    assert best["usd"] == pytest.approx(best["hours"] * 8 * 2)
    working_seconds = 3600 * best["hours"] * best["goodput"]
    assert working_seconds == pytest.approx(1e10 / best["tokens_per_second"], rel=1e-3)
    assert estimate(best["workload"])["step_seconds"] == best["step_seconds"]


@pytest.mark.long
def test_plans_are_ranked_by_time_or_by_cost():
    options = "--model mistral-7b --tokens 10B --chips 4 --seq-len 4096 --max-batch-tokens 20K"
    options += " --chip v5p --chip tpu7x --price v5p=1 --price tpu7x=100 --json --rank"
    soonest, cheapest = (json.loads(byways("plan", *options.split(), x)) for x in ("time", "cost"))
    for plans, key in ((soonest, "hours"), (cheapest, "usd")):
        assert [plan[key] for plan in plans] == sorted(plan[key] for plan in plans)
    assert soonest[0]["workload"]["tpu"].startswith("tpu7x")
    assert cheapest[0]["workload"]["tpu"].startswith("v5p")


def test_expected_goodput_matches_a_simulation_and_peaks_at_the_best_interval():
    risk, random = Reliability(3600, 60, 400), np.random.default_rng(0)
    best = risk.best_interval_seconds()
    lives = random.exponential(3600, 200_000)  # each begins with a restart
    kept = best * np.floor(np.maximum(lives - 400, 0) / (best + 60))
    assert risk.goodput(best) == pytest.approx(kept.sum() / lives.sum(), rel=0.005)
    assert risk.goodput(0.97 * best) < risk.goodput(best) > risk.goodput(1.03 * best)
