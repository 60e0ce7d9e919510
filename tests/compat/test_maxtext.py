"""Stock MaxText learns the same with its Pallas kernels as without, and its results are right."""

import json
import re
import statistics
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import pytest
from xprof.convert.raw_to_tool_data import xspace_to_tool_data

from byways._report.program_file import read_programs

STEPS = 4
SMALL_MODEL = f"""
    run_name=small learning_rate_schedule_steps={STEPS}
    dataset_type=synthetic enable_single_controller=true
    enable_checkpointing=false enable_tensorboard=false
    enable_goodput_recording=false monitor_goodput=false
    base_emb_dim=128 base_mlp_dim=128 base_num_decoder_layers=1 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=128 vocab_size=512 max_target_length=256 per_device_batch_size=1
    learning_rate=1e-2
"""
EXPERTS = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=128"

PLAIN_EXPERTS = "attention=dot_product megablox=false sparse_matmul=false"

# The slow DCN makes a step long enough for the three decimals of MaxText's log.
TWO_SLICES = "--tpu v5e-1 --slices 2 --set network.dcn_gbps_per_chip=0.02"
ELASTIC = """
    steps=20 elastic_enabled=true elastic_snapshot_interval=8
    profiler=xplane skip_first_n_steps_for_profiler=2 profiler_steps=2
"""
V5E_FLOPS_PER_SECOND = 197e12
LOST_SLICE = "slice-down slice=1 step=12 for=60s"

pytestmark = pytest.mark.timeout(600)


@dataclass(frozen=True)
class Training:
    """A run of MaxText that has ended."""

    folder: Path
    output: str

    def logged(self, name):
        """A figure of each line that reports a step."""
        return [
            float(x) for x in re.findall(rf"completed step: .*? {name}: ([^,\s]+)", self.output)
        ]

    @property
    def program(self):
        return max(self.folder.glob("programs/*train_step*")).read_text()


@pytest.fixture
def train(python, tmp_path):
    def run(name, options, flags, faults=()):
        folder = tmp_path / name
        base_config = Path(find_spec("maxtext").origin).parent / "configs" / "base.yml"
        output = python(
            *("-m", "byways", "run", "--embedded", *options.split(), "--out", folder / "run"),
            *(f"--fault={fault}" for fault in faults),
            *("-m", "maxtext.trainers.pre_train.train", base_config),
            *(f"base_output_directory={folder}", *SMALL_MODEL.split(), *flags.split()),
            JAX_DUMP_IR_TO=str(folder / "programs"),
        )
        return Training(folder, output)

    return run


def test_a_dense_model_that_loses_a_slice(train):
    default = train("default", TWO_SLICES, ELASTIC, faults=[LOST_SLICE])
    check_steps(default)
    check_profile(default)
    plain = train("plain", TWO_SLICES, f"steps={STEPS} attention=dot_product")
    check_losses(default, plain, kernels=["splash"])


def test_a_mixture_of_experts(train):
    default = train("default", "--tpu v5e-4", f"steps={STEPS} {EXPERTS}")
    plain = train("plain", "--tpu v5e-4", f"steps={STEPS} {EXPERTS} {PLAIN_EXPERTS}")
    check_losses(default, plain, kernels=["splash", "gmm"])


def check_losses(default, plain, kernels):
    losses, expected = default.logged("loss")[:STEPS], plain.logged("loss")
    print(json.dumps({"with kernels": losses, "without": expected}))
    assert len(losses) == len(expected) == STEPS
    assert "tpu_custom_call" in default.program
    assert all(kernel in default.program for kernel in kernels)
    assert "tpu_custom_call" not in plain.program
    assert expected[-1] < expected[0] - 0.5
    assert losses == pytest.approx(expected, abs=0.02)  # activations are bf16


def check_steps(run):
    summary = json.loads((run.folder / "run" / "summary.json").read_text())
    logged_seconds = statistics.median(run.logged("seconds"))
    print(json.dumps({"logged": logged_seconds, "summary": summary["step_seconds"]}))
    assert summary["repeatable"]
    assert summary["steps"]["found_by"] == "annotation"
    assert summary["step_seconds"] == pytest.approx(logged_seconds, rel=0.02)

    goodput = summary["goodput"]
    assert sum(goodput["seconds"].values()) == pytest.approx(summary["simulated_seconds"])
    assert goodput["steps"] == 20
    assert goodput["seconds"]["GOODPUT"] == pytest.approx(20 * logged_seconds, rel=0.05)
    assert goodput["seconds"]["ELASTIC_SLICE_DOWN"] == pytest.approx(60, abs=1)
    assert goodput["seconds"]["WASTED_PROGRESS_FROM_DISRUPTION"] > 2 * logged_seconds


def check_profile(run):
    """XProf's own tools find the run's step time, FLOPs and scopes in the first profile."""
    file = min(run.folder.rglob("*.xplane.pb"))

    def tool(name):
        return json.loads(xspace_to_tool_data([str(file)], name, {"use_saved_result": False})[0])

    _, step_times, environment, *_ = (table.get("p") for table in tool("overview_page"))
    logged_ms = 1000 * statistics.median(run.logged("seconds"))
    assert float(step_times["steptime_ms_average"]) == pytest.approx(logged_ms, rel=0.05)
    assert environment["is_training"] == "true"  # or the page hides the step time

    programs = tool("op_profile")["byProgramExcludeIdle"]["children"]
    [step] = [program for program in programs if program["name"].startswith("jit_train_step")]
    categories = {category["name"] for category in step["children"]}
    assert {"convolution fusion", "custom-call", "all-reduce"} <= categories
    metrics = step["metrics"]
    peak_flops = V5E_FLOPS_PER_SECOND * metrics["rawTime"] / 1e12
    assert metrics["flops"] == pytest.approx(metrics["rawFlops"] / peak_flops, rel=0.05)
    priced = (p.flops for p in read_programs(run.folder / "run").values() if "train_step" in p.name)
    assert metrics["rawFlops"] == pytest.approx(2 * next(priced))  # two steps

    names = {event.get("name") for event in tool("trace_viewer")["traceEvents"]}
    assert {"2", "3", "train", "backward", "self_attention", "mlp"} <= names
