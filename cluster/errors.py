"""Byways' error types."""

import contextlib
from collections.abc import Iterator


class BywaysError(Exception):
    """Base class. The message names the cause and the fix, so it is shown with no traceback."""


class ConfigError(BywaysError, ValueError):
    """An option or a configuration value is wrong."""


class UnsupportedError(BywaysError):
    """The program needs something that Byways cannot emulate."""


class FleetError(BywaysError, RuntimeError):
    """Ray or one of the real processes behind the fleet failed."""


class ProcessLostError(FleetError):
    """An actor's process died, or stopped answering."""


@contextlib.contextmanager
def located(place: object) -> Iterator[None]:
    """Starts the message of any `ConfigError` raised inside with `place`, such as a file."""
    try:
        yield
    except ConfigError as error:
        raise ConfigError(f"{place}: {error}") from None
