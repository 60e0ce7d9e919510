"""Runs the cases of `byways compare` as Ray tasks, each a `byways run` on the same cluster."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from byways._launcher.ray_runtime import connected_ray, joining_environment
from byways.cluster.config.schema import Config
from byways.cluster.errors import FleetError


@dataclass(frozen=True)
class Case:
    """`program` is what follows the options of `byways run`."""

    label: str
    config: Config
    flags: tuple[str, ...]
    program: tuple[str, ...]


def run_cases(
    cases: Sequence[Case], out: Path, jobs: int
) -> Iterator[tuple[Case, Path, dict[str, Any] | None]]:
    """Yields each case in order, with its folder and, unless it never started, its summary."""
    home = {name: os.environ[name] for name in ("HOME", "XDG_CACHE_HOME") if name in os.environ}
    with connected_ray(cases[0].config, out / "ray.log"):
        import ray

        # A case mostly waits for its own actors, so it reserves no CPU; `jobs` is the limit.
        task = ray.remote(num_cpus=0, max_retries=0, scheduling_strategy="SPREAD")(_run_case)
        environment = home | joining_environment()
        started: list[Any] = []
        for index, case in enumerate(cases):
            for later in cases[len(started) : index + jobs]:
                started.append(task.remote(later, environment, os.getcwd()))
            try:
                files, started[index] = ray.get(started[index]), None
            except ray.exceptions.RayError as error:
                raise FleetError(f"Ray lost the task of {case.label}: {error}") from None
            (folder := out / f"case-{index}").mkdir(exist_ok=True)
            for name, data in files.items():
                (folder / name).write_bytes(data)
            yield case, folder, json.loads(files.get("summary.json", "null"))


def _run_case(case: Case, environment: Mapping[str, str], folder: str) -> dict[str, bytes]:
    """Returns the run's files, since this node may share no disk with the driver's."""
    with tempfile.TemporaryDirectory(prefix="byways-") as out:
        settings = case.config.model_dump(mode="json")
        settings["ray"]["address"] = environment["RAY_ADDRESS"]
        (config := Path(out, "config.json")).write_text(json.dumps(settings))
        options = ["--config", str(config), "--out", out, *case.flags]
        with Path(out, "output.txt").open("w") as output:
            subprocess.call(
                [sys.executable, "-m", "byways", "run", *options, *case.program],
                cwd=folder if os.path.isdir(folder) else None,
                env={**os.environ, **environment},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        return {path.name: path.read_bytes() for path in Path(out).iterdir()}
