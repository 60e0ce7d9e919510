"""Lowers a Pallas TPU kernel twice: for its price, and for its values."""

from collections.abc import Callable
from contextlib import AbstractContextManager


def install(
    *, shapes_only: bool, uncharged_callbacks: Callable[[], AbstractContextManager[None]]
) -> None:
    """Takes effect when the script imports Pallas."""
