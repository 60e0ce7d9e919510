"""Logs and live progress. All of it goes to stderr, since stdout is the script's."""

import contextlib
import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, MutableMapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import structlog

from byways._report.folder import append_log

_LOOK_EVERY_WALL_SECONDS = 0.2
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


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    activity: str  # what takes wall time now
    simulated_seconds: float = 0
    program_runs: int = 0


@contextlib.contextmanager
def showing_progress(look: Callable[[], Progress]) -> Iterator[None]:
    """Keeps showing what `look` returns, from another thread."""
    is_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
    display = _StatusLine() if is_terminal and _size().lines > 2 else _LogLines()
    started_wall_seconds = time.monotonic()
    ended = threading.Event()

    def keep_showing() -> None:
        while not ended.wait(_LOOK_EVERY_WALL_SECONDS):
            display.show(time.monotonic() - started_wall_seconds, look())

    thread = threading.Thread(target=keep_showing, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        display.close()


class _LogLines:
    """Shows progress where there is no terminal, as a log line now and then."""

    def __init__(self) -> None:
        self._last_wall_seconds = 0.0

    def show(self, wall_seconds: float, progress: Progress) -> None:
        if wall_seconds >= self._last_wall_seconds + _LOG_EVERY_WALL_SECONDS:
            self._last_wall_seconds = wall_seconds
            structlog.get_logger().info(
                f"Running: {progress.activity}",
                wall_seconds=round(wall_seconds),
                simulated_seconds=round(progress.simulated_seconds, 4),
                program_runs=progress.program_runs,
            )

    def close(self) -> None:
        """The lines stay."""


class _StatusLine:
    """Shows progress in the terminal's last row, and leaves the others for the script."""

    def __init__(self) -> None:
        self._rows = 0

    def show(self, wall_seconds: float, progress: Progress) -> None:
        try:
            columns, rows = _size()
        except OSError:  # the terminal has hung up
            return
        if rows != self._rows:
            self._rows = rows
            _write(f"\033D\0337\033[1;{rows - 1}r\0338\033[A")
        text = (
            f" wall {wall_seconds:.0f} s | simulated {progress.simulated_seconds:.4f} s"
            f" | {progress.program_runs:,} runs | {progress.activity} "
        )
        _write(f"\0337\033[{rows};1H\033[2K\033[7m{text[: columns - 1]}\033[0m\0338")

    def close(self) -> None:
        if self._rows:
            _write(f"\0337\033[r\033[{self._rows};1H\033[2K\0338")


def _size() -> os.terminal_size:
    return os.get_terminal_size(sys.stderr.fileno())


def _write(text: str) -> None:
    with contextlib.suppress(OSError):
        sys.stderr.write(text)
        sys.stderr.flush()
