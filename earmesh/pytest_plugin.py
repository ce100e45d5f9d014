"""The `earmesh_kit` fixture. pytest loads this at every start, so it imports nothing heavy."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from earmesh.testing import Kit


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers", "earmesh_kit(scene=None, options=None, sockets=False): set up the earmesh_kit"
    )


@pytest.fixture
def earmesh_kit(request: pytest.FixtureRequest) -> Iterator["Kit"]:
    """A running `earmesh.testing.Kit`, which takes the arguments of the mark of the same name."""
    from earmesh.testing import Kit

    mark = request.node.get_closest_marker("earmesh_kit") or pytest.mark.earmesh_kit
    with Kit(*mark.args, **mark.kwargs) as kit:
        yield kit
