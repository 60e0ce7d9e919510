"""A script with no Byways calls gets its step time, and `byways diff` says what changed it."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from byways._cli import app
from byways.cluster.errors import ConfigError

STORED = Path(__file__).parents[1] / "release" / "stored" / "run"
FLEET = ("--embedded", "--shapes-only", "--tpu", "v5e-1")
MICROBATCHES = ("--microbatches", 3)


@pytest.fixture(scope="module")
def runs(byways, scripts):
    script = scripts / "unmarked.py"
    plain = byways("run", *FLEET, script, *MICROBATCHES)
    changed = byways(
        *("run", *FLEET, "--seed", 1, script, *MICROBATCHES),
        *("--annotate", "--remat", "--hidden", 12288, "--loader", 0.01),
    )
    return plain.finish(), changed.finish()


def by_name(rows):
    return {row["name"]: row for row in rows}


def diff(*arguments):
    return CliRunner().invoke(app, ["diff", *map(str, arguments)], catch_exceptions=False)


def test_the_step_is_the_devices_despite_a_long_start_and_evaluations(runs):
    for run, found_by in zip(runs, ("pattern", "annotation"), strict=True):
        summary = run.summary
        programs = by_name(summary["computations"])
        seconds = 3 * programs["jit_accumulate"]["mean_seconds"]
        seconds += programs["jit_apply"]["mean_seconds"]
        assert summary["step_seconds"] == pytest.approx(seconds, rel=1e-3)
        assert (summary["steps"]["found_by"], summary["steps"]["count"]) == (found_by, 20)
        goodput = summary["goodput"]["seconds"]
        assert sum(goodput.values()) == pytest.approx(summary["simulated_seconds"])
        assert goodput["TRAINING_PREP"] == pytest.approx(60, abs=0.1)
        assert "jit_accumulate" in summary["bottleneck"]


def test_steady_mfu_leaves_out_recomputation(runs):
    summary = runs[1].summary
    up, head = 2 * 16384 * 4096 * 12288, 2 * 16384 * 4096 * 4096
    model_flops = 3 * ((2 * up + head) * 3 - up)  # the input needs no gradient
    recomputed_flops = 3 * (2 * up + head)
    ran_flops = by_name(summary["computations"])["jit_accumulate"]["flops"] / 20
    assert ran_flops == pytest.approx(model_flops + recomputed_flops)
    assert summary["steady_mfu"] == pytest.approx(model_flops / summary["step_seconds"] / 197e12)


def test_annotations_are_spans(runs):
    spans = by_name(runs[1].summary["spans"])
    assert {name: row["runs"] for name, row in spans.items()} == {"step": 20, "load": 20, "eval": 4}
    assert spans["load"]["mean_seconds"] == pytest.approx(0.01, rel=0.01)


def test_a_larger_program_takes_longer_to_compile(runs):
    programs = runs[0].summary["programs"]
    seconds = [
        programs[f"jit_{name}"]["compile_seconds"] for name in ("apply", "loss", "accumulate")
    ]
    assert 0 < seconds[0] < seconds[1] < seconds[2]


def test_the_operations_account_for_a_slower_step(runs):
    before, after = runs
    changes = json.loads(diff(before.out, after.out, "--json").stdout)
    assert changes["settings"] == [{"key": "seed", "before": 0, "after": 1}]
    slower_seconds = after.summary["step_seconds"] - before.summary["step_seconds"]
    operations = changes["operations"]
    explained_seconds = sum(row["change_seconds"] for row in operations)
    assert explained_seconds == pytest.approx(slower_seconds, rel=1e-3)
    assert (operations[0]["kind"], operations[0]["scope"]) == ("dot_general", "mlp")
    assert "12288" in operations[0]["after"]["shapes"][0]
    assert any(row["buffers"] == "argument weights['up']" for row in changes["hbm_bytes"])
    assert "in mlp at unmarked.py:" in diff(before.out, after.out).stdout


@pytest.mark.parametrize("option", ["--max-step-increase", "--max-hbm-increase"])
def test_a_threshold_sets_the_exit_status(runs, option):
    small, large = (run.out for run in runs)
    breach = diff(small, large, option, "2%")
    assert (breach.exit_code, f"{option} is 2%" in breach.stderr) == (1, True)
    assert diff(small, large, option, "500 %").exit_code == 0
    assert diff(large, small, option, "0").exit_code == 0
    assert diff(small, small, option, "0%").exit_code == 0
    with pytest.raises(ConfigError, match="such as 2%"):
        diff(small, large, option, "2")


def test_goodput_has_a_threshold_in_points(runs):
    low, high = (run.out for run in runs)
    assert diff(high, low, "--max-goodput-drop", "1%").exit_code == 1
    assert diff(high, low, "--max-goodput-drop", "10%").exit_code == 0


def test_a_run_that_failed_passes_no_threshold(runs, tmp_path):
    failed = shutil.copytree(runs[0].out, tmp_path / "failed")
    (failed / "summary.json").write_text(json.dumps(runs[0].summary | {"exit_status": 1}, indent=2))
    assert diff(runs[0].out, failed).exit_code == 0
    assert "did not end well" in diff(runs[0].out, failed, "--max-hbm-increase", "5%").stderr


def test_the_first_releases_folders_open(runs):
    changes = json.loads(diff(STORED, runs[0].out, "--json").stdout)
    assert {"key": "fleet.slices", "before": 2, "after": 1} in changes["settings"]
    assert changes["figures"]["step_seconds"]["before"] == pytest.approx(0.002773524)
    assert "older Byways" in diff(runs[0].out, STORED).stdout
    assert json.loads(diff(STORED, STORED, "--json").stdout)["operations"] == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no summary.json"),
        ({"case-0/summary.json": "{}"}, "did you mean .*case-0"),
        ({"summary.json": "[1"}, "holds no whole run"),
        ({"summary.json": '{"accuracy": 1}'}, "holds no whole run"),
        ({"summary.json": '{"schema": 9}'}, "upgrade"),
    ],
)
def test_a_folder_that_is_no_run_is_refused(tmp_path, files, message):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    with pytest.raises(ConfigError, match=message):
        diff(STORED, tmp_path)
    with pytest.raises(ConfigError, match="is not a folder"):
        diff(tmp_path / "absent", STORED)
