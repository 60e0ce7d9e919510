"""Shows how far many runs have got, on stderr."""

import os
import sys
import time
from typing import Self

_LOG_EVERY_WALL_SECONDS = 10


class Tally:
    """One line that is redrawn on a terminal, and elsewhere is printed now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM", "dumb") != "dumb"
        self._started_wall_seconds = time.monotonic()
        self._logged_wall_seconds = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    @property
    def wall_seconds(self) -> float:
        return time.monotonic() - self._started_wall_seconds

    def show(self, text: str) -> None:
        line = f"byways: {text}  wall_seconds={self.wall_seconds:.0f}"
        if self._is_terminal:
            columns = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"\r\033[2K{line[: columns - 1]}", end="", file=sys.stderr, flush=True)
        elif self.wall_seconds >= self._logged_wall_seconds + _LOG_EVERY_WALL_SECONDS:
            self._logged_wall_seconds = self.wall_seconds
            print(line, file=sys.stderr, flush=True)

    def clear(self) -> None:
        """Call it before anything else is printed."""
        if self._is_terminal:
            print("\r\033[2K", end="", file=sys.stderr, flush=True)
