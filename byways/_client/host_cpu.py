"""Measures the CPU time of the script's threads, and under `--host-time` charges it to the clock.

It leaves out what Byways does in their waits, JAX's tracing and compiling, and Orbax's writing.
"""

import contextlib
import threading
import time
from collections import Counter
from collections.abc import Iterator

from byways._client import connection
from byways._client.threads import turns

_LEAST_CHARGE_NS = 100_000
_REPORT_AFTER_NS = 50_000_000
_WAITS_BETWEEN_REPORTS_GROW_BY = 1.3


class _ThreadMeter(threading.local):
    """One thread's place in its own CPU time."""

    read_ns = 0
    uncharged_ns = 0
    pauses = 0


class _Reporter:
    """Tells the fleet of the busiest thread's time: often in a short run, seldom in a long one."""

    def __init__(self) -> None:
        self.unreported_ns: Counter[int] = Counter()  # by thread
        self._waits = 0
        self._next_report_wait = 1.0

    def note_wait(self) -> None:
        self._waits += 1
        busiest_ns = max(self.unreported_ns.values(), default=0)
        if self._waits < self._next_report_wait and busiest_ns < _REPORT_AFTER_NS:
            return
        link = connection.current()
        if link is not None and link.open_client is not None:
            self._next_report_wait = self._waits * _WAITS_BETWEEN_REPORTS_GROW_BY
            self.unreported_ns.clear()
            with contextlib.suppress(RuntimeError):  # the wait itself will say that the fleet ended
                link.call(kind="host_cpu", cpu_ns=busiest_ns, is_charged=_is_charging)


_meter = _ThreadMeter()
_reporter = _Reporter()
_is_charging = False
_charged_compile_ns = 0


def begin() -> None:
    """The script starts now, on this thread."""
    _meter.read_ns = time.thread_time_ns()


def start_charging() -> None:
    global _is_charging
    _is_charging = True


def is_charging() -> bool:
    return _is_charging


def charge() -> None:
    """Under `--host-time`, lets the time pass that this thread has computed for."""
    if _is_charging and not _meter.pauses and turns.current() is not None:
        pause()
        resume()


@contextlib.contextmanager
def waiting() -> Iterator[None]:
    pause()
    try:
        if _meter.pauses == 1 and turns.current() is not None:
            _reporter.note_wait()
        yield
    finally:
        resume()


def end_compile() -> None:
    """It counts as a wait, so that a loop which never waits is told from the start-up before it."""
    resume()
    with waiting():
        if _is_charging and turns.current() is not None:
            _charge_compiles()


def _charge_compiles() -> None:
    global _charged_compile_ns
    link = connection.current()
    if link is None or link.open_client is None:
        return
    owed_ns = link.call(kind="compile_time") - _charged_compile_ns
    if owed_ns > 0:
        _charged_compile_ns += owed_ns
        with link.span("compile", None):
            turns.sleep(owed_ns, "compile")


def pause() -> None:
    _meter.pauses += 1
    if _meter.pauses > 1 or turns.current() is None:
        return
    used_ns = time.thread_time_ns() - _meter.read_ns
    _reporter.unreported_ns[threading.get_ident()] += used_ns
    _meter.uncharged_ns += used_ns
    if _is_charging and _meter.uncharged_ns >= _LEAST_CHARGE_NS:
        charged_ns = _meter.uncharged_ns
        _meter.uncharged_ns = 0
        with contextlib.suppress(RuntimeError):
            turns.sleep(charged_ns, "script's CPU")


def resume() -> None:
    _meter.pauses -= 1
    if not _meter.pauses:
        _meter.read_ns = time.thread_time_ns()
