"""Marks Orbax's saves and restores, so that they go at the storage's rate and faults find them."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from functools import wraps
from typing import Any

from byways._client import connection, host_cpu
from byways._client.threads import turns

_span_kind: ContextVar[str | None] = ContextVar("span_kind", default=None)
_open_kinds: list[str] = []  # of the spans of all threads


def is_script_waiting() -> bool:
    """Whether the script is in a save or a restore, and so waits for Orbax's own threads."""
    return bool(_open_kinds)


def is_in_span() -> bool:
    """Whether the caller itself is in a save, a restore or a wait for a save."""
    return _span_kind.get() is not None


def is_in_asynchronous_save() -> bool:
    """Whether the caller is in a save that may leave its write in the background."""
    return _span_kind.get() == "begin staging"


def in_storage_span(
    function: Callable[..., Any], name: str, *, is_asynchronous: bool = False
) -> Callable[..., Any]:
    """These functions call each other, and only the outermost opens a span.

    Only a thread that takes turns can leave a write in the background.
    """

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        link = connection.current()
        if link is None or is_in_span():
            return function(*args, **kwargs)
        kind = "begin staging" if is_asynchronous and turns.current() else "begin storage"
        with host_cpu.waiting(), link.span(name, None, kind), marked(kind):
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def marked(kind: str) -> Iterator[None]:
    outside = _span_kind.set(kind)
    _open_kinds.append(kind)
    try:
        yield
    finally:
        _open_kinds.remove(kind)
        _span_kind.reset(outside)
