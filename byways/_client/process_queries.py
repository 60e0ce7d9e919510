"""Tells the fleet when a script asks which process it is, so that the run can explain the answer.

`controller.mode=multi` models the costs and restarts of a process on every host, but runs one.
"""

from collections.abc import Callable
from functools import wraps
from typing import Any
from weakref import WeakSet

from byways._client import connection

_QUERIES = ("process_index", "process_count", "process_indices")
_told: WeakSet[connection.Connection] = WeakSet()


def install(jax: Any) -> None:
    for name in _QUERIES:
        setattr(jax, name, _telling(getattr(jax, name)))


def _telling(query: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(query)
    def ask(*args: Any, **kwargs: Any) -> Any:
        answer = query(*args, **kwargs)
        if (link := connection.current()) is not None and link not in _told:
            _told.add(link)
            link.call(kind="process_query")
        return answer

    return ask
