"""Conversations of the real agents, within the context and past it."""

from itertools import pairwise

from scheduler_bridge.engines.sim.cache import WIDE_BLOCK_TOKENS
from tests.agents.agents import CLAUDE, OPENCODE
from tests.agents.rig import CONTEXT, DENSE, DONE, calls, engine_flags, gateway, requests

END = "<｜end▁of▁sentence｜>"
SUMMARY = "The first file is written, and the second is not."


def test_agent_writes_files_and_each_turn_extends_the_ids_of_the_last(agent, workspace, v4_reference):
    text = 'a < b && "東京" 🙂\n\tend'
    replies = [
        calls(agent, f"printf %s '{text}' > first.txt"),
        calls(
            agent, "cat first.txt", "cp first.txt second.txt", reasoning="Two at once.\n\nBoth are safe.\n"
        ),
        calls(agent, "cat second.txt"),
        DONE,
        calls(agent, "echo again > third.txt"),
        DONE,
    ]
    with gateway(workspace, *engine_flags(workspace, replies)) as server:
        assert workspace.run("Write the files.") == 0
        assert "The work is done." in workspace.output()
        assert workspace.run("Write one more.", *agent.resume) == 0
        turns = requests(server)

    written = {file.name: file.read_text() for file in workspace.work.glob("*.txt")}
    assert written == {"first.txt": text, "second.txt": text, "third.txt": "again\n"}
    assert [turn["finish"] for turn in turns] == ["stop"] * len(replies)
    assert f"{text}</tool_result>" in turns[3]["prompt"].rpartition(END)[2]

    def ids(text):
        return v4_reference.encode(text, add_special_tokens=False).ids

    for (last, turn), reply in zip(pairwise(turns), replies, strict=False):
        known, prompt = ids(last["prompt"]) + ids(reply + END), ids(turn["prompt"])
        assert turn["prompt"].startswith(last["prompt"] + reply + END)
        assert prompt[: len(known)] == known
        # The engine's own count, from the ids that reached it.
        assert turn["prompt_tokens"] == len(prompt)
        assert turn["cached_tokens"] > last["prompt_tokens"] - WIDE_BLOCK_TOKENS
        assert "divergence" not in turn
    # In its second request Claude Code writes the first system message in another form, with the same text.
    assert all(turn.get("resumed") for turn in turns[2 if agent is CLAUDE else 1 :])


def outgrow(agent, workspace, files, *long_replies):
    """Read this many dense files in two steps. Returns the exit status and the requests."""
    (workspace.work / "dense").write_text(DENSE)
    reads = [f"cat dense # {number}" for number in range(files)]  # opencode refuses to repeat a call
    replies = [
        calls(agent, "echo one > first.txt"),
        calls(agent, *reads[:6]),
        calls(agent, *reads[6:]),
        *long_replies,
        f"{' think' * 6000}</think><summary>{SUMMARY}</summary>",
        calls(agent, "echo two > second.txt"),
        DONE,
    ]
    with gateway(workspace, *engine_flags(workspace, replies)) as server:
        status = workspace.run("Write the files.")
        turns = requests(server)
    assert (workspace.work / "second.txt").read_text() == "two\n"
    assert "The work is done." in workspace.output()
    assert SUMMARY in turns[-1]["prompt"]
    return status, turns


def test_agent_compacts_and_goes_on_after_a_prompt_past_the_context(agent, workspace):
    status, turns = outgrow(agent, workspace, 16)
    assert turns[3]["error"] == "context_length_exceeded"
    # `opencode run` finishes the task, and then reports the error that it got past.
    assert status == (1 if agent is OPENCODE else 0)


def test_agent_compacts_and_goes_on_after_a_reply_that_reaches_the_end_of_the_context(agent, workspace):
    reasoning = "".join(f" Step {step}." for step in range(7000))  # a loop would be closed early
    status, turns = outgrow(agent, workspace, 13, reasoning)
    assert (turns[3]["finish"], turns[3]["prompt_tokens"] + turns[3]["completion_tokens"]) == (
        "length",
        CONTEXT,
    )
    assert status == 0
