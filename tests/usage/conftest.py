import pytest

from loadtest.servers import scheduler, wait_until
from loadtest.v4_folder import v4_folder
from tests.operations.support import chat, post
from tests.usage.team import team_gateway


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """Two workers and two models: `small`, with four slots, and `v4`. Each test uses keys of its own."""
    folder = tmp_path_factory.mktemp("team")
    with scheduler("--model", v4_folder(), "--engine", "sim", wait=False) as v4:
        config = folder / "forebay.toml"
        config.write_text(f'[models.v4]\nmodel = "{v4_folder()}"\nscheduler = ["{v4.address}"]\n')
        with team_gateway(folder, "--config", config, "--workers", 2, "--max-running-requests", 4) as server:
            wait_until(lambda: all(post(server, chat(model="v4"), "boss").is_success for _ in range(10)), 300)
            wait_until(lambda: all(post(server, chat(), "boss").is_success for _ in range(10)), 300)
            yield server
