"""Measures `byways hunt` on the elastic example, which needs pathwaysutils.

    python benchmarks/fault_schedules.py soak [SCHEDULES]
    python benchmarks/fault_schedules.py speed CHECKOUT [--embedded]

`soak` hunts for a hang or wrong weights, and samples the memory of the hunt's lasting processes.
`speed` sets a schedule's wall time against a seed's in the sweep of another checkout of Byways.
"""

import argparse
import contextlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
FLEET = ["--tpu", "v5e-1", "--slices", "2"]
ELASTIC = [ROOT / "examples/elastic_train.py", "--steps", "4", "--checkpoint-every", "2"]
ELASTIC += ["--batch", "2", "--seq-len", "4"]
SMALL = [ROOT / "tests/command/scripts/planted.py", "none"]
SAMPLE_EVERY_WALL_SECONDS = 5
TIMED_SCHEDULES = 100  # a hunt's default


def start(checkout, folder, *arguments, **options):
    command = [sys.executable, "-m", "byways", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(checkout)}
    return subprocess.Popen(command, cwd=folder, env=environment, text=True, **options)


def lasting_bytes(hunt):
    """The resident memory of the driver, its workers and their templates."""
    total = 0
    with contextlib.suppress(psutil.Error):
        driver = psutil.Process(hunt.pid)
        workers = driver.children()
        templates = [c for w in workers for c in w.children() if c.cmdline() != w.cmdline()]
        total = sum(each.memory_info().rss for each in (driver, *workers, *templates))
    return total


def soak(schedules):
    with tempfile.TemporaryDirectory() as folder:
        options = ["--embedded", "--schedules", schedules, "--same", "weights", "--out", "out"]
        hunt = start(ROOT, folder, "hunt", *FLEET, *options, *ELASTIC)
        samples = []
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                hunt.wait(SAMPLE_EVERY_WALL_SECONDS)
                break
            samples.append(lasting_bytes(hunt) / 2**20)
            if len(samples) % 12 == 0:
                print(f"memory: {samples[-1]:,.0f} MiB", file=sys.stderr, flush=True)
        result = json.loads(Path(folder, "out/hunt.json").read_text())
    tenth = max(len(samples) // 10, 1)
    early = statistics.median(samples[tenth : 2 * tenth] or samples)
    late = statistics.median(samples[-tenth:])
    print(
        f"{result['schedules']} schedules, {len(result['failures'])} findings, "
        f"{len(result['set_aside'])} causes set aside; {early:,.0f} MiB in the second tenth of "
        f"the run, and {late:,.0f} MiB in the last"
    )
    return hunt.returncode


def seed_wall_seconds(checkout, script, embedded):
    """The time between the ends of two seeds, so that starting Ray and a cold cache are free."""
    with tempfile.TemporaryDirectory() as folder:
        options = [*FLEET, *embedded, "--seed", "0-2"]
        sweep = start(checkout, folder, "run", *options, *script, stdout=subprocess.PIPE)
        ends = []
        for line in sweep.stdout:
            if line.startswith("seed"):
                assert line.endswith("ok\n"), line
                ends.append(time.monotonic())
                # Before the next seed looks for them.
                shutil.rmtree(Path(folder, "checkpoints"), ignore_errors=True)
        assert sweep.wait() == 0
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def schedule_wall_seconds(script, embedded, schedules):
    """From the end of the fault-free runs to the hunt's result. Also returns the whole time."""
    with tempfile.TemporaryDirectory() as folder:
        started = time.monotonic()
        options = [*FLEET, *embedded, "--schedules", schedules]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        hunt = start(ROOT, folder, "hunt", *options, *script, **pipes)
        lines = [(time.monotonic(), line) for line in hunt.stdout]
        assert hunt.wait() == 0, "".join(line for _, line in lines)
    first = next(when for when, line in lines if "With no faults" in line)
    last = next(when for when, line in lines if line.startswith("No findings"))
    return (last - first) / schedules, time.monotonic() - started


def speed(checkout, embedded, scripts):
    for name, script in (("small", SMALL), ("elastic", ELASTIC)):
        if name in scripts:
            theirs = checkout / script[0].relative_to(ROOT)  # which suits its Byways, if it has one
            old_script = [theirs, *script[1:]] if theirs.exists() else script
            seed = seed_wall_seconds(checkout, old_script, embedded)
            schedule, whole = schedule_wall_seconds(script, embedded, TIMED_SCHEDULES)
            print(
                f"{name}: {seed:.2f} s a seed, {schedule:.2f} s a schedule, "
                f"{seed / schedule:.1f} times as fast; "
                f"{TIMED_SCHEDULES} schedules take {whole:.0f} s",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("soak").add_argument("schedules", nargs="?", type=int, default=2000)
    timing = commands.add_parser("speed")
    timing.add_argument("checkout", type=Path)
    timing.add_argument("--embedded", action="store_true", help="no Ray, on either side")
    timing.add_argument("--scripts", nargs="+", choices=["small", "elastic"], default=["small"])
    options = parser.parse_args()
    if options.command == "soak":
        sys.exit(soak(options.schedules))
    speed(options.checkout.resolve(), ["--embedded"] if options.embedded else [], options.scripts)


if __name__ == "__main__":
    main()
