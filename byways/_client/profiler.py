"""Makes `jax.profiler` write the emulated TPUs' timeline, where XProf looks for it."""

import re
import sys
from functools import cache, partial
from pathlib import Path

import wrapt

from byways._client import connection
from byways.programs.compiler import profiler_hooks

_URL = re.compile(r"(?!file:)[a-zA-Z][\w+.-]+://(.*)", re.DOTALL)


def install() -> None:
    """Call it once, after JAX has been imported."""
    profiler = _FleetProfiler()
    profiler_hooks.install(profiler)
    bypass = partial(profiler_hooks.bypass_pathways, profiler)
    wrapt.register_post_import_hook(bypass, "pathwaysutils.profiling")


class _FleetProfiler:
    """Profiles whichever fleet the process has."""

    def __init__(self) -> None:
        self._profiled: connection.Connection | None = None

    def is_on_fleet(self) -> bool:
        return connection.current() is not None

    def start(self) -> None:
        self._profiled = connection.current()
        assert self._profiled is not None
        self._profiled.call(kind="start_profile")

    def stop(self) -> bytes:
        """A fleet that has ended gives an empty profile, so that JAX can start another."""
        from byways._report.xspace import build_profile
        from byways.programs.profile_messages import Capture

        assert self._profiled is not None
        try:
            text = self._profiled.call(kind="stop_profile")
        except RuntimeError as error:
            _note(f"The profile is empty, since its fleet did not answer: {error}")
            return b""
        profile = build_profile(Capture.from_text(text))
        for omission in profile.omissions:
            _note(f"The profile leaves out {omission}; profile fewer steps to see them all")
        serialized: bytes = profile.space.SerializeToString()
        return serialized

    def local_folder(self, log_dir: str) -> str:
        link = connection.current()
        return _local_folder(log_dir, link.endpoint.out if link else None)

    def skip_server(self, port: int) -> None:
        _note(
            f"No profiler server listens on port {port}, since it would capture by wall time; "
            "use jax.profiler.trace"
        )


@cache
def _local_folder(log_dir: str, out: str | None) -> str:
    """A bucket's folder goes in the results folder, or else the working one. It says so once."""
    if (url := _URL.fullmatch(log_dir)) is None:
        return log_dir
    parts = (part for part in url[1].split("/") if part != "..")
    folder = Path(out or Path.cwd(), "profiles", *parts)
    _note(f"Byways writes to no bucket, so the profile for {log_dir} is in {folder}")
    return str(folder)


def _note(text: str) -> None:
    print(f"byways: {text}", file=sys.stderr)
