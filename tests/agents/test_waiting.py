"""The real agents before a gateway that is slow, is full, or loses its scheduler."""

import time

import httpx
import pytest

from loadtest.servers import scheduler, wait_until
from loadtest.v4_folder import v4_folder
from tests.agents.agents import CLAUDE
from tests.agents.rig import DONE, HEADERS, KEY, calls, engine_flags, gateway, only, requests

IDLE_LIMIT_MS = 10_000
ENDLESS = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
SLOW = ["--sim-prefill-tokens-per-s", 450, "--chunked-prefill-size", 64]  # 16 to 27 s for a first prompt


def test_keep_alives_carry_a_stream_through_a_prefill_past_the_idle_limit(agent, workspace):
    with gateway(workspace, *engine_flags(workspace, [DONE]), *SLOW) as server:
        workspace.shorten_idle_limit(IDLE_LIMIT_MS)
        assert workspace.run("Say it.") == 0
        (turn,) = requests(server)
    assert turn["first_token_ms"] > 1.5 * IDLE_LIMIT_MS
    assert "The work is done." in workspace.output()


def test_without_keep_alives_the_agent_hangs_up_on_the_same_prefill(agent, workspace):
    with gateway(workspace, *engine_flags(workspace, [DONE]), *SLOW, "--stream-keep-alive-s", 600) as server:
        workspace.shorten_idle_limit(IDLE_LIMIT_MS)
        with workspace.start("Say it."):
            assert wait_until(lambda: requests(server), 180)[0]["finish"] == "disconnect"


@only(CLAUDE)
@pytest.mark.timeout(1200)
def test_claude_waits_past_its_own_limit_of_ten_minutes(workspace):
    one_slot = ["--max-running-requests", 1, "--sim-token-ms", 500]
    with (
        gateway(workspace, *engine_flags(workspace, [DONE]), *one_slot) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS, headers=HEADERS) as occupant,
        workspace.start("Say it.") as process,
    ):
        wait_until(lambda: server.metric("forebay_context_tokens_count", KEY) >= 2, 180)
        time.sleep(630)
        occupant.close()
        assert process.wait() == 0
        (turn,) = requests(server)
    assert (turn["finish"], turn["first_token_ms"] > 630_000) == ("stop", True)


def test_agent_tries_again_after_a_503(agent, workspace):
    flags = engine_flags(workspace, ["The only slot is mine.", calls(agent, "echo one > first.txt"), DONE])
    one_slot = ["--max-running-requests", 1, "--max-queued-requests", 0, "--sim-token-ms", 5]
    with (
        gateway(workspace, *flags, *one_slot) as server,
        httpx.stream("POST", f"{server.url}/v1/completions", json=ENDLESS, headers=HEADERS) as occupant,
        workspace.start("Write the file.") as process,
    ):
        wait_until(lambda: len(requests(server)) >= 2, 180)
        occupant.close()
        assert process.wait() == 0
        statuses = [turn["status"] for turn in requests(server)]
    assert (statuses[:2], statuses[-2:]) == ([503, 503], [200, 200])
    assert (workspace.work / "first.txt").read_text() == "one\n"


def test_agent_tries_again_after_its_scheduler_dies_in_mid_stream(agent, workspace, tmp_path):
    model, address = ["--model", v4_folder()], f"ipc://{tmp_path}/bridge"
    slow = [*engine_flags(workspace, [" think" * 10_000]), "--sim-token-ms", 50]
    with (
        scheduler(*model, *slow, address=address) as first,
        gateway(workspace, "--scheduler", address) as server,
        workspace.start("Write the file.") as process,
    ):
        wait_until(lambda: server.metric("forebay_context_tokens_count", KEY), 180)
        first.process.kill()
        wait_until(lambda: requests(server), 60)
        replies = [calls(agent, "echo one > first.txt"), DONE]
        with scheduler(*model, *engine_flags(workspace, replies), address=address):
            assert process.wait() == 0
        failed, *_ = requests(server)
    assert (failed["status"], failed["finish"]) == (200, "error")
    assert (workspace.work / "first.txt").read_text() == "one\n"
