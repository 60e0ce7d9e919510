"""Run unmodified JAX on an emulated TPU fleet."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from byways._api import (
        abstract_mesh,
        estimate,
        inject,
        now,
        record,
        sleep,
        span,
        start,
        wait_any,
    )
    from byways.cluster.errors import BywaysError

__all__ = [
    "BywaysError",
    "abstract_mesh",
    "estimate",
    "inject",
    "now",
    "record",
    "sleep",
    "span",
    "start",
    "wait_any",
]


def __getattr__(name: str) -> Any:
    """Exports are lazy, so that importing an actor loads neither JAX nor the launcher."""
    if name not in __all__:
        raise AttributeError(f"module 'byways' has no attribute {name!r}")
    from byways import _api
    from byways.cluster import errors

    return getattr(errors if name == "BywaysError" else _api, name)


def __dir__() -> list[str]:
    return __all__
