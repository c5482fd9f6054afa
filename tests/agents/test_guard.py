from types import SimpleNamespace

import psutil
import pytest

from tests.agents.agents import CLAUDE, Workspace


def test_no_agent_starts_beside_another_network_interface(tmp_path, monkeypatch):
    up = SimpleNamespace(isup=True)
    monkeypatch.setattr(psutil, "net_if_stats", lambda: {"lo": up, "eth0": up})
    monkeypatch.delenv("AGENTS_BIN", raising=False)
    with pytest.raises(RuntimeError, match="while eth0 is up"):
        Workspace(CLAUDE, tmp_path).run("Hi")
