"""Turns `jax.profiler`'s annotations into spans, whether or not a profile is being taken.

Only the public names are replaced, so JAX's annotations of its own internals leave no spans.
"""

import contextlib
import json
import numbers
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Any, Self

from byways._client import connection

_EVALUATION = re.compile(r"(?<![a-z])(eval|val(id\w*)?(?![a-z])|test(?![a-z]))", re.IGNORECASE)


def install(jax: Any) -> None:
    class TraceAnnotation(jax.profiler.TraceAnnotation):  # type: ignore[misc]
        """JAX's annotation, which is also a span of simulated time."""

        def __init__(self, name: str, **kwargs: Any) -> None:
            super().__init__(name, **kwargs)
            self._name = name
            self._labels = _plain_values(kwargs)
            self._open_spans: list[contextlib.AbstractContextManager[None]] = []

        def __enter__(self) -> Self:
            super().__enter__()
            self._open_spans.append(_span(self._name, self._labels))
            self._open_spans[-1].__enter__()
            return self

        def __exit__(self, *error: Any) -> None:
            try:
                if self._open_spans:
                    self._open_spans.pop().__exit__(*error)
            finally:
                super().__exit__(*error)

    class StepTraceAnnotation(TraceAnnotation):
        """A span named `step`. An evaluation's keeps its name, so `step=` faults miss it."""

        def __init__(self, name: str, **kwargs: Any) -> None:
            super().__init__(name, _r=1, **kwargs)
            del self._labels["_r"]
            if "step_num" in self._labels:
                self._labels["step"] = self._labels.pop("step_num")
            if not _EVALUATION.search(name):
                self._name = "step"
                self._labels["annotation"] = name

    def annotate_function(
        func: Callable[..., Any], name: str | None = None, **labels: Any
    ) -> Callable[..., Any]:
        name = name or getattr(func, "__qualname__", None) or func.__name__

        @wraps(func)
        def annotated(*args: Any, **kwargs: Any) -> Any:
            with TraceAnnotation(name, **labels):
                return func(*args, **kwargs)

        return annotated

    jax.profiler.TraceAnnotation = TraceAnnotation
    jax.profiler.StepTraceAnnotation = StepTraceAnnotation
    jax.profiler.annotate_function = annotate_function


def _span(name: str, labels: Mapping[str, object]) -> contextlib.AbstractContextManager[None]:
    if (link := connection.current()) is None:
        return contextlib.nullcontext()
    return link.span(name, json.dumps(labels) if labels else None)


def _plain_values(labels: Mapping[str, object]) -> dict[str, object]:
    """Leaves out arrays, since reading one would make the script wait for the devices."""
    plain: dict[str, object] = {}
    for key, value in labels.items():
        if isinstance(value, str | bool | float):
            plain[key] = value
        elif isinstance(value, numbers.Integral):
            plain[key] = int(value)
    return plain
