import pytest

from tests.usage.team import team_gateway


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    """Two workers in front of four slots. Each test uses keys of its own."""
    with team_gateway(tmp_path_factory.mktemp("team"), "--workers", 2, "--max-running-requests", 4) as server:
        yield server
