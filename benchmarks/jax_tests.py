"""Runs a sample of JAX's own tests on a fleet, and gives the share that pass.

    python benchmarks/jax_tests.py JAX_CHECKOUT [--tpu v5e-16] [--each 40] [--salt TEXT]

The checkout must be of the installed jax's version. From each file it takes the tests whose names
hash lowest. A test that crashes or hangs is recorded as that, and the run goes on after it.
"""

import argparse
import json
import os
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

from harness import BYWAYS, SCRIPTS

FILES = (
    "pjit array shard_map memories pmap api layout aot colocated_python debugging_primitives "
    "python_callback checkify lax lax_control_flow linalg random nn export custom_partitioning "
    "ragged_collective mutable_array pallas/tpu_pallas pallas/tpu_ops pallas/tpu_pallas_pipeline "
    "pallas/tpu_pallas_distributed"
)


def read_log(log):
    """Each test's last record. One that only started took its process down."""
    lines = log.read_text().splitlines() if log.exists() else []
    return {record["test"]: record for record in map(json.loads, lines)}


def run_sample(options, log):
    """Starts a new fleet after each crash, for the files that have tests left."""
    files = [f"{name}_test.py" for name in options.files.split()]
    settings = {"each": options.each, "salt": options.salt, "log": str(log)}
    settings["checkout"] = str(options.checkout.absolute())
    environment = os.environ | {
        "PYTHONPATH": str(SCRIPTS.absolute()),
        "SAMPLE": json.dumps(settings),
    }
    while files:
        before = read_log(log)
        with tempfile.TemporaryDirectory() as out:
            fleet = f"run --embedded --wall-clock --tpu {options.tpu} --out {out}"
            # From within tests/, or the checkout's own jax would hide the installed one.
            pytest = "-m pytest --rootdir . -c /dev/null --noconftest -q -p sample_plugin"
            pytest += " --continue-on-collection-errors"
            timeout = f"--timeout {options.timeout} --timeout-method thread --tb line"
            command = [*BYWAYS, *f"{fleet} {pytest} {timeout}".split(), *files]
            with log.with_suffix(".txt").open("a") as output:
                subprocess.call(
                    command,
                    cwd=options.checkout / "tests",
                    env=environment,
                    stdout=output,
                    stderr=output,
                )
        records = read_log(log)
        last = next(reversed(records.values()), None)
        if records == before or last["outcome"] != "crashed or hung":
            return
        files = files[files.index(last["test"].partition("::")[0]) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--tpu", default="v5e-16")
    parser.add_argument("--each", type=int, default=40, help="tests from each file")
    parser.add_argument("--salt", default="", help="chooses another sample")
    parser.add_argument("--files", default=FILES)
    parser.add_argument("--timeout", type=int, default=120, help="wall seconds for one test")
    parser.add_argument(
        "--log", type=Path, help="keeps the records; a second run goes on from them"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        log = (options.log or Path(folder, "log.jsonl")).absolute()
        run_sample(options, log)
        records = read_log(log).values()
    for record in records:
        if record["outcome"] not in ("passed", "skipped"):
            print(f"{record['outcome']}: {record['test']}: {record['reason'][:200]}")
    counts = Counter(record["outcome"] for record in records)
    tried = counts.total() - counts["skipped"]
    print(f"{dict(counts)}: {counts['passed'] / max(tried, 1):.1%} of {tried} not skipped pass")


if __name__ == "__main__":
    main()
