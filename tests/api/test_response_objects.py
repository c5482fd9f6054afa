"""What a response says of its request, the forms of its reasoning, and the schema of Open Responses."""

import json

import httpx
import openai
import pydantic
import pytest
from jsonschema import ValidationError
from openai.types.responses import ResponseStreamEvent

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder
from tests.api.open_responses import check, check_event, needs_schema
from tests.api.sse import data_events

HI = {"role": "user", "content": "Hi"}
ASK = {"model": "any", "input": [HI], "tools": [{"type": "function", "name": "read"}]}
THOUGHT = ' Plan "東京" 🙂.\n\nThen read.\n'
REPLY = (
    f'{THOUGHT}</think>Reading.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="line" string="false">4</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
STATED = {
    "instructions": "Be brief.",
    "temperature": 0.5,
    "top_p": 0.25,
    "presence_penalty": 0.5,
    "frequency_penalty": -1,
    "max_output_tokens": 500,
    "reasoning": {"effort": "medium", "summary": "detailed"},
    "metadata": {"run": "7"},
    "safety_identifier": "ann",
    "prompt_cache_key": "thread",
    "store": False,
}
READ = {"type": "function", "name": "read"}
CASES = {
    "nothing stated": {},
    "all stated": STATED,
    "nulls": dict.fromkeys([*STATED, "tools", "tool_choice", "text", "include", "previous_response_id"]),
    "no thinking": {"reasoning": {"effort": "none"}},
    "OpenAI's least effort": {"reasoning": {"effort": "minimal"}},
    "DeepSeek's most effort": {"reasoning": {"effort": "max"}},
    "cut in reasoning": {"max_output_tokens": 2, "reasoning": {"summary": "auto"}, "store": False},
    "cut in a call": {"max_output_tokens": 40},
    "named tool": {"tool_choice": READ},
    "allowed tools": {"tool_choice": {"type": "allowed_tools", "tools": [READ]}},
    "any JSON": {"text": {"format": {"type": "json_object"}}},
    "a schema": {"text": {"format": {"type": "json_schema", "schema": {"type": "object"}}}},
}


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    replies = tmp_path_factory.mktemp("objects") / "replies.jsonl"
    replies.write_text(json.dumps({"text": REPLY}))
    flags = ["--engine", "sim", "--sim-replies", replies, "--context-length", 2000]
    with (
        serve("--model", v4_folder(), *flags) as server,
        httpx.Client(base_url=f"{server.url}/v1", timeout=60) as client,
    ):
        yield client


def create(http, **fields):
    return http.post("/responses", json=ASK | fields).raise_for_status().json()


def events_of(http, headers=None, **fields):
    answer = http.post("/responses", json=ASK | {"stream": True} | fields, headers=headers)
    return list(data_events(answer.raise_for_status().iter_lines()))


@needs_schema
@pytest.mark.parametrize("fields", CASES.values(), ids=CASES)
def test_replies_and_events_fit_open_responses(http, fields):
    check(response := create(http, **fields))
    if response["store"]:
        check(http.get(f"/responses/{response['id']}").json())
    for event in events_of(http, **fields):
        check_event(event)
    with pytest.raises(ValidationError):
        check(response | {"temperature": None})


@needs_schema
def test_failure_and_the_answer_that_makes_codex_compact_fit_too(http):
    history = [HI, {"role": "assistant", "content": "Yes?"}, {"role": "user", "content": "word " * 3000}]
    codex = {"x-codex-turn-metadata": '{"request_kind":"turn"}'}
    compact, failed = events_of(http, codex, input=history), events_of(http, codex, max_output_tokens=40)
    assert (compact[-1]["response"]["end_turn"], failed[-1]["type"]) == (False, "response.failed")
    for event in compact + failed:
        check_event(event)
    assert http.get(f"/responses/{failed[-1]['response']['id']}").json() == failed[-1]["response"]


def test_response_repeats_what_was_stated_and_gives_the_values_used_for_the_rest(http):
    stated, silent = create(http, **STATED), create(http, truncation="auto")
    assert {name: stated[name] for name in STATED} == STATED
    assert silent["tools"] == [READ | {"description": None, "parameters": None, "strict": None}]
    assert (silent["temperature"], silent["top_p"], silent["truncation"]) == (1, 1, "disabled")
    assert silent["reasoning"] == {"effort": "high", "summary": None}
    assert silent["completed_at"] >= silent["created_at"]
    assert create(http, max_output_tokens=2)["completed_at"] is None


@pytest.mark.parametrize("form", ["content", "summary", "encrypted_content"])
def test_reasoning_survives_replay_in_any_one_of_its_forms(http, form):
    reasoning, *rest = create(http, store=False, reasoning={"summary": "auto"})["output"]
    replayed = {"type": "reasoning", "summary": [], form: reasoning[form]}
    assert (
        REPLY in http.post("/responses/render", json=ASK | {"input": [HI, replayed, *rest]}).json()["prompt"]
    )


@pytest.mark.parametrize("foreign", ["gAAAAABo", "forebay1.!", "forebay1./w==", "forebay1.é"])
def test_encrypted_content_that_cannot_be_read_leaves_the_summary(http, foreign):
    item = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "In short."}]}
    history = [HI, item | {"encrypted_content": foreign}, {"role": "assistant", "content": "Yes?"}, HI]
    assert (
        "In short.</think>" in http.post("/responses/render", json=ASK | {"input": history}).json()["prompt"]
    )


def test_stored_response_has_other_forms_of_reasoning_only_on_request(http):
    plain = create(http)["output"][0]
    assert plain["summary"] == [] and "encrypted_content" not in plain
    assert create(http, include=["reasoning.encrypted_content"])["output"][0]["encrypted_content"]


def test_summary_streams_beside_the_content(http):
    fields = {"reasoning": {"summary": "auto"}, "store": False}
    events = events_of(http, **fields)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    steps = [
        event["type"].removeprefix("response.reasoning_summary_")
        for event in events
        if "summary_index" in event
    ]
    assert list(dict.fromkeys(steps)) == ["part.added", "text.delta", "text.done", "part.done"]
    for kind in ("response.reasoning_text.delta", "response.reasoning_summary_text.delta"):
        assert "".join(event["delta"] for event in events if event["type"] == kind) == THOUGHT
    with (
        openai.OpenAI(base_url=str(http.base_url), api_key="none") as client,
        client.responses.stream(**ASK, **fields) as stream,
    ):
        assert stream.get_final_response().output[0].summary[0].text == THOUGHT


def test_codex_is_told_that_usage_counts_past_reasoning(http):
    codex = {"x-codex-turn-metadata": '{"request_kind":"turn"}'}
    assert (
        "x-reasoning-included" in http.post("/responses", json=ASK | {"stream": True}, headers=codex).headers
    )


def test_a_field_past_a_mebibyte_is_repeated_as_if_unstated(http):
    long = "a" * 2**20
    fields = {"tools": [READ | {"ignored": long}], "metadata": {"a": long}, "prompt_cache_key": long + "a"}
    response = create(http, **fields, safety_identifier="ann")
    assert [response[name] for name in (*fields, "safety_identifier")] == [[], {}, None, "ann"]
    assert response["output"][-1]["name"] == "read"
