import json

import httpx
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from loadtest.servers import scheduler, serve
from loadtest.v4_folder import v4_folder
from tests.api.sse import data_events

HI = [{"role": "user", "content": "Hi"}]
READ = {"type": "function", "name": "read", "parameters": {"type": "object"}, "strict": False}
TOOLS = [
    {"type": "namespace", "name": "files", "description": "", "tools": [READ]},
    {"type": "custom", "name": "patch"},
]
ASK = {"model": "gpt-any", "input": HI, "tools": TOOLS}
PATCH = '+if a < b:\n+    print("東京 🙂")\n' * 5
REPLY = (
    "Plan it.</think>Patching.\n\n<｜DSML｜tool_calls>\n"
    '<｜DSML｜invoke name="files__read">\n'
    '<｜DSML｜parameter name="line" string="false">4</｜DSML｜parameter>\n'
    '</｜DSML｜invoke>\n<｜DSML｜invoke name="patch">\n'
    f'<｜DSML｜parameter name="input" string="true">{PATCH}</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
LONG = {"role": "user", "content": "word " * 3000}
INSIDE_THE_PATCH = 90


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    replies = tmp_path_factory.mktemp("responses") / "replies.jsonl"
    replies.write_text(json.dumps({"text": REPLY}))
    flags = ["--engine", "sim", "--sim-replies", replies, "--sim-token-ms", 0.5, "--context-length", 2000]
    with serve("--model", v4_folder(), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def events_of(server, **fields):
    """The body has line breaks, which must not reach the events that repeat a part of it."""
    body = json.dumps(ASK | {"stream": True} | fields, indent=1).replace("\n", "\r\n")
    return list(data_events(httpx.post(f"{server.url}/v1/responses", content=body).iter_lines()))


def items(output):
    left_out = ("id", "call_id", "parsed_arguments", "content")
    return [
        {key: value for key, value in item.items() if key not in left_out}
        | {"texts": [part["text"] for part in item.get("content", ())]}
        for item in output
    ]


def test_reply_becomes_items_with_each_tool_in_its_own_shape(client, v4_reference):
    response = Response.model_validate(client.responses.create(**ASK).to_dict())
    reasoning, _, read, patch = response.output
    assert (reasoning.summary, reasoning.content[0].text, response.output_text) == (
        [],
        "Plan it.",
        "Patching.",
    )
    assert (read.type, read.namespace, read.name, read.arguments) == (
        "function_call",
        "files",
        "read",
        '{"line": 4}',
    )
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", PATCH)
    assert response.status == "completed"
    assert response.to_dict()["tools"] == TOOLS
    usage = response.usage
    assert usage.output_tokens == len(v4_reference.encode(REPLY).ids) + 1
    assert usage.output_tokens_details.reasoning_tokens == len(v4_reference.encode("Plan it.</think>").ids)
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens


def test_stream_helper_rebuilds_the_unstreamed_reply(client):
    client.responses.create(**ASK)  # so that both find the same prefix cached
    whole = client.responses.create(**ASK)
    with client.responses.stream(**ASK) as stream:
        rebuilt = stream.get_final_response()
    assert items(rebuilt.to_dict()["output"]) == items(whole.to_dict()["output"])
    assert rebuilt.usage == whole.usage
    assert whole.usage.input_tokens_details.cached_tokens > 0
    assert len({call.call_id for call in whole.output[2:] + rebuilt.output[2:]}) == 4


def test_events_come_in_order_and_their_deltas_add_up_to_the_items(server):
    events = events_of(server)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    kinds = [event["type"].removeprefix("response.") for event in events]

    def item(stem, *, has_content):
        steps = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *steps, "content_part.done"] if has_content else steps
        return ["output_item.added", *inner, "output_item.done"]

    assert [kind for kind, before in zip(kinds, [None, *kinds], strict=False) if kind != before] == [
        "created",
        "in_progress",
        *item("reasoning_text", has_content=True),
        *item("output_text", has_content=True),
        *item("function_call_arguments", has_content=False),
        *item("custom_tool_call_input", has_content=False),
        "completed",
    ]
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert done == events[-1]["response"]["output"]
    texts = [
        "".join(event.get("delta", "") for event in events if event.get("item_id") == each["id"])
        for each in done
    ]
    assert texts == ["Plan it.", "Patching.", '{"line": 4}', PATCH]
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)


@pytest.mark.parametrize(("limit", "last"), [(2, "reasoning"), (INSIDE_THE_PATCH, "custom_tool_call")])
def test_reply_cut_off_by_the_limit_is_incomplete_streamed_or_not(server, client, limit, last):
    events = events_of(server, max_output_tokens=limit)
    whole = client.responses.create(**ASK, max_output_tokens=limit).to_dict()
    assert events[-1]["type"] == "response.incomplete"
    assert items(events[-1]["response"]["output"]) == items(whole["output"])
    assert whole["incomplete_details"] == {"reason": "max_output_tokens"}
    assert (whole["output"][-1]["type"], whole["output"][-1]["status"]) == (last, "incomplete")
    done = [event["item"]["type"] for event in events if event["type"] == "response.output_item.done"]
    assert "custom_tool_call" not in done, "Codex would run half a patch"


def test_replayed_output_extends_the_prompt_by_the_ids_that_were_generated(client, v4_reference):
    def ids(history):
        return client.post("/responses/render", body=ASK | {"input": history}, cast_to=object)["token_ids"]

    output = client.responses.create(**ASK).to_dict()["output"]
    results = [
        {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "ok"} for call in output[2:]
    ]
    known = ids("Hi") + v4_reference.encode(REPLY).ids
    assert ids(HI + output + results)[: len(known)] == known


def overflow(server, history, metadata):
    headers = {"x-codex-turn-metadata": metadata} if metadata else {}
    return httpx.post(
        f"{server.url}/v1/responses", json=ASK | {"input": history, "stream": True}, headers=headers
    )


def test_codex_past_the_context_gets_the_answer_that_makes_it_compact(server):
    answer = overflow(
        server, [*HI, {"role": "assistant", "content": "Yes?"}, LONG], '{"request_kind":"turn"}'
    )
    *_, last = data_events(answer.iter_lines())
    response = last["response"]
    assert (last["type"], response["output"], response["end_turn"]) == ("response.completed", [], False)
    assert response["usage"]["total_tokens"] > 1_048_576


@pytest.mark.parametrize(
    ("has_replies", "metadata"),
    [(True, None), (True, "{"), (True, '{"request_kind":"compaction"}'), (False, '{"request_kind":"turn"}')],
)
def test_any_other_overflow_is_a_400(server, has_replies, metadata):
    history = [*HI, {"role": "assistant", "content": "Yes?"}, LONG] if has_replies else [LONG]
    answer = overflow(server, history, metadata)
    assert (answer.status_code, answer.json()["error"]["code"]) == (400, "context_length_exceeded")


def padded(server, prompt_tokens, *, has_replies=True):
    """A history whose prompt has exactly this many tokens."""

    def history(words):
        before = [*HI, {"role": "assistant", "content": "Yes?"}] if has_replies else []
        return [*before, {"role": "user", "content": "word" + " word" * words}]

    rendered = httpx.post(f"{server.url}/v1/responses/render", json={"input": history(0)})
    return history(prompt_tokens - len(rendered.json()["token_ids"]))


def as_codex(server, kind, history, **fields):
    headers = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})} if kind else {}
    body = {"input": history, "stream": True, **fields}
    return httpx.post(f"{server.url}/v1/responses", json=body, headers=headers)


def test_codex_compacts_when_the_end_of_the_context_cuts_a_reply(server):
    *_, last = data_events(as_codex(server, "turn", padded(server, 1998)).iter_lines())
    response = last["response"]
    assert (last["type"], response["end_turn"]) == ("response.completed", False)
    assert response["usage"]["output_tokens"] == 2
    assert response["usage"]["total_tokens"] > 1_048_576


@pytest.mark.parametrize(
    ("kind", "prompt_tokens", "has_replies", "fields"),
    [
        (None, 1998, True, {}),
        ("turn", 1998, False, {}),
        ("turn", 1900, True, {"max_output_tokens": 2}),
        ("turn", 990, True, {"ignore_eos": True}),
    ],
    ids=["another client", "nothing to compact", "its own limit", "a runaway reply"],
)
def test_any_other_cut_reply_is_incomplete(server, kind, prompt_tokens, has_replies, fields):
    history = padded(server, prompt_tokens, has_replies=has_replies)
    *_, last = data_events(as_codex(server, kind, history, **fields).iter_lines())
    assert last["type"] == "response.incomplete"


def test_codex_must_leave_room_for_its_summary(server):
    assert as_codex(server, "compaction", padded(server, 1750)).status_code == 200
    refusal = as_codex(server, "compaction", padded(server, 1751))
    assert refusal.json()["error"]["message"] == "prompt is too long: 1751 tokens > 1750 maximum"
    assert as_codex(server, "turn", padded(server, 1751)).status_code == 200


def test_silent_stream_sends_events_and_a_lost_scheduler_is_an_error_that_is_retried():
    model = ["--model", v4_folder()]
    with (
        scheduler(*model, "--engine", "sim", "--sim-prefill-tokens-per-s", 1) as engine,
        serve(*model, "--scheduler", engine.address, "--stream-keep-alive-s", 0.1) as gateway,
        httpx.stream(
            "POST", f"{gateway.url}/v1/responses", json=ASK | {"stream": True}, timeout=60
        ) as response,
    ):
        events = data_events(response.iter_lines())
        assert [next(events)["type"] for _ in range(4)] == ["response.created", *["response.in_progress"] * 3]
        engine.process.kill()
        *_, last = events
        assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")
