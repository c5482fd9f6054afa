import os

import pytest

from tests.agents.agents import CLAUDE, CODEX, OPENCODE, Workspace


@pytest.fixture(params=[CLAUDE, CODEX, OPENCODE], ids=lambda agent: agent.name)
def agent(request):
    if "AGENTS_BIN" not in os.environ:
        pytest.skip("run scripts/test-agents")
    return request.param


@pytest.fixture
def workspace(agent, tmp_path):
    return Workspace(agent, tmp_path)
