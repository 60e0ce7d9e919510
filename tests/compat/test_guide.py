"""The commands of the guide that runs MaxText print what it shows."""

import pytest
from manual import check_page


@pytest.mark.timeout(900)
def test_sizing_a_reservation(tmp_path):
    check_page("docs/guides/reservation.md", tmp_path)
