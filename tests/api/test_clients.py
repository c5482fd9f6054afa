"""What other clients need: DeepSeek's own paths and fields, tools among the items, and web origins."""

import json
import sys

import anthropic
import httpx
import openai
import pytest
from tokenizers import Tokenizer

from gateway.api.fill_in_middle import fill_in_middle
from gateway.errors import InvalidRequest
from gateway.http.origins import allowing_origins, read_origin
from loadtest.servers import scheduler, serve
from loadtest.v4_folder import v4_folder
from scheduler_bridge.errors import StartupError
from tests.bridge.rig import Rig

HI = [{"role": "user", "content": "Hi"}]
PAGE = "https://chat.example.com"
SEARCH = {"type": "tool_search", "execution": "client", "parameters": {"type": "object"}}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web_search"}
REPLY = (
    'Look.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="tool_search">\n'
    '<｜DSML｜parameter name="query" string="true">tickets</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    replies = tmp_path_factory.mktemp("clients") / "replies.jsonl"
    replies.write_text(json.dumps({"text": REPLY}))
    flags = ["--engine", "sim", "--sim-replies", replies, "--request-log", "prompts", "--api-key", "secret"]
    with serve("--model", v4_folder(), *flags, "--allow-origin", "HTTPS://Chat.Example.com:443/") as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, headers={"x-api-key": "secret"}, timeout=120) as client:
        yield client


def openai_at(server, base="/v1"):
    return openai.OpenAI(base_url=server.url + base, api_key="secret", max_retries=0)


@pytest.mark.parametrize("base", ["", "/v1", "/beta", "/beta/v1"])
def test_openai_client_works_at_each_of_deepseeks_base_urls(server, base):
    with openai_at(server, base) as client:
        (listed,) = client.models.list()
        assert client.models.retrieve("deepseek-chat") == listed
        raw = client.chat.completions.with_raw_response.create(model="deepseek-chat", messages=HI)
        assert raw.parse().choices[0].message.reasoning_content == "Look."
        assert server.record(raw.headers["x-request-id"])["route"] == "/v1/chat/completions"
        assert client.get("/user/balance", cast_to=object)["is_available"]
        assert client.responses.create(model="m", input="Hi").status == "completed"


def test_anthropic_client_works_under_its_own_base_url(server):
    with anthropic.Anthropic(base_url=f"{server.url}/anthropic", api_key="secret") as client:
        usage = client.messages.create(model="m", messages=HI, max_tokens=1).usage
        count = client.messages.count_tokens(model="m", messages=HI).input_tokens
        assert count == usage.input_tokens + usage.cache_read_input_tokens
        assert client.models.list().data[0].max_input_tokens == 2**20


@pytest.mark.parametrize("path", ["/v1/v1/models", "/betamodels", "/beta/metrics", "/anthropic"])
def test_other_paths_are_still_unknown(http, path):
    assert http.get(path).status_code == 404


def test_unknown_route_is_named_and_the_base_url_is_blamed_only_if_it_is_wrong(server):
    with openai_at(server) as client, pytest.raises(openai.NotFoundError) as refusal:
        client.responses.input_items.list("resp_1")
    assert refusal.value.body["message"] == "no such route: '/v1/responses/resp_1/input_items'"
    with (
        anthropic.Anthropic(base_url=f"{server.url}/v1", api_key="secret") as client,
        pytest.raises(anthropic.NotFoundError, match="leave /v1 off"),
    ):
        client.messages.create(model="m", messages=HI, max_tokens=1)


def test_usage_has_deepseeks_names_for_the_cache(http):
    body = {"messages": [{"role": "user", "content": "Count the cache. " * 300}], "max_tokens": 1}
    _, usage = (http.post("/chat/completions", json=body).json()["usage"] for _ in range(2))
    assert usage["prompt_cache_hit_tokens"] == usage["prompt_tokens_details"]["cached_tokens"] > 0
    assert usage["prompt_cache_hit_tokens"] + usage["prompt_cache_miss_tokens"] == usage["prompt_tokens"]


def test_suffix_makes_a_fill_in_the_middle_prompt_whose_code_stays_text(server, v4_reference):
    prefix, suffix = "def f(a):\n", "    return '<｜fim▁end｜>'"
    with openai_at(server, "/beta") as client:
        raw = client.completions.with_raw_response.create(model="m", prompt=prefix, suffix=suffix)
    record = server.record(raw.headers["x-request-id"])
    assert (
        record["prompt"]
        == f"<｜begin▁of▁sentence｜><｜fim▁begin｜>{prefix}<｜fim▁hole｜>{suffix}<｜fim▁end｜>"
    )
    plain = Tokenizer.from_str(json.dumps(json.loads(v4_reference.to_str()) | {"added_tokens": []}))
    assert record["prompt_tokens"] == 4 + len(plain.encode(prefix)) + len(plain.encode(suffix))


@pytest.mark.parametrize("fields", [{"prompt": [1, 2]}, {"prompt": "a", "echo": True}])
def test_suffix_needs_a_prompt_of_text_and_no_echo(http, fields):
    response = http.post("/v1/completions", json={"suffix": "b", **fields})
    assert (response.status_code, response.json()["error"]["message"][:7]) == (400, "suffix:")


def test_fill_in_the_middle_follows_the_tokenizer():
    qwen = {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}
    assert fill_in_middle(qwen, "a", "b").text() == "<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>"
    with pytest.raises(InvalidRequest, match="no fill-in-the-middle tokens"):
        fill_in_middle(set(), "a", "b")


def test_tokenize_takes_the_messages_of_a_chat(http):
    for messages in (HI, HI * 20_000):
        rendered = http.post("/v1/chat/completions/render", json={"messages": messages}).json()
        assert http.post("/tokenize", json={"messages": messages}).json()["tokens"] == rendered["token_ids"]
    for body in ({"messages": HI, "prompt": "Hi"}, {}):
        assert "either `prompt` or `messages`" in http.post("/tokenize", json=body).json()["error"]["message"]


@pytest.mark.parametrize(("kind", "has_call"), [("turn", True), ("compaction", False)])
def test_codexs_request_to_compact_may_not_write_a_call(http, kind, has_call):
    headers = {"x-codex-turn-metadata": json.dumps({"request_kind": kind})}
    answer = http.post("/v1/responses", json={"input": HI, "tools": [SEARCH]}, headers=headers)
    assert (answer.json()["output"][-1]["type"] == "tool_search_call") == has_call
    assert "DSML" not in answer.text


def test_counts_equal_what_a_reply_is_charged(server):
    with openai_at(server) as client:
        ask = {"model": "m", "input": HI, "tools": [SEARCH]}
        assert (
            client.responses.input_tokens.count(**ask).input_tokens
            == client.responses.create(**ask).usage.input_tokens
        )


def test_tool_search_comes_back_as_its_own_item_and_replays_as_it_was_written(server, http):
    items = [{"type": "additional_tools", "role": "developer", "tools": [SEARCH]}, *HI]
    with openai_at(server) as client:
        whole = client.responses.create(model="m", input=items)
        with client.responses.stream(model="m", input=items) as stream:
            streamed = stream.get_final_response()
    for call in (whole.output[-1], streamed.output[-1]):
        assert (call.type, call.execution, call.arguments) == (
            "tool_search_call",
            "client",
            {"query": "tickets"},
        )
    replayed = [*items, *(each.to_dict() for each in whole.output)]
    before, after = (
        http.post("/v1/responses/render", json={"input": each}).json() for each in (items, replayed)
    )
    assert after["prompt"].startswith(before["prompt"] + REPLY)


def test_unknown_type_is_named_in_the_log_and_never_in_the_metrics(server, http):
    # Tools this long are decoded once, and then found by their bytes.
    tools = [{"type": "function", "name": "f", "description": "long " * 2000}, {"type": "teleport"}]
    for _ in range(2):
        response = http.post("/v1/responses", json={"input": [*HI, {"type": "hologram"}], "tools": tools})
        assert server.record(response.headers["x-request-id"])["unknown_types"] == ["teleport", "hologram"]
    assert server.metric("forebay_unknown_types_total", "secret", route="/v1/responses") == 4
    assert "hologram" not in http.get("/metrics").text


def test_web_search_is_told_that_it_is_unavailable(server):
    ask = {"model": "m", "messages": HI, "max_tokens": 9, "tools": [WEB_SEARCH]}
    of_claude_code = ask | {"system": "x-anthropic-billing-header: cch=1;"}
    with anthropic.Anthropic(base_url=server.url, api_key="secret") as client:
        with client.messages.stream(**of_claude_code) as stream:
            streamed = stream.get_final_message()
        forced = client.messages.create(**ask, tool_choice={"type": "tool", "name": "web_search"})
        offered = client.messages.create(**ask)
    for call, result, advice in (streamed.content, forced.content):
        assert (result.tool_use_id, result.content.error_code) == (call.id, "unavailable")
        assert "unavailable" in advice.text
    assert offered.content[0].text.startswith("Look.")


def test_named_origin_may_call_with_a_key(server, http):
    asking = {
        "access-control-request-method": "POST",
        "access-control-request-headers": "x-api-key, x-stainless-os",
    }
    url = f"{server.url}/v1/chat/completions"
    allowed, other = (
        httpx.options(url, headers=asking | {"origin": each}) for each in (PAGE, f"{PAGE}.evil.test")
    )
    assert (allowed.status_code, allowed.headers["access-control-allow-origin"]) == (200, PAGE)
    assert other.is_error and "access-control-allow-origin" not in other.headers

    streamed = http.post(url, json={"messages": HI, "stream": True}, headers={"origin": PAGE})
    keyless = httpx.post(url, json={"messages": HI}, headers={"origin": PAGE})
    assert streamed.text.endswith("[DONE]\n\n") and keyless.status_code == 401
    assert {each.headers["access-control-allow-origin"] for each in (streamed, keyless)} == {PAGE}
    assert "access-control-allow-origin" not in http.get("/v1/models", headers={"origin": "null"}).headers


@pytest.mark.parametrize(
    "typed", ["chat.example.com", "https://example.com/chat", "null", "https://*.example.com"]
)
def test_what_is_no_origin_stops_the_start(typed):
    with pytest.raises(StartupError, match="is not an origin"):
        read_origin(typed)


def test_origins_need_keys():
    with pytest.raises(StartupError, match="needs --api-key"):
        allowing_origins(None, (PAGE,), has_keys=False)


def test_request_to_compact_runs_without_its_ban_where_the_engine_refuses_biases(tmp_path):
    model, headers = ["--model", v4_folder()], {"x-codex-turn-metadata": '{"request_kind": "compaction"}'}
    with Rig(tmp_path) as rig:
        odd = rig.python(sys.executable, "-m", "tests.bridge.odd_engine")
        engine = rig.enter_context(scheduler(*model, "--engine", "sim", python=odd))
        server = rig.enter_context(serve(*model, "--scheduler", engine.address))
        url, body = f"{server.url}/v1/responses", {"input": "Hi", "max_output_tokens": 3}
        answer = httpx.post(url, json=body, headers=headers, timeout=60)
        assert answer.json()["usage"]["output_tokens"] == 3
        assert "repairs" not in server.record(answer.headers["x-request-id"])
        assert httpx.post(url, json=body | {"logit_bias": {"5": -100}}, timeout=60).status_code == 400
