"""Stock MaxText learns the same with its Pallas kernels as without them."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest

STEPS = 4
SMALL_MODEL = f"""
    run_name=small steps={STEPS} dataset_type=synthetic enable_single_controller=true
    enable_checkpointing=false enable_tensorboard=false
    enable_goodput_recording=false monitor_goodput=false
    base_emb_dim=128 base_mlp_dim=128 base_num_decoder_layers=1 base_num_query_heads=2
    base_num_kv_heads=2 head_dim=128 vocab_size=512 max_target_length=256 per_device_batch_size=1
    learning_rate=1e-2
"""
EXPERTS = "decoder_block=mixtral num_experts=4 num_experts_per_tok=2 base_moe_mlp_dim=128"

pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def train(python, tmp_path):
    """Returns each step's loss, and the text of the train step."""

    def run(name, flags):
        folder = tmp_path / name
        base_config = Path(find_spec("maxtext").origin).parent / "configs" / "base.yml"
        output = python(
            *("-m", "byways", "run", "--embedded", "--tpu", "v5e-4", "--out", folder / "run"),
            *("-m", "maxtext.trainers.pre_train.train", base_config),
            *(f"base_output_directory={folder}", *SMALL_MODEL.split(), *flags.split()),
            JAX_DUMP_IR_TO=str(folder / "programs"),
        )
        losses = [
            float(loss) for loss in re.findall(r"completed step: .*? loss: ([^,\s]+)", output)
        ]
        assert len(losses) == STEPS
        return losses, max(folder.glob("programs/*train_step*")).read_text()

    return run


@pytest.mark.parametrize(
    ("model", "without_kernels", "kernels"),
    [
        ("", "attention=dot_product", ["splash"]),
        (EXPERTS, "attention=dot_product megablox=false sparse_matmul=false", ["splash", "gmm"]),
    ],
    ids=["dense", "moe"],
)
def test_default_kernels_give_the_losses_of_plain_jax(train, model, without_kernels, kernels):
    losses, program = train("default", model)
    expected, plain_program = train("plain", f"{model} {without_kernels}")
    print(json.dumps({"with kernels": losses, "without": expected}))

    assert "tpu_custom_call" in program
    assert all(kernel in program for kernel in kernels)
    assert "tpu_custom_call" not in plain_program
    assert expected[-1] < expected[0] - 0.5
    assert losses == pytest.approx(expected, abs=0.02)  # activations are bf16
