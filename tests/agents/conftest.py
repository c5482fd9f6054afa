import os

import pytest

from tests.agents.agents import CLAUDE, CODEX, OPENCODE, Desk


@pytest.fixture(params=[CLAUDE, CODEX, OPENCODE], ids=lambda agent: agent.name)
def agent(request):
    if "AGENTS_BIN" not in os.environ:
        pytest.skip("run scripts/test-agents")
    return request.param


@pytest.fixture
def desk(agent, tmp_path):
    return Desk(agent, tmp_path)
