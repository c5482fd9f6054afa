"""A real agent's subagent gets its task, works, and is heard."""

import pytest

from loadtest.servers import wait_until
from tests.agents.agents import CLAUDE, CODEX, OPENCODE
from tests.agents.rig import DONE, calls, engine_flags, gateway, invoke, only, reply_with, requests

TASK = "Write the file of the 7 herons."
ANSWER = "The 7 herons are written down."
WRITE = "echo herons > sub.txt"
ANSWERED = f"It is there.</think>{ANSWER}"


def check(workspace, turns):
    (first,) = [turn for turn in turns if TASK in turn["prompt"] and "Running it." not in turn["prompt"]]
    assert "Delegate it." not in first["prompt"]
    assert (workspace.work / "sub.txt").read_text() == "herons\n"
    assert "Delegate it." in turns[-1]["prompt"] and ANSWER in turns[-1]["prompt"]
    assert "The work is done." in workspace.output()
    assert not any("unknown_types" in turn or "error" in turn for turn in turns)


@only(CLAUDE, OPENCODE)
def test_subagent_that_its_parent_waits_for(agent, workspace):
    asked = {"description": "Write", "prompt": TASK}
    if agent is CLAUDE:
        spawn = invoke("Agent", **asked, model="haiku", run_in_background=False)
    else:
        spawn = invoke("task", **asked, subagent_type="general")
    replies = [reply_with(spawn), calls(agent, WRITE), ANSWERED, DONE]
    with gateway(workspace, *engine_flags(workspace, replies)) as server:
        assert workspace.run("Delegate it.") == 0
        check(workspace, requests(server))


@only(CODEX)
@pytest.mark.parametrize("version", [1, 2])
def test_subagent_that_runs_beside_its_parent(agent, workspace, version):
    if version == 1:
        spawn, arguments = invoke("multi_agent_v1__spawn_agent", message=TASK), ()
    else:
        spawn = invoke("collaboration__spawn_agent", message=TASK, task_name="herons", fork_turns="none")
        arguments = ("-c", "features.multi_agent_v2=true")
    # The two race for the next reply, so both get this one. It holds the parent until the test lets it go.
    either = (
        'if [ "$CODEX_THREAD_ID" = "$(cat parent)" ]; then touch held; until [ -e go ]; do sleep 0.1; done; '
        f"else until [ -e held ]; do sleep 0.1; done; {WRITE}; fi"
    )
    shared = reply_with(invoke("exec_command", cmd=either, yield_time_ms=30_000))
    replies = [
        calls(agent, "echo $CODEX_THREAD_ID > parent"),
        reply_with(spawn),
        shared,
        shared,
        ANSWERED,
        DONE,
    ]
    with (
        gateway(workspace, *engine_flags(workspace, replies)) as server,
        workspace.start("Delegate it.", *arguments) as process,
    ):
        wait_until(lambda: len(requests(server)) >= 5, 180)
        (workspace.work / "go").touch()
        assert process.wait() == 0
        check(workspace, requests(server))
