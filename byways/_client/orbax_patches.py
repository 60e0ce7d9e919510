"""Marks Orbax's saves and restores, so that they go at the storage's rate and faults find them."""

import contextlib
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

import wrapt

from byways._client import connection


def install() -> None:
    wrapt.register_post_import_hook(_patch_orbax, "orbax.checkpoint")


def _patch_orbax(orbax: ModuleType) -> None:
    """Marks saves and restores, so that they go at the storage's rate and faults find them."""
    orbax.Checkpointer.restore = _in_storage_span(orbax.Checkpointer.restore, "restore")
    for checkpointer in (orbax.Checkpointer, orbax.AsyncCheckpointer):
        checkpointer.save = _in_storage_span(checkpointer.save, "checkpoint")


def _in_storage_span(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    @wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        link = connection.current()
        with link.span(name, None, "begin storage") if link else contextlib.nullcontext():
            return method(*args, **kwargs)

    return call
