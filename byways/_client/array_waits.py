"""Has a thread that waits for arrays give up its turn, and stop its CPU meter."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from byways._client import connection, host_cpu, orbax_spans
from byways._client.callbacks import is_in_callback
from byways._client.threads import turns
from byways.programs.compiler import client as xla


def install() -> None:
    xla.wrap_array_waits(_wait)
    xla.watch_compiles(on_start=host_cpu.pause, on_end=host_cpu.end_compile)
    if host_cpu.is_charging():
        xla.wrap_dispatches(_dispatch)


def _wait(arrays: Sequence[Any], wait_really: Callable[[], Any]) -> Any:
    if turns.current() is None:
        _check_outsider(arrays)
        return wait_really()
    with host_cpu.waiting():
        if turns.is_shared() and (link := connection.current()):
            on_fleet = list(filter(link.holds, arrays))
            if on_fleet:
                turns.wait_any([on_fleet])
        with turns.outside():
            return wait_really()


def _check_outsider(arrays: Sequence[Any]) -> None:
    """A wait moves the script's clock, and a library's thread does that at any moment."""
    if not turns.is_outsider() or is_in_callback() or orbax_spans.is_script_waiting():
        return
    if (link := connection.current()) and any(map(link.holds, arrays)):
        _report_outsider(link)


@cache
def _report_outsider(link: connection.Connection) -> None:
    link.call(kind="unrepeatable", reason="a library's thread waited for the fleet")


def _dispatch(dispatch_really: Callable[[], Any]) -> Any:
    host_cpu.pause()
    try:
        return dispatch_really()
    finally:
        host_cpu.resume()
