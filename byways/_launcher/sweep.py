"""Runs one command for each of several seeds, and says how to replay those that fail."""

import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path


def sweep(arguments: Sequence[str], seeds: range, out: Path) -> int:
    """`arguments` are those of `byways`, with the range as the seed. Returns 1 if any fails."""
    failures = 0
    for seed in seeds:
        command, folder = _for_seed(arguments, seed), out / f"seed-{seed}"
        folder.mkdir(exist_ok=True)
        with (folder / "output.txt").open("w") as output:
            own = [sys.executable, "-m", "byways", command[0], "--out", str(folder), *command[1:]]
            status = subprocess.call(own, stdout=output, stderr=output)
        failures += status != 0
        outcome = f"exit status {status}; replay: {shlex.join(['byways', *command])}"
        print(f"seed {seed}: {outcome if status else 'ok'}", flush=True)
    print(f"{failures} of {len(seeds)} seeds failed. Results are in {out}")
    return int(failures > 0)


def _for_seed(arguments: Sequence[str], seed: int) -> list[str]:
    """Sets the seed and drops `--out`. The script's own arguments start at the first other word."""
    kept, rest, flags = [arguments[0]], list(arguments[1:]), ("-m", "--shapes-only", "--wall-clock")
    while rest and rest[0] != "--" and (rest[0].startswith("-") or arguments[0] == "demo"):
        count = 1 if rest[0] in flags or "=" in rest[0] or not rest[0].startswith("-") else 2
        option, rest = rest[:count], rest[count:]
        name = option[0].partition("=")[0]
        kept += ["--seed", str(seed)] if name == "--seed" else [] if name == "--out" else option
    return kept + rest
