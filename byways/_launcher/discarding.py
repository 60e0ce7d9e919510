"""`byways run --discard-files`: a run that, like a hunt's, leaves no files for the next to find."""

import contextlib
import json
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from byways._client import file_watch
from byways._client.script import Launch, Script
from byways._launcher import run as launcher
from byways._launcher.fleet import FleetOptions
from byways._launcher.workspace import Workspace, with_absolute_cache


def run_in_a_copy(script: Script, options: FleetOptions) -> int:
    """Returns the script's exit status."""
    with tempfile.TemporaryDirectory(prefix="byways-", ignore_cleanup_errors=True) as root:
        workspace = Workspace(Path(root, "private"), Path.cwd())
        log = Path(root, "writes.jsonl")

        def start(launch: Launch, environment: Mapping[str, str]) -> launcher.ScriptProcess:
            assert launch.lifeline is not None
            *python, bootstrap, launch_json = launch.command()
            boundary = json.dumps(asdict(workspace.boundary(marks_timeline=False)))
            return subprocess.Popen(
                [*python, f"{file_watch.BOOTSTRAP}; {bootstrap}", launch_json, boundary, log],
                env={**environment, **workspace.environment},
                pass_fds=[launch.lifeline],
            )

        options = with_absolute_cache(options)
        try:
            with contextlib.chdir(workspace.working_folder):
                return launcher.run(workspace.relocated(script), options, start_script=start)
        finally:
            workspace.reset(file_watch.read_writes(log))
