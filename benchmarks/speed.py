"""Wall-clock speed, each figure beside its baseline. Run it on an idle machine.

python benchmarks/speed.py [waits] [work] [start] [scaling]
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time

import psutil
from harness import BYWAYS, SCRIPTS, summary_of

ON_CPU = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}


def python(script, *names):
    command = [sys.executable, SCRIPTS / script, *names]
    return list(map(float, subprocess.check_output(command, env=ON_CPU, timeout=600).split()))


def byways(fleet, *names):
    printed = summary_of(f"run {fleet} {SCRIPTS / 'timed.py'} {' '.join(names)}")["stdout"]
    return list(map(float, printed.split()))


def show(name, ours, baseline):
    print(f"| {name} | {ours:,.1f} | {baseline:,.1f} | {ours / baseline:.2f} |", flush=True)


def waits():
    """Each kind of wait on v5e-8, against a bare Ray round trip. Medians of three rounds."""
    names = {
        "call_and_wait": "Call and wait",
        "call_and_read": "Call and read a scalar",
        "upload_shards": "Upload 8 shards and wait",
        "read_shards": "Call and read 8 shards",
    }
    rounds = [byways("--tpu v5e-8", *names) + python("bare_ray.py", "round_trip") for _ in range(3)]
    *ours, round_trip = map(statistics.median, zip(*rounds, strict=True))
    for title, seconds in zip(names.values(), ours, strict=True):
        show(f"{title}, us", 1e6 * seconds, 1e6 * round_trip)


def work():
    """Medians of three rounds, in each of which Byways and its baselines take turns."""
    rounds = [
        byways("--tpu v5e-4 --slices 2", "chain", "train", "copy")
        + python("bare_ray.py", "chain", "copy")
        + python("timed.py", "train")
        for _ in range(3)
    ]
    chain, train, copy, ray_chain, ray_copy, plain = map(
        statistics.median, zip(*rounds, strict=True)
    )
    show("Chained tiny computations a second", 1 / chain, 1 / ray_chain)
    show("A sharded training step, ms", 1e3 * train, 1e3 * plain)
    show("256 MiB between slices, MiB/s", 256 / copy, 256 / ray_copy)


def start():
    def seconds(first_result):
        before = time.monotonic()
        return first_result()[0] - before

    ways = (
        lambda: byways("--set cache.max_bytes=0", "first"),
        lambda: python("bare_ray.py", "first"),
    )
    pairs = [list(map(seconds, ways)) for _ in range(3)]
    show("Start to first result, s", *map(statistics.median, zip(*pairs, strict=True)))


def stepping(tpu, steps):
    """The wall seconds of the steps, and the peak MB of the launcher and the controller."""
    with tempfile.TemporaryDirectory() as out:
        options = f"run --tpu {tpu} --shapes-only --set ray.max_host_processes=1 --out {out}"
        command = [*BYWAYS, *options.split(), SCRIPTS / "sharded_steps.py", str(steps)]
        run, peak_mb = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL), 0
        while run.poll() is None:
            time.sleep(0.5)
            with contextlib.suppress(psutil.Error):
                own = [p for p in run.children(True) if "ray::Controller" in "".join(p.cmdline())]
                peak_mb = max(peak_mb, sum(p.memory_info().rss for p in (run, *own)) / 1e6)
        return float(run.stdout.read()), peak_mb


def scaling():
    small, longer, wider = (
        stepping("v5p-128", 3000),
        stepping("v5p-128", 30_000),
        stepping("v5p-1280", 3000),
    )
    show("30,000 steps against 3,000, s", longer[0], small[0])
    show("The same, MB", longer[1], small[1])
    show("640 chips against 64, s", wider[0], small[0])


print("| Work | Byways | Baseline | Ratio |\n|---|---|---|---|")
for name in sys.argv[1:] or ("waits", "work", "start", "scaling"):
    globals()[name]()
