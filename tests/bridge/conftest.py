import asyncio

import pytest

from scheduler_bridge import protocol
from tests.bridge.rig import Rig


@pytest.fixture
async def rig(tmp_path_factory):
    with Rig(tmp_path_factory.mktemp("b")) as made:  # a short name, for ipc paths
        yield made
        for task in made.tasks:
            task.cancel()
        await asyncio.gather(*made.tasks, return_exceptions=True)


@pytest.fixture
def impatient(monkeypatch):
    """Gateways in the test's own process give up on a silent scheduler sooner."""
    monkeypatch.setattr(protocol, "SILENCE_LIMIT_S", 2.5)
