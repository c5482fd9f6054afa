import json

import anthropic
import httpx
import pytest

from loadtest.servers import scheduler, serve
from loadtest.v4_folder import v4_folder
from tests.api.sse import data_events

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"name": "write", "input_schema": {"type": "object"}}]
ASK = {
    "thinking": {"type": "adaptive"},
    "model": "claude-any",
    "max_tokens": 4000,
    "messages": HI,
    "tools": TOOLS,
}
FILE = 'if a < b:\n    print("東京 🙂")\n' * 5
REPLY = (
    "Plan it.</think>Writing now.\n\n<｜DSML｜tool_calls>\n"
    '<｜DSML｜invoke name="write">\n<｜DSML｜parameter name="text" string="true">'
    f"{FILE}</｜DSML｜parameter>\n"
    '<｜DSML｜parameter name="mode" string="false">420</｜DSML｜parameter>\n</｜DSML｜invoke>\n'
    '<｜DSML｜invoke name="write">\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    replies = tmp_path_factory.mktemp("messages") / "replies.jsonl"
    replies.write_text(json.dumps({"text": REPLY}))
    flags = ["--engine", "sim", "--sim-replies", replies, "--sim-token-ms", 0.5, "--context-length", 2000]
    with serve("--model", v4_folder(), *flags, "--api-key", "secret") as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="secret", max_retries=0) as client:
        yield client


def rebuilt(client, **fields):
    with client.messages.stream(**ASK | fields) as stream:
        return stream.get_final_message()


def blocks(message):
    return [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]


def rendered_ids(client, **fields):
    return client.post("/v1/messages/render", body=ASK | fields, cast_to=object)["token_ids"]


def test_reply_is_split_into_thinking_text_and_tool_use(client, v4_reference):
    message = client.messages.create(**ASK)
    anthropic.types.Message.model_validate(message.to_dict())
    assert blocks(message) == [
        {"type": "thinking", "thinking": "Plan it.", "signature": "forebay"},
        {"type": "text", "text": "Writing now."},
        {"type": "tool_use", "name": "write", "input": {"text": FILE, "mode": 420}},
        {"type": "tool_use", "name": "write", "input": {}},
    ]
    assert message.stop_reason == "tool_use"
    assert message.usage.output_tokens == len(v4_reference.encode(REPLY).ids) + 1


@pytest.mark.parametrize(
    ("fields", "ending"),
    [
        ({}, ("tool_use", None)),
        ({"tools": []}, ("end_turn", None)),
        ({"max_tokens": 2}, ("max_tokens", None)),
        ({"stop_sequences": [" now"]}, ("stop_sequence", " now")),
    ],
)
def test_stream_helper_rebuilds_the_unstreamed_reply(client, fields, ending):
    client.messages.create(**ASK | fields)  # so that both find the same prefix cached
    whole, streamed = client.messages.create(**ASK | fields), rebuilt(client, **fields)
    assert blocks(streamed) == blocks(whole)
    assert streamed.usage.to_dict() == whole.usage.to_dict()
    assert (
        (streamed.stop_reason, streamed.stop_sequence) == (whole.stop_reason, whole.stop_sequence) == ending
    )
    ids = [block.id for block in whole.content + streamed.content if block.type == "tool_use"]
    assert len(set(ids)) == len(ids)


def test_blocks_stream_one_after_another(client):
    events = list(client.messages.create(**ASK, stream=True))
    steps = [(event.type, getattr(event, "index", None)) for event in events]
    collapsed = [step for step, before in zip(steps, [None, *steps], strict=False) if step != before]
    each_block = [
        (f"content_block_{step}", index) for index in range(4) for step in ("start", "delta", "stop")
    ]
    assert collapsed == [
        ("message_start", None),
        *each_block,
        ("message_delta", None),
        ("message_stop", None),
    ]
    assert events[0].message.stop_reason is None


def test_call_cut_off_by_the_limit_is_no_tool_use(client):
    message = client.messages.create(**ASK | {"max_tokens": 50})
    assert ([block.type for block in message.content], message.stop_reason) == (
        ["thinking", "text"],
        "max_tokens",
    )
    assert rebuilt(client, max_tokens=50).stop_reason == "max_tokens"


def test_replayed_reply_extends_the_prompt_by_the_ids_that_were_generated(client, v4_reference):
    content = [block.model_dump(exclude_none=True) for block in rebuilt(client).content]
    results = [{"type": "tool_result", "tool_use_id": block["id"], "content": "ok"} for block in content[2:]]
    history = [*HI, {"role": "assistant", "content": content}, {"role": "user", "content": results}]
    known = rendered_ids(client) + v4_reference.encode(REPLY).ids
    assert rendered_ids(client, messages=history)[: len(known)] == known


def test_input_tokens_leave_out_cache_reads_and_add_up_to_the_count(client):
    fields = {"system": "Be careful. " * 100}
    cold, warm = (client.messages.create(**ASK | fields).usage for _ in range(2))
    count = client.messages.count_tokens(
        model="m", messages=HI, tools=TOOLS, thinking=ASK["thinking"], **fields
    ).input_tokens
    assert count == len(rendered_ids(client, **fields))
    assert warm.cache_read_input_tokens > cold.cache_read_input_tokens
    assert {usage.input_tokens + usage.cache_read_input_tokens for usage in (cold, warm)} == {count}


def test_overlong_prompt_can_be_counted_and_is_refused_in_the_words_that_make_an_agent_compact(client):
    messages = [{"role": "user", "content": "word " * 3000}]
    count = client.messages.count_tokens(
        model="m", messages=messages, tools=TOOLS, thinking=ASK["thinking"]
    ).input_tokens
    with pytest.raises(anthropic.BadRequestError) as refusal:
        rebuilt(client, messages=messages)
    assert refusal.value.body["error"]["message"] == f"prompt is too long: {count} tokens > 1999 maximum"


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/messages/count_tokens", "/v1/messages/render"])
@pytest.mark.parametrize(
    ("key", "status", "kind"),
    [("wrong", 401, "authentication_error"), ("secret", 400, "invalid_request_error")],
)
def test_errors_have_anthropics_shape(server, path, key, status, kind):
    response = httpx.post(f"{server.url}{path}?beta=true", json={"messages": 1}, headers={"x-api-key": key})
    assert (response.status_code, response.json()["type"], response.json()["error"]["type"]) == (
        status,
        "error",
        kind,
    )


def test_silent_stream_pings_and_a_lost_scheduler_is_an_error_that_is_retried():
    model = ["--model", v4_folder()]
    with (
        scheduler(*model, "--engine", "sim", "--sim-prefill-tokens-per-s", 1) as engine,
        serve(*model, "--scheduler", engine.address, "--stream-keep-alive-s", 0.1) as gateway,
        httpx.stream(
            "POST", f"{gateway.url}/v1/messages", json=ASK | {"stream": True}, timeout=60
        ) as response,
    ):
        events = data_events(response.iter_lines())
        assert [next(events)["type"] for _ in range(3)] == ["message_start", "ping", "ping"]
        engine.process.kill()
        *_, last = events
        assert (last["type"], last["error"]["type"]) == ("error", "overloaded_error")
        refusal = httpx.post(f"{gateway.url}/v1/messages", json=ASK)
        assert (refusal.status_code, refusal.json()["error"]["type"]) == (503, "overloaded_error")
