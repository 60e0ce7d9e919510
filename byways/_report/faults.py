"""The faults of a run: those expected, those that struck, and real failures."""

import json
from collections.abc import Iterable
from typing import Any

import structlog

from byways.programs.timeline.events import Event


class FaultLog:
    def __init__(self, expected: Iterable[str]) -> None:
        self._expected = list(expected)
        self._struck: list[dict[str, Any]] = []
        self._real_failures: list[str] = []

    def expect(self, text: str) -> None:
        self._expected.append(text)

    def add(self, event: Event) -> None:
        times = {"start_seconds": event.start_ns / 1e9, "end_seconds": event.end_ns / 1e9}
        details = json.loads(event.labels or "{}")
        self._struck.append({"effect": event.name, "slices": event.slices, **times, **details})

    def note_real_failure(self, reason: str) -> None:
        structlog.get_logger().warning(f"Replacing a host, since {reason}")
        self._real_failures.append(reason)

    def in_force(self, clock_ns: int) -> list[dict[str, Any]]:
        return [
            row for row in self._struck if not row["ends"] or row["end_seconds"] > clock_ns / 1e9
        ]

    def summary(self) -> dict[str, Any]:
        fired = {row["fault"] for row in self._struck}
        return {
            "faults": self._struck,
            "unfired_faults": [text for text in self._expected if text not in fired],
            "real_failures": self._real_failures,
            "repeatable": not self._real_failures,
        }
