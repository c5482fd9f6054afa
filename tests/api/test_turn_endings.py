"""Every turn ends with text, a whole call or an error that is retried, streamed or whole, on each API."""

import json
from contextlib import contextmanager
from typing import NamedTuple

import anthropic
import httpx
import openai
import pytest

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
HALF_A_CALL = (
    'Plan.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n'
    f'<｜DSML｜parameter name="text" string="true">{" word" * 60}'
)
LOOP = " Wait, let me check the second file once more." * 600
APIS = ["chat", "messages", "responses"]
every_form = pytest.mark.parametrize(
    ("api", "stream"), [(api, each) for api in APIS for each in (False, True)]
)


class Turn(NamedTuple):
    reasoning: str
    text: str
    ending: str
    output_tokens: int


def chat(url, stream, **fields):
    create = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).chat.completions
    ask = {"model": "m", "messages": HI, "tools": TOOLS, **fields}
    if stream:
        chunks = list(create.create(**ask, stream=True, stream_options={"include_usage": True}))
        choices, usage = [chunk.choices[0] for chunk in chunks[:-1]], chunks[-1].usage
        parts = [choice.delta.to_dict() for choice in choices]
    else:
        reply = create.create(**ask)
        choices, usage, parts = reply.choices, reply.usage, [reply.choices[0].message.to_dict()]
    (ending,) = [choice.finish_reason for choice in choices if choice.finish_reason]
    reasoning, text = (
        "".join(each.get(key) or "" for each in parts) for key in ("reasoning_content", "content")
    )
    return Turn(reasoning, text, ending, usage.completion_tokens)


def messages(url, stream):
    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0).messages
    tools = [{"name": "write", "input_schema": SCHEMA}]
    ask = {"model": "m", "messages": HI, "tools": tools, "max_tokens": 9000, "thinking": {"type": "adaptive"}}
    if stream:
        with client.stream(**ask) as events:
            reply = events.get_final_message()
    else:
        reply = client.create(**ask)
    reasoning, text = (
        "".join(getattr(each, key, "") for each in reply.content) for key in ("thinking", "text")
    )
    return Turn(reasoning, text, reply.stop_reason, reply.usage.output_tokens)


def responses(url, stream):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0).responses
    tools = [{"type": "function", "name": "write", "parameters": SCHEMA}]
    reply = client.create(model="m", input="Hi", tools=tools, stream=stream)
    if stream:
        reply = list(reply)[-1].response
    if reply.status == "failed":
        raise openai.APIError(
            reply.error.message, httpx.Request("POST", url), body={"code": reply.error.code}
        )
    reasoning = "".join(item.content[0].text for item in reply.output if item.type == "reasoning")
    return Turn(reasoning, reply.output_text, reply.status, reply.usage.output_tokens)


ASK = {"chat": chat, "messages": messages, "responses": responses}
SUCCESS = {"chat": "stop", "messages": "end_turn", "responses": "completed"}


class Script:
    """A server whose replies come in turn, and a way to make a named one the next."""

    def __init__(self, server, names):
        self.server, self.url, self._names, self._next = server, server.url, names, 0

    def cue(self, name, replies=1):
        skipped = (self._names.index(name) - self._next) % len(self._names)
        if skipped:
            self.post("/v1/completions", prompt="x", max_tokens=1, n=skipped).raise_for_status()
        self._next = self._names.index(name) + replies
        return self.url

    def post(self, path="/v1/chat/completions", headers=None, **body):
        return httpx.post(self.url + path, json=body, headers=headers, timeout=60, verify=False)

    def chat(self, name, **fields):
        """The answer's body, and the repairs in its log line."""
        self.cue(name, fields.get("n", 1))
        answer = self.post(**{"messages": HI, "tools": TOOLS, **fields})
        return answer.json(), self.server.record(answer.headers["x-request-id"]).get("repairs", {})


@contextmanager
def scripted(folder, replies, *flags):
    path = folder / "replies.jsonl"
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in replies.values()))
    with serve("--model", v4_folder(), "--engine", "sim", "--sim-replies", path, *flags) as server:
        yield Script(server, list(replies))


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    replies = {
        "ends in reasoning": "First plan",
        "first continued": "First plan</think>Done.",
        "ends after reasoning": "Second plan</think>",
        "second continued": "Second plan</think>Done.",
        "stays empty": "Third plan",
        "third continued": "Third plan</think>\n",
        "half a call": HALF_A_CALL,
        "whole": "Plan.</think>Done.",
        "loop": f"{LOOP}</think>Done.",
        "loop in the answer": f"Short.</think>{LOOP}",
        "nothing": "",
    }
    with scripted(tmp_path_factory.mktemp("turns"), replies, "--context-length", 16384) as script:
        yield script


@every_form
@pytest.mark.parametrize(
    ("name", "reasoning"), [("ends in reasoning", "First plan"), ("ends after reasoning", "Second plan")]
)
def test_empty_turn_is_continued_as_one_reply(script, v4_reference, api, stream, name, reasoning):
    tokens = len(v4_reference.encode(f"{reasoning}</think>Done.").ids) + 1
    assert ASK[api](script.cue(name), stream) == (reasoning, "Done.", SUCCESS[api], tokens)


@every_form
@pytest.mark.parametrize(
    ("name", "cause"), [("stays empty", "no text"), ("half a call", "middle of a tool call")]
)
def test_turn_with_nothing_to_act_on_is_an_error_that_agents_retry(script, api, stream, name, cause):
    with pytest.raises((openai.APIError, anthropic.APIError), match=cause) as raised:
        ASK[api](script.cue(name), stream)
    if not stream:
        assert (raised.value.status_code, raised.value.response.headers["retry-after"]) == (503, "1")
    elif api == "messages":
        assert raised.value.body["error"]["type"] == "overloaded_error"
    else:
        assert raised.value.body["code"] == "server_error"


@every_form
def test_reasoning_that_loops_is_closed_and_the_answer_follows(script, v4_reference, api, stream):
    kept = v4_reference.decode(v4_reference.encode(LOOP).ids[:3072])
    assert ASK[api](script.cue("loop"), stream) == (kept, "Done.", SUCCESS[api], 3072 + 4)


def test_repetition_is_left_alone_in_an_answer_and_under_ignore_eos(script):
    body, repairs = script.chat("loop in the answer")
    assert (body["choices"][0]["message"]["content"], repairs) == (LOOP, {})
    body, repairs = script.chat("loop", ignore_eos=True, max_tokens=5000)
    assert (body["usage"]["completion_tokens_details"]["reasoning_tokens"], repairs) == (5000, {})


def test_logprobs_have_one_entry_for_each_token_of_a_continued_reply(script):
    body, _ = script.chat("ends in reasoning", logprobs=True, top_logprobs=2)
    entries = body["choices"][0]["logprobs"]["content"]
    assert [each["token"] for each in entries] == ["First", " plan", "</think>", "Done", "."]
    assert [each["logprob"] == 0 for each in entries] == [False, False, True, False, False]


@pytest.mark.parametrize(("limit", "text"), [(3, ""), (4, "Done"), (5, "Done.")])
def test_continued_reply_keeps_to_max_tokens(script, limit, text):
    assert chat(script.cue("ends in reasoning"), False, max_tokens=limit) == (
        "First plan",
        text,
        "length",
        limit,
    )


def test_reply_that_the_client_ends_may_be_empty(script, v4_reference):
    stop_id = v4_reference.token_to_id("</think>")
    said = {"role": "assistant", "content": "That is all.", "prefix": True}
    for name, fields in [
        ("whole", {"stop": "Done"}),
        ("whole", {"stop_token_ids": [stop_id]}),
        ("nothing", {"messages": [*HI, said]}),
    ]:
        body, repairs = script.chat(name, **fields)
        (choice,) = body["choices"]
        assert (choice["message"]["content"], choice["finish_reason"], repairs) == ("", "stop", {})
    script.cue("nothing")
    assert script.post("/v1/completions", prompt="x").json()["choices"][0]["text"] == ""


def test_one_bad_choice_does_not_fail_the_others(script):
    body, _ = script.chat("half a call", n=2)
    assert [choice["finish_reason"] for choice in body["choices"]] == ["length", "stop"]


def test_call_cut_by_the_limit_is_never_handed_over(script):
    def stream(path, headers=None, **body):
        script.cue("half a call")
        lines = script.post(path, headers, stream=True, **body).text.split("\n")
        return [json.loads(line[6:]) for line in lines if line.startswith("data: ")]

    tools = [{"name": "write", "input_schema": SCHEMA}]
    events = stream("/v1/messages", messages=HI, tools=tools, max_tokens=50, thinking={"type": "adaptive"})
    started = [each["content_block"]["type"] for each in events if each["type"] == "content_block_start"]
    stopped = [started[each["index"]] for each in events if each["type"] == "content_block_stop"]
    assert (started, stopped) == (["thinking", "tool_use"], ["thinking"])
    assert events[-2]["delta"]["stop_reason"] == "max_tokens"

    ask = {"input": "Hi", "tools": [{"type": "function", "name": "write"}], "max_output_tokens": 50}
    assert stream("/v1/responses", **ask)[-1]["type"] == "response.incomplete"
    last = stream("/v1/responses", {"x-codex-turn-metadata": '{"request_kind": "turn"}'}, **ask)[-1]
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "server_error")


@pytest.mark.parametrize(
    ("name", "repairs"),
    [
        ("ends in reasoning", {"empty_turn": 1}),
        ("stays empty", {"empty_turn": 1, "empty_reply": 1}),
        ("half a call", {"unfinished_call": 1}),
        ("loop", {"reasoning_loop": 1}),
    ],
)
def test_each_kind_is_counted_and_logged(script, name, repairs):
    def counts():
        return {kind: script.server.metric("forebay_reply_repairs_total", kind=kind) for kind in repairs}

    before = counts()
    assert script.chat(name)[1] == repairs
    assert counts() == {kind: count + 1 for kind, count in before.items()}


def test_unfinished_call_counts_as_malformed_unless_the_limit_cut_it(script):
    def malformed_calls(**limit):
        script.cue("half a call")
        answer = script.post(messages=HI, tools=TOOLS, **limit)
        return script.server.record(answer.headers["x-request-id"]).get("malformed_calls", 0)

    assert (malformed_calls(), malformed_calls(max_tokens=50)) == (1, 0)


def test_default_budget_closes_reasoning_unless_the_client_states_its_own(tmp_path):
    flags = ["--default-thinking-budget", 5, "--close-reasoning-loops", "false"]
    with scripted(tmp_path, {"loop": f"{LOOP}</think>Done."}, *flags) as script:
        assert chat(script.url, True) == (" Wait, let me check", "Done.", "stop", 9)
        assert script.chat("loop")[1] == {"thinking_budget": 1}
        assert chat(script.url, True, extra_body={"thinking_budget": -1})[:2] == (LOOP, "Done.")
