"""Every command, option, call and fault in the docs of release 0771477 is still accepted."""

import importlib.util
import inspect
import json
import runpy
import shlex
import sys

import jax
import jax.numpy as jnp
import pytest
import typer.main
from typer.testing import CliRunner

import byways
from byways._cli import app
from byways._cli.programs import DEMOS
from byways._net.commands import READY
from byways.cluster.faults import parse_fault

FLEET = (
    "--tpu v5e-4 --slices 2 --config c.yaml --set seed=1 --set fleet.slices=2 --seed 1 --out out "
    "--fault 'slice-down slice=0' --fault 'slice-down slice=1' --shapes-only"
)
COMMANDS = [
    f"run {FLEET} --wall-clock script.py --its-own-flag",
    "run --seed 0-9 -m package.module argument",
    "run --server 127.0.0.1:29000 --slices 2 --exclusive --weight 4 script.py",
    f"demo rl {FLEET} --wall-clock -- --steps 3",
    f"compare {FLEET} --vary seed=1,2 --vary --colocated=off,on --jobs 2 --json rl --steps 3",
    "compare --seed 0-4 --vary controller.mode=single,multi -m package.module",
    "report folder",
    f"serve {FLEET} --port 29000 --host 127.0.0.1 --allow-remote",
    "status --server 127.0.0.1:29000 --json",
    "estimate workload.yaml --json --tpu-compiler --config c.yaml --set network.spines=2",
    "estimate --table runs.csv",
    "plan --model tiny --tokens 100B --chips 256 --usd 1M --chip v6e --chip gb200 --price v6e=1.89 "
    "--rank cost --json --failure-rate 0.001 --seq-len 512 --max-batch-tokens 4M --precision int8 "
    "--config c.yaml --set recovery.restart_seconds=1",
    "net scenario.yaml --plot throughput.html --level flow",
    "net --table runs.csv --level packet --json",
]
DEMO_OPTIONS = {
    "matmul": "",
    "train": "--model --seq-len",
    "rl": "--model --steps --off-policy-steps --colocated --sync-chunks",
    "pipeline": "--schedule gpipe 1f1b interleaved --subslices",
    "inference": "--model --prompt --tokens --batches",
    "elastic": "",
    "parquet": "",
    "ray-data": "",
}
CALLS = {  # the arguments that may be given by position, and those only by name
    "start": ("tpu slices", "config out shapes_only server exclusive weight"),
    "now": ("", ""),
    "sleep": ("seconds", ""),
    "wait_any": ("trees", ""),
    "span": ("name", "any_label"),
    "record": ("name value", ""),
    "inject": ("fault", ""),
    "abstract_mesh": ("tpu slices ici dcn", ""),
    "estimate": ("function", "tpu slices"),
}
FAULTS = [
    "slice-down slice=any mtbf=20min for=90s",
    "host-down slice=1 host=0 step=8",
    "cube-down slice=1 during=checkpoint at=5ms",
    "host-stall slice=1 host=0",
    "preempt slice=1 notice=10s",
    "straggler slice=1 host=0 factor=2",
    "hot-chip slice=1 chip=0 factor=1.5",
    "ici-link-down slice=1 chip=0 axis=x",
    "link-down leaf=0 spine=0 plane=0",
    "link-flap leaf=0 spine=0 plane=0 period=1ms for=1s",
    "link-lossy leaf=0 spine=0 plane=0 loss=1%",
    "link-slow leaf=0 spine=0 plane=0 factor=4",
    "switch-reboot spine=0 plane=0",
    "switch-drop leaf=0 plane=0",
    "nic-down host=0 plane=0 slice=1",
]


@pytest.mark.parametrize("line", COMMANDS, ids=lambda line: line.split()[0])
def test_a_command_line_parses(line):
    name, *arguments = shlex.split(line)
    command = typer.main.get_command(app).commands[name]
    assert command.make_context(name, arguments).args == []


@pytest.mark.parametrize("name", DEMO_OPTIONS)
def test_a_demo_keeps_its_options(name, monkeypatch, capsys):
    module = DEMOS[name].module
    if not DEMO_OPTIONS[name]:  # these load other libraries, which takes seconds
        assert importlib.util.find_spec(module)
        return
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit, match="0"):
        runpy.run_path(importlib.util.find_spec(module).origin, run_name="__main__")
    usage = capsys.readouterr().out
    assert [word for word in DEMO_OPTIONS[name].split() if word not in usage] == []


@pytest.mark.parametrize("name", CALLS)
def test_a_call_keeps_its_arguments(name):
    positional, named = (names.split() for names in CALLS[name])
    signature = inspect.signature(getattr(byways, name))
    signature.bind(**dict.fromkeys(positional + named))
    bound = signature.bind(*positional, **dict.fromkeys(named))
    assert [bound.arguments[argument] for argument in positional] == positional


@pytest.mark.parametrize("text", FAULTS)
def test_a_fault_parses(text):
    assert parse_fault(text).kind == text.split()[0]


def test_the_ready_scenarios_and_the_marker_remain(request):
    names = "line-rate nic-port dead-path spine-reboots incast lossy full-scale moe-all-to-all"
    assert READY.keys() >= {*names.split()}
    assert any(line.startswith("byways(") for line in request.config.getini("markers"))
    assert importlib.util.find_spec("byways.examples.network_faults")


def test_any_function_can_be_estimated():
    mesh = byways.abstract_mesh("v5e-16", ici={"fsdp": 16})
    sharding = jax.NamedSharding(mesh, jax.P("fsdp"))
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16, sharding=sharding)
    estimate = byways.estimate(jax.jit(lambda a, b: a @ b), x, x, tpu="v5e-16")
    assert estimate.step_seconds > 0
    assert estimate.hbm_peak_bytes > 0
    assert estimate.fits is True
    assert "HBM" in str(estimate)
    with pytest.raises(byways.BywaysError, match="no such slice"):
        byways.abstract_mesh("v5e-17")


def test_a_plan_gives_workloads_that_can_be_estimated(tmp_path):
    def run(line):
        return json.loads(CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).stdout)

    [plan] = run("plan --model tiny --tokens 1B --chips 1 --chip v6e --seq-len 512 --json")
    assert plan.keys() >= {"hours", "usd", "goodput", "checkpoint_seconds"}
    (tmp_path / "plan.yaml").write_text(json.dumps(plan["workload"]))
    assert run(f"estimate '{tmp_path}/plan.yaml' --json")["step_seconds"] == plan["step_seconds"]
