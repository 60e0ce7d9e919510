"""One two-slice training job through link flaps and a spine reboot, under RoCE and under MRC.

python -m byways.examples.network_faults
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

FLEET = (
    "--tpu v6e-32 --slices 2 --shapes-only --set network.spines=8 --set ray.max_host_processes=2"
)
JOB = "--model llama3.1-8b --seq-len 4096 --batch-per-device 1 --steps 30"
FAULTS = [
    *(f"link-flap leaf=0 spine={spine} step=5 period=1s for=5s" for spine in (0, 1)),
    "switch-reboot spine=2 step=20",
]


def run(transport: str, faults: list[str]) -> str:
    with tempfile.TemporaryDirectory() as out:
        options = [*FLEET.split(), "--set", f"network.transport={transport}", "--out", out]
        options += [word for fault in faults for word in ("--fault", fault)]
        command = [sys.executable, "-m", "byways", "demo", "train", *options, "--", *JOB.split()]
        finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
        if not Path(out, "summary.json").exists():
            raise SystemExit(finished.stderr)
        summary = json.loads(Path(out, "summary.json").read_text())
    steps = summary["metrics"].get("step_seconds", [0])
    ending = "finished" if finished.returncode == 0 else "FAILED"
    return f"{summary['simulated_seconds']:8.1f} {max(steps):15.2f}  {ending}"


def main() -> None:
    print("transport      faults   total s  slowest step s")
    for transport in ("ecmp_roce_pfc", "mrc"):
        for faults in ([], FAULTS):
            print(f"{transport:14} {len(faults):6}  {run(transport, faults)}", flush=True)


if __name__ == "__main__":
    main()
