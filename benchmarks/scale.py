"""Times `byways estimate` as the fleet grows, and a 70B model under `--shapes-only`."""

import os
import subprocess
import tempfile
import time
from pathlib import Path

from harness import BYWAYS

print("| Chips | Wall seconds | Ratio to the first | Peak GB |\n|---|---|---|---|")
with tempfile.TemporaryDirectory() as folder:
    first_seconds = None
    for slices in (1, 8, 199):
        job = f"{{model: llama3.1-405b, tpu: v5e-256, slices: {slices}, seq_len: 2048}}"
        Path(folder, "job.yaml").write_text(job)
        start = time.monotonic()
        child = subprocess.Popen(
            [*BYWAYS, "estimate", "job.yaml"], cwd=folder, stdout=subprocess.DEVNULL
        )
        _, status, usage = os.wait4(child.pid, 0)
        if status != 0:
            raise SystemExit(f"byways estimate failed on {job}")
        seconds = time.monotonic() - start
        first_seconds = first_seconds or seconds
        print(
            f"| {256 * slices:,} | {seconds:.1f} | {seconds / first_seconds:.2f} | "
            f"{usage.ru_maxrss / 1e6:.2f} |"
        )
    demo = (
        "demo train --tpu v5e-256 --slices 2 --shapes-only -- --model llama3.1-70b --seq-len 2048"
    )
    subprocess.run([*BYWAYS, *demo.split()], cwd=folder, check=True)
