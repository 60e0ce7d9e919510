"""The `byways_fleet` fixture, which pytest finds in any project where Byways is installed."""

from typing import Any

import pytest

import byways


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "byways(**options): byways.start's, for byways_fleet")


@pytest.fixture
def byways_fleet(request: pytest.FixtureRequest) -> list[Any]:
    """The devices of the fleet that `@pytest.mark.byways(tpu=..., slices=...)` describes.

    Tests in a row that ask for the same fleet share it.
    """
    marker = request.node.get_closest_marker("byways")
    byways.start(*(marker.args if marker else ()), **(marker.kwargs if marker else {}))
    import jax

    return list(jax.devices())
