"""Runs stock MaxText's elastic training on a small model, and records its last loss.

byways hunt --tpu v5e-1 --slices 2 --same loss benchmarks/scripts/maxtext_elastic.py [KEY=VALUE]
"""

import json
import os
import sys
from pathlib import Path

import maxtext
from absl import app
from maxtext.trainers.pre_train import train

import byways

SETTINGS = """
    run_name=small steps=8 dataset_type=synthetic enable_single_controller=true
    elastic_enabled=true elastic_snapshot_interval=2 checkpoint_period=4
    enable_tensorboard=false enable_goodput_recording=false monitor_goodput=false
    base_emb_dim=128 base_mlp_dim=128 base_num_decoder_layers=1 base_num_query_heads=1
    base_num_kv_heads=1 head_dim=128 vocab_size=256 max_target_length=32 per_device_batch_size=1
    attention=dot_product dtype=float32 learning_rate=1e-3
"""


def main(argv):
    folder = Path(os.environ["BYWAYS_SCRATCH"])
    metrics = folder / "metrics.jsonl"
    base = Path(maxtext.__file__).parent / "configs/base.yml"
    paths = [f"base_output_directory={folder}", f"metrics_file={metrics}"]
    train.main([argv[0], str(base), *SETTINGS.split(), *paths, *argv[1:]])
    last = json.loads(metrics.read_text().splitlines()[-1])
    byways.record("loss", last["learning/loss"])


if __name__ == "__main__":
    app.run(main, sys.argv)
