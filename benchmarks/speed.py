"""Wall-clock speed, each figure beside its baseline. Run it on an idle machine.

python benchmarks/speed.py [--rounds N] [ROW]...

With no ROW, it measures the table in docs/performance.md. `waits`, `scaling` and `memory` are
measured only when they are named.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from harness import BYWAYS, SCRIPTS, summary_of
from scripts.timing import wall_seconds

from byways._launcher.ray_runtime import private_environment

NO_CACHE = "--set cache.max_bytes=0"
TWO_SLICES = "--tpu v5e-4 --slices 2"


def plain_jax(script, *arguments, devices=4, environment=None):
    """The numbers that a script prints on forced CPU devices."""
    on_cpu = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    printed = subprocess.check_output(
        [sys.executable, SCRIPTS / script, *map(str, arguments)],
        env=os.environ | on_cpu | (environment or {}),
        timeout=900,
    )
    return list(map(float, printed.split()))


def bare_ray(*names):
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        return plain_jax("bare_ray.py", *names, environment=private_environment(Path(home)))


def byways(options, script, *arguments):
    command = f"run {options} {SCRIPTS / script} {' '.join(map(str, arguments))}"
    return list(map(float, summary_of(command)["stdout"].split()))


def medians(rounds, measure):
    """`measure` returns several figures, so that Byways and its baselines take turns."""
    return list(map(statistics.median, zip(*(measure() for _ in range(rounds)), strict=True)))


def show(name, ours, baseline, unit, target=""):
    figures = f"{ours:,.1f} {unit} | {baseline:,.1f} {unit} | {ours / baseline:.2f}"
    print(f"| {name} | {figures} | {target} |", flush=True)


def everyday(rounds):
    """The whole command. A first run fills the cache, and gives the loss that all must reach."""
    with tempfile.TemporaryDirectory() as cache:
        options = f"--tpu v5e-8 --set cache.dir={cache}"
        [expected_loss] = byways(f"{options} --embedded", "everyday.py")

        def seconds(run, *arguments, **keywords):
            start = wall_seconds()
            [loss] = run(*arguments, **keywords)
            if abs(loss - expected_loss) > 1e-2:
                raise SystemExit(f"the everyday script's loss was {loss}, and not {expected_loss}")
            return wall_seconds() - start

        on_ray, embedded, plain = medians(
            rounds,
            lambda: (
                seconds(byways, options, "everyday.py"),
                seconds(byways, f"{options} --embedded", "everyday.py"),
                seconds(plain_jax, "everyday.py", devices=8),
            ),
        )
    show("The everyday script, warm cache, on Ray", on_ray, plain, "s", "2.0 or less")
    show("The same, `--embedded`", embedded, plain, "s", "1.5 or less")


def start(rounds):
    def seconds(run, *arguments):
        start = wall_seconds()
        [first_result] = run(*arguments)
        return first_result - start

    ours, baseline = medians(
        rounds,
        lambda: (seconds(byways, NO_CACHE, "timed.py", "first"), seconds(bare_ray, "first")),
    )
    show("Start to first result", ours, baseline, "s", "1.0 or less")


def step(rounds):
    ours, plain = medians(
        rounds, lambda: byways("--tpu v5e-4", "timed.py", "train") + plain_jax("timed.py", "train")
    )
    show("A sharded training step", 1e3 * ours, 1e3 * plain, "ms", "1.15 or less")


def copy(rounds):
    ours, baseline = medians(
        rounds, lambda: byways(TWO_SLICES, "timed.py", "copy") + bare_ray("copy")
    )
    show("256 MiB between slices", 256 / ours, 256 / baseline, "MiB/s", "0.8 or more")


def chain(rounds):
    ours, baseline = medians(
        rounds, lambda: byways("--tpu v5e-4", "timed.py", "chain") + bare_ray("chain")
    )
    show("Chained tiny computations", 1 / ours, 1 / baseline, "a second", "0.55 or more")


def compiling(kind, count):
    """Once, since it is slow. A quarter of the size shows how the time grows."""
    for size, target in ((count // 4, ""), (count, "1.5 or less")):
        [ours] = byways(f"--tpu v5e-4 {NO_CACHE}", "large_programs.py", kind, size)
        [plain] = plain_jax("large_programs.py", kind, size)
        show(f"Compiling a program with {size:,} {kind}", ours, plain, "s", target)


def arguments(rounds):
    compiling("arguments", 5000)


def operations(rounds):
    compiling("operations", 100_000)


def waits(rounds):
    """Each kind of wait on v5e-8, against a round trip to a bare Ray actor."""
    titles = {
        "call_and_wait": "Call and wait",
        "call_and_read": "Call and read a scalar",
        "upload_shards": "Upload 8 shards and wait",
        "read_shards": "Call and read 8 shards",
    }
    *ours, round_trip = medians(
        rounds, lambda: byways("--tpu v5e-8", "timed.py", *titles) + bare_ray("round_trip")
    )
    for title, seconds in zip(titles.values(), ours, strict=True):
        show(title, 1e3 * seconds, 1e3 * round_trip, "ms")


def stepping(tpu, steps):
    """The wall seconds of the steps, and the peak MB of the launcher, the script and the actors."""
    with tempfile.TemporaryDirectory() as out:
        options = f"run --tpu {tpu} --shapes-only --set ray.max_host_processes=1 --out {out}"
        command = [*BYWAYS, *options.split(), SCRIPTS / "sharded_steps.py", str(steps)]
        run = psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        peak_mb = 0
        while run.poll() is None:
            time.sleep(0.5)
            with contextlib.suppress(psutil.Error):
                own = filter(is_own, run.children(recursive=True))
                peak_mb = max(peak_mb, sum(p.memory_info().rss for p in (run, *own)) / 1e6)
        if run.returncode:
            raise SystemExit(f"byways {options} failed")
        return float(run.stdout.read()), peak_mb


def is_own(process):
    names = ("ray::Controller", "ray::Host", "ray::Network", "ray::Slice", "sharded_steps.py")
    command = " ".join(process.cmdline())
    return any(name in command for name in names)


def scaling(rounds):
    wide_seconds, _ = stepping("v5p-1280", 3000)
    narrow_seconds, _ = stepping("v5p-128", 3000)
    show("3,000 steps on 640 chips, against 64", wide_seconds, narrow_seconds, "s", "10 or less")


def memory(rounds):
    long_seconds, long_mb = stepping("v5p-128", 100_000)
    short_seconds, short_mb = stepping("v5p-128", 10_000)
    show("100,000 steps, against 10,000", long_seconds, short_seconds, "s", "10 or less")
    show("Their peak memory", long_mb, short_mb, "MB", "Flat")


TABLE = (everyday, start, step, copy, chain, arguments, operations)
ROWS = {row.__name__: row for row in (*TABLE, waits, scaling, memory)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--rounds", type=int, default=3, help="of which the median is shown")
    chosen = parser.parse_args()
    if unknown := set(chosen.rows) - set(ROWS):
        parser.error(f"there is no row {', '.join(sorted(unknown))}; valid are {', '.join(ROWS)}")
    print("| Work | Byways | Baseline | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    for row in [ROWS[name] for name in chosen.rows] or TABLE:
        row(chosen.rounds)
