"""A reply that comes back with other ids than the model wrote is reported."""

import json

import openai
import pytest

from loadtest.servers import serve, wait_until
from loadtest.v4_folder import v4_folder

PARAMETERS = {"type": "object", "properties": {"lines": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]


def call(lines):
    return (
        'Look first.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
        f'<｜DSML｜parameter name="lines" string="false">{lines}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Of each conversation's three replies, the second is the one that a prompt would spell otherwise."""
    replies = tmp_path_factory.mktemp("sim") / "replies.jsonl"
    replies.write_text("\n".join(json.dumps({"text": call(each)}) for each in ("[1, 2]", "[1,2]", "[1, 2]")))
    with serve("--model", v4_folder(), "--engine", "sim", "--sim-replies", replies) as server:
        yield server


def converse(server, task, replay):
    """The log lines of three turns. `replay` gives the messages that follow a reply."""
    messages, records = [{"role": "user", "content": f"{task} " * 2000}], []
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        for _ in range(3):
            reply = client.chat.completions.create(
                model="any", messages=messages, tools=TOOLS, reasoning_effort="high"
            )
            records.append(server.record(reply._request_id))
            messages += replay(reply.choices[0].message.to_dict())
    return records


def with_result(message):
    return [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "done"}]


def test_only_the_respelled_end_of_a_reply_is_reported(server, v4_reference):
    before = server.metric("forebay_changed_reply_tokens_total")
    records = converse(server, "faithful", with_result)
    lost = len(v4_reference.encode("2]" + call("[1,2]").partition("[1,2]")[2], add_special_tokens=False).ids)
    assert [each.get("changed_reply_tokens") for each in records] == [None, None, lost]
    assert not any("divergence" in each for each in records)
    wait_until(lambda: server.metric("forebay_changed_reply_tokens_total") == before + lost)


def test_a_reply_without_its_reasoning_is_lost_whole(server):
    records = converse(server, "forgetful", lambda message: with_result(message | {"reasoning_content": ""}))
    assert records[1]["changed_reply_tokens"] == records[0]["completion_tokens"] - 1


def test_a_turn_that_is_asked_again_has_changed_nothing(server):
    assert not any("changed_reply_tokens" in each for each in converse(server, "again", lambda _: []))
