"""The real agents across a change of gateway."""

import json
from contextlib import ExitStack

import httpx

from loadtest.servers import free_port, scheduler, wait_until
from loadtest.v4_folder import v4_folder
from tests.agents.rig import DONE, HEADERS, KEY, ROUTES, calls, engine_flags, gateway


def turns(server):
    records = [json.loads(line) for line in server.log().splitlines() if line.startswith("{")]
    return [(each["status"], each.get("finish")) for each in records if each.get("route") in ROUTES]


def test_no_turn_fails_when_a_successor_takes_over_in_mid_stream(agent, workspace):
    work = [calls(agent, "echo one > first.txt"), calls(agent, "echo two > second.txt"), DONE]
    one_slot = ["--max-running-requests", 1, "--sim-token-ms", 20]
    endless = {"prompt": "Hi", "max_tokens": 100_000, "ignore_eos": True, "stream": True}
    with ExitStack() as stack:
        replies = engine_flags(workspace, ["The only slot is mine.", *work])
        engine = stack.enter_context(scheduler("--model", v4_folder(), *replies, *one_slot))
        flags = (
            "--scheduler",
            engine.address,
            "--reuse-port",
            "--port",
            free_port(),
            "--drain-timeout-s",
            120,
        )
        old = stack.enter_context(gateway(workspace, *flags))
        # The agent's first stream is open, and waits in the queue, until the old gateway has left its port.
        with httpx.stream("POST", f"{old.url}/v1/completions", json=endless, headers=HEADERS):
            process = stack.enter_context(workspace.start("Write the files."))
            wait_until(lambda: old.metric("forebay_context_tokens_count", KEY) == 2, 180)
            new = stack.enter_context(gateway(workspace, *flags))
            old.process.terminate()
            old.wait_for_log("has left its port")
        assert process.wait() == 0
        new.process.terminate()
        assert (old.process.wait(60), new.process.wait(60)) == (0, 0)
        before, after = turns(old), turns(new)
    assert before and after and before + after == [(200, "stop")] * 3
    assert (workspace.work / "second.txt").read_text() == "two\n"
