"""The real agents finish their task though the model misbehaves."""

import json

import pytest

from tests.agents.rig import DONE, calls, engine_flags, gateway, requests

WRITE = "echo done > done.txt"
# Were it run as far as it got, it would leave a file.
UNWANTED = "touch wrong.txt ; true"


def wrapped_call(agent):
    _, parameter = agent.shell_tool
    reply = calls(agent, json.dumps({parameter: WRITE}))
    return [reply.replace(f'name="{parameter}" string="true"', 'name="arguments" string="false"')]


def empty_turn(agent):
    # The second line is how `sim` continues the first. It is the next request's reply as well.
    return ["I need the shell.", calls(agent, WRITE)]


def half_written_call(agent):
    return [calls(agent, UNWANTED).partition(" ; true")[0], calls(agent, WRITE)]


def loop(agent):
    return [calls(agent, WRITE, reasoning=" Wait, I should look at the file once more." * 3000)]


def finish(workspace, replies, *flags):
    with gateway(workspace, *engine_flags(workspace, [*replies, DONE]), *flags) as server:
        assert workspace.run("Write the file.") == 0
        turns = requests(server)
    assert {file.name: file.read_text() for file in workspace.work.glob("*.txt")} == {"done.txt": "done\n"}
    assert "The work is done." in workspace.output()
    return turns


@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (wrapped_call, "wrapped_arguments"),
        (empty_turn, "empty_turn"),
        (half_written_call, "unfinished_call"),
        (loop, "reasoning_loop"),
    ],
    ids=["wrapped_call", "empty_turn", "half_written_call", "loop"],
)
def test_agent_finishes_its_task(agent, workspace, damage, kind):
    turns = finish(workspace, damage(agent))
    assert turns[0]["repairs"] == {kind: 1}
    assert turns[0]["finish"] == ("error" if damage is half_written_call else "stop")


def test_agent_finishes_its_task_after_a_call_that_the_token_limit_cuts(agent, workspace):
    # Longer than any agent allows a reply to be. Codex states no limit, and gets the operator's.
    cut = calls(agent, UNWANTED + " ; true" * 17_000)
    turns = finish(workspace, [cut, calls(agent, WRITE)], "--max-output-tokens", 32_000)
    assert turns[0]["finish"] == "length"
