"""The real agents when their key is out of tokens, is stopped, or is revoked."""

import re
from contextlib import contextmanager

import httpx

from loadtest.servers import serve, wait_until
from loadtest.v4_folder import v4_folder
from tests.agents.agents import CODEX
from tests.agents.rig import DONE, HEADERS, KEY, calls, engine_flags, requests

ENDLESS = "".join(f"Step {step}. " for step in range(5000))


@contextmanager
def keyed_gateway(workspace, key_file, fields, *flags):
    """The agent has a key of its own, and the rig has the admin's."""
    key_file.write_text(f'[keys.dev]\nkey = "sk-dev"\n{fields}')
    with serve("--model", v4_folder(), "--api-key", KEY, "--api-keys-file", key_file, *flags) as server:
        workspace.connect(server.url, "sk-dev")
        yield server


def wait_for_reply(server):
    def is_generating():
        live = httpx.get(f"{server.url}/requests", headers=HEADERS).json()["requests"]
        return any(request["completion_tokens"] > 20 for request in live)

    wait_until(is_generating, 180)


def test_past_its_quota_the_agent_says_when_it_ends_and_gives_up(agent, workspace, tmp_path):
    flags = engine_flags(workspace, [calls(agent, "echo one > first.txt"), DONE])
    with keyed_gateway(workspace, tmp_path / "keys.toml", "tokens_per_day = 100", *flags) as server:
        assert workspace.run("Write the file.") != 0
        first, *refused = [turn["status"] for turn in requests(server)]
    assert (first, set(refused)) == (200, {429})
    assert len(refused) <= 6  # opencode's, over a minute. The others ask once
    when = r"usage limit. Try again at .*12:00 AM" if agent is CODEX else r"resets at \S+ 00:00 UTC"
    assert re.search(when, workspace.output())


def test_an_agent_that_an_admin_stops_ends_its_turn_and_says_why(agent, workspace, tmp_path):
    flags = [*engine_flags(workspace, [ENDLESS]), "--sim-token-ms", 20]
    with (
        keyed_gateway(workspace, tmp_path / "keys.toml", "", *flags) as server,
        workspace.start("Go.") as process,
    ):
        wait_for_reply(server)
        answer = httpx.post(f"{server.url}/abort_request", json={"key": "dev"}, headers=HEADERS, timeout=30)
        assert answer.json() == {"aborted": 1}
        assert process.wait(120) != 0
        assert {turn["error"] for turn in requests(server)} == {"request_stopped"}
    assert "stopped the request" in workspace.output()


def test_an_agent_whose_key_is_revoked_gets_no_more_tokens(agent, workspace, tmp_path):
    flags, key_file = [*engine_flags(workspace, [ENDLESS]), "--sim-token-ms", 20], tmp_path / "keys.toml"
    with keyed_gateway(workspace, key_file, "", *flags) as server, workspace.start("Go."):
        wait_for_reply(server)
        key_file.write_text("")
        cut, retry, *_ = wait_until(lambda: len(turns := requests(server)) > 1 and turns, 120)
    assert (cut["status"], cut["error"], retry["status"]) == (200, "invalid_api_key", 401)
