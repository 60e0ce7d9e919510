"""Opens JAX's proxy client without importing `jax`, which reads its settings on import."""

import os
import sys
from typing import Any

_LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"


def hide_warnings() -> None:
    """Unless a level was asked for. The client logs a stack trace as a warning at a clean exit."""
    if (jax := sys.modules.get("jax")) is None:
        os.environ.setdefault(_LOG_LEVEL, "2")
    elif os.environ.get(_LOG_LEVEL) == "1" and jax.config.jax_logging_level in (None, "NOTSET"):
        from jaxlib import utils  # importing JAX has set that level, and read it

        utils.absl_set_min_log_level(2)


def connect(target: str, timeout_wall_seconds: int, initialization_data: dict[str, Any]) -> Any:
    from jaxlib import _ifrt_proxy, xla_client  # noqa: F401  (xla_client registers the types)

    options = _ifrt_proxy.ClientConnectionOptions()
    options.connection_timeout_in_seconds = timeout_wall_seconds
    options.initialization_data = initialization_data
    return _ifrt_proxy.get_client(target, options)


def array_class() -> Any:
    from jaxlib import xla_client

    return xla_client.ArrayImpl


def register_backend(name: str, factory: Any) -> None:
    """Registers a backend that nothing can register over."""
    from jax._src import xla_bridge
    from jax.extend import backend

    xla_bridge.register_backend_factory(name, factory)
    register = backend.register_backend_factory

    def register_others(other: str, *args: Any, **kwargs: Any) -> None:
        if other != name:
            register(other, *args, **kwargs)

    backend.register_backend_factory = register_others  # type: ignore[assignment]
