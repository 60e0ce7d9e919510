"""Logs and live progress. All of it goes to stderr, since stdout is the script's."""

import contextlib
import json
import os
import sys
from collections.abc import Callable, Iterator, MutableMapping
from pathlib import Path
from typing import Any

import structlog

from byways._report.folder import append_log

_LOG_EVERY_WALL_SECONDS = 10


def configure_logs(out: Path | None) -> None:
    def keep(_: Any, __: str, entry: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
        append_log(out, json.dumps(entry, default=str))
        return entry

    def render(_: Any, level: str, entry: MutableMapping[str, Any]) -> str:
        hidden = ("event", "level", "timestamp")
        pairs = "".join(f"  {key}={value}" for key, value in entry.items() if key not in hidden)
        return f"byways: {'' if level == 'info' else level + ': '}{entry['event']}{pairs}"

    stamp = structlog.processors.TimeStamper("iso")
    structlog.configure(
        processors=[structlog.processors.add_log_level, stamp, keep, render],
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )


@contextlib.contextmanager
def progress() -> Iterator[Callable[[float, float, int], None]]:
    """Yields a function to call often, with wall seconds, simulated seconds and program runs."""
    if not (sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb" and _size().lines > 2):
        yield _LogLines().show
        return
    line = _StatusLine()
    try:
        yield line.show
    finally:
        line.close()


class _LogLines:
    """Shows progress where there is no terminal, as a log line now and then."""

    def __init__(self) -> None:
        self._last_wall_seconds: float | None = None

    def show(self, wall_seconds: float, simulated_seconds: float, runs: int) -> None:
        self._last_wall_seconds = self._last_wall_seconds or wall_seconds
        if wall_seconds >= self._last_wall_seconds + _LOG_EVERY_WALL_SECONDS:
            self._last_wall_seconds = wall_seconds
            structlog.get_logger().info(
                "Running",
                wall_seconds=round(wall_seconds),
                simulated_seconds=round(simulated_seconds, 4),
                program_runs=runs,
            )


class _StatusLine:
    """Shows progress in the terminal's last row, and leaves the others for the script."""

    def __init__(self) -> None:
        self._rows = 0

    def show(self, wall_seconds: float, simulated_seconds: float, runs: int) -> None:
        columns, rows = _size()
        if rows != self._rows:
            self._rows = rows
            _write(f"\033D\0337\033[1;{rows - 1}r\0338\033[A")
        text = f" wall {wall_seconds:.0f} s | simulated {simulated_seconds:.4f} s | {runs:,} runs "
        _write(f"\0337\033[{rows};1H\033[2K\033[7m{text[: columns - 1]}\033[0m\0338")

    def close(self) -> None:
        _write(f"\0337\033[r\033[{self._rows};1H\033[2K\0338")


def _size() -> os.terminal_size:
    return os.get_terminal_size(sys.stderr.fileno())


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()
