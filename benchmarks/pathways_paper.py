"""The Pathways paper's experiments (arXiv 2203.12533), shapes only, beside its results."""

from harness import SCRIPTS, summary_of

from byways._estimate.inputs import make_workload
from byways._estimate.result import estimate_workload
from byways.cluster.config.schema import NetworkConfig

OPTIONS = "--shapes-only --set ray.max_host_processes=1"
JOB = "--model pathways-3b --seq-len 1024 --steps 1"

# The paper's thousands of tokens a second.
PAPER_SPMD = 125.7
PAPER_PIPELINED = {4: 133.7, 8: 132.7, 16: 131.4}  # by stages


def step_seconds(demo, fleet, job):
    return summary_of(f"demo {demo} {fleet} {OPTIONS} -- {job}")["step_seconds"]


def pipelined(stages, fleet="--tpu v5e-64 --slices 1", slices=1):
    split = f"--subslices {stages // slices} --microbatches {4 * stages} --schedule gpipe"
    return step_seconds("pipeline", fleet, f"{JOB} --batch 2048 {split}")


def show(name, ours, theirs):
    print(f"| {name} | {ours:.3f} | {theirs:.3f} |", flush=True)


def spmd_seconds(**ici):
    job = {"model": "pathways-3b", "tpu": "v5e-64", "seq_len": 1024, "batch": 2048, "ici": ici}
    return estimate_workload(make_workload(job | {"vocab_tiling": 4}), NetworkConfig()).step_seconds


print("| Experiment | Ours | The paper's |\n|---|---|---|")
baselines = {"FSDP": spmd_seconds(fsdp=64), "8-way tensor parallel": spmd_seconds(fsdp=8, tp=8)}
seconds = {}
for stages, tokens in PAPER_PIPELINED.items():
    seconds[stages] = pipelined(stages)
    for name, spmd in baselines.items():
        show(f"{stages} stages over {name} SPMD", spmd / seconds[stages], tokens / PAPER_SPMD)
islands = pipelined(16, "--tpu v5e-16 --slices 4", slices=4)
show("16 stages on four islands over one island", seconds[16] / islands, 1)

large = "--model llama3.1-70b --seq-len 2048 --batch-per-device 4 --steps 1"
one, two = (step_seconds("train", f, large) for f in ("--tpu v4-512", "--tpu v4-256 --slices 2"))
show("Data parallel on two islands over one", one / two, 0.972)

for tpu, hosts, theirs in (("v4-128", 16, 2.3), ("v4-4096", 512, 35)):
    summary = summary_of(f"run --tpu {tpu} {OPTIONS} {SCRIPTS / 'sharded_steps.py'} 200")
    show(f"Shortest hidden computation on {hosts} hosts, ms", 1e3 * summary["step_seconds"], theirs)
