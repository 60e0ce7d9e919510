"""Runs the RL demo on five seeds, and prints where its reward starts and ends."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

print("seed  first 5 steps  last 5 steps  wall seconds")
for seed in range(5):
    with tempfile.TemporaryDirectory() as out:
        command = [sys.executable, "-m", "byways", "demo", "rl", "--seed", str(seed), "--out", out]
        subprocess.run(command, check=True, capture_output=True, timeout=600)
        summary = json.loads(Path(out, "summary.json").read_text())
    rewards = summary["metrics"]["reward"]
    first, last = statistics.mean(rewards[:5]), statistics.mean(rewards[-5:])
    print(f"{seed:4} {first:14.2f} {last:13.2f} {summary['wall_seconds']:13.0f}", flush=True)
