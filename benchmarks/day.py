"""A simulated day with three failures an hour: elastic training against restarting."""

import os

from harness import summary_of

FLEET = "--tpu v5p-512 --slices 4 --shapes-only --set ray.max_host_processes=4"
FAULT = "--fault 'slice-down slice=any mtbf=20min for=10min'"
JOB = (
    "--model llama3.1-70b --seq-len 8192 --batch 3072 --pause 0 --poll 120 --hours 24 --steps 99999"
)
WAYS = {
    "Elastic": "--min-slices 3 --snapshot-every 2 --checkpoint-every 100",
    "Restart": "--min-slices 0 --snapshot-every 0 --checkpoint-every 7",  # Young's interval
}

environment = os.environ | {"ENABLE_PATHWAYS_PERSISTENCE": "1"}
for name, way in WAYS.items():
    summary = summary_of(f"demo elastic {FLEET} {FAULT} -- {JOB} {way}", environment)
    goodput, seconds = summary["goodput"], summary["simulated_seconds"]
    print(
        f"{name}: {seconds / 3600:.1f} h, {len(summary['faults'])} failures, {goodput['steps']} "
        "steps, "
        f"goodput {goodput['fraction']:.1%}, in {summary['wall_seconds']:.0f} s of wall time"
    )
    print(
        *(f"  {k} {s / seconds:.1%}" for k, s in goodput["seconds"].items() if s),
        sep="\n",
        flush=True,
    )
