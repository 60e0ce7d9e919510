"""Marks Orbax's saves and restores, so that they go at the storage's rate and faults find them."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from types import ModuleType
from typing import Any

import wrapt

from byways._client import connection

_is_in_span = ContextVar("is_in_span", default=False)


def install() -> None:
    wrapt.register_post_import_hook(_patch_v0, "orbax.checkpoint")
    wrapt.register_post_import_hook(_patch_v1, "orbax.checkpoint.experimental.v1")


def _patch_v0(orbax: ModuleType) -> None:
    orbax.Checkpointer.restore = _in_storage_span(orbax.Checkpointer.restore, "restore")
    for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):
        checkpointer.save = _in_storage_span(checkpointer.save, "checkpoint")


def _patch_v1(orbax: ModuleType) -> None:
    """`training.Checkpointer` saves through v0, and only at the steps that its policy chooses."""
    _mark_functions(orbax, prefix="save", span="checkpoint")
    _mark_functions(orbax.partial, prefix="save", span="checkpoint")
    _mark_functions(orbax, prefix="load", span="restore")
    _mark_functions(orbax.training.Checkpointer, prefix="load", span="restore")
    _create_folders_first(orbax.options.AsyncOptions)


def _create_folders_first(async_options: Any) -> None:
    """By default a v1 save makes its folders in a task of its own event loop.

    Orbax's persistence handler blocks that loop until they exist. And if a fault ends a save before
    the task has run, a thread that waits for them keeps the script alive. Each lasts five minutes.
    """
    async_options.create_directories_asynchronously = property(
        fget=lambda self: False, fset=lambda self, value: None
    )


def _mark_functions(owner: object, *, prefix: str, span: str) -> None:
    """By prefix, since the names differ between Orbax's releases."""
    for name, function in inspect.getmembers(owner, inspect.isfunction):
        if name.startswith(prefix):
            setattr(owner, name, _in_storage_span(function, span))


def _in_storage_span(function: Callable[..., Any], name: str) -> Callable[..., Any]:
    """These functions call each other, and only the outermost opens a span."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        link = connection.current()
        if link is None or _is_in_span.get():
            return function(*args, **kwargs)
        outside = _is_in_span.set(True)
        try:
            with link.span(name, None, "begin storage"):
                return function(*args, **kwargs)
        finally:
            _is_in_span.reset(outside)

    return call
