"""Stored responses, through a gateway's socket."""

import json
import sqlite3
from contextlib import closing

import httpx
import openai
import pytest

from gateway.state.responses import RESPONSES_FILE
from loadtest.servers import serve, wait_until
from loadtest.v4_folder import v4_folder
from scheduler_bridge.engines.sim.cache import WIDE_BLOCK_TOKENS
from tests.api.sse import data_events

READ = {"type": "function", "name": "read", "parameters": {"type": "object"}}
ASK = {"model": "any", "tools": [READ], "instructions": "Be brief."}
REPLY = (
    'Plan 東京.</think>Reading.\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="line" string="false">4</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
KEYS = '[keys.ann]\nkey = "ann"\n[keys.bob]\nkey = "bob"\n'
MAX_BODY_BYTES = 400_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    (folder / "replies.jsonl").write_text(json.dumps({"text": REPLY}))
    (folder / "keys.toml").write_text(KEYS)
    return folder


def gateway(folder, *flags):
    engine = ["--model", v4_folder(), "--engine", "sim", "--sim-replies", folder / "replies.jsonl"]
    return serve(*engine, "--api-keys-file", folder / "keys.toml", "--state-dir", folder / "state", *flags)


@pytest.fixture(scope="module")
def server(folder):
    with gateway(folder, "--max-body-bytes", MAX_BODY_BYTES) as running:
        yield running


def connect(server, key="ann"):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key=key, max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with connect(server) as client:
        yield client


def post(server, path="", **fields):
    headers = {"authorization": "Bearer ann"}
    return httpx.post(f"{server.url}/v1/responses{path}", json=ASK | fields, headers=headers, timeout=60)


def prompt(server, **fields):
    return post(server, "/render", **fields).raise_for_status().json()["prompt"]


def user(text):
    return {"role": "user", "content": text}


def result(output, text="ok"):
    return {"type": "function_call_output", "call_id": output[-1]["call_id"], "output": text}


def held_bytes(folder):
    with closing(sqlite3.connect(folder / "state" / RESPONSES_FILE.name)) as connection:
        return connection.execute("SELECT total(bytes) FROM holdings").fetchone()[0]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("text", ["Hi", "word " * 20_000], ids=["short", "long"])
def test_response_can_be_got_as_it_was_sent_until_it_is_deleted(server, client, stream, text):
    answer = post(server, input=text, stream=stream, metadata={"run": "7"})
    sent = list(data_events(answer.iter_lines()))[-1]["response"] if stream else answer.json()
    assert sent["store"] is True
    assert client.responses.with_raw_response.retrieve(sent["id"]).http_response.json() == sent
    deleted = client.responses.with_raw_response.delete(sent["id"]).http_response.json()
    assert deleted == {"id": sent["id"], "object": "response", "deleted": True}
    for again in (client.responses.retrieve, client.responses.delete):
        with pytest.raises(openai.NotFoundError, match="is not stored"):
            again(sent["id"])


def test_previous_response_id_gives_the_prompt_of_the_whole_history_and_resumes(server, folder):
    history = new = [user("First"), user("word " * 3000)]
    previous, last_tokens, before = None, 0, held_bytes(folder)
    for turn in range(12):
        assert prompt(server, input=new, previous_response_id=previous) == prompt(server, input=history)
        answer = post(server, input=new, previous_response_id=previous)
        response, record = answer.json(), server.record(answer.headers["x-request-id"])
        assert response["previous_response_id"] == previous
        assert record.get("resumed", False) is (turn > 0)
        assert "divergence" not in record
        assert record.get("cached_tokens", 0) > last_tokens - WIDE_BLOCK_TOKENS
        previous, last_tokens = response["id"], record["prompt_tokens"]
        new = [result(response["output"], f"result {turn}")]
        history = history + response["output"] + new
    assert held_bytes(folder) - before < 15_000 + 12 * 3000
    counted = post(server, "/input_tokens", input=new, previous_response_id=previous).json()
    assert counted["input_tokens"] == post(server, input=history).json()["usage"]["input_tokens"]


@pytest.mark.parametrize("words", [500, 3000, 20_000], ids=["read whole", "resumed", "written early"])
def test_client_that_resends_its_history_stores_only_what_is_new(server, folder, words):
    history = [user(f"{words} " + "word " * words)]
    for turn in range(5):
        before = held_bytes(folder)
        response = post(server, input=history).json()
        assert turn == 0 or held_bytes(folder) - before < 3000
        history += [*response["output"], result(response["output"])]
    assert prompt(server, input=history[-1:], previous_response_id=response["id"]) == prompt(
        server, input=history
    )


def test_instructions_are_not_inherited_and_input_may_be_text_or_absent(server):
    first = post(server, input="Hi").json()
    history = [user("Hi"), *first["output"]]
    continued = {"previous_response_id": first["id"], "instructions": "Be long."}
    assert prompt(server, input="More", **continued) == prompt(
        server, input=[*history, user("More")], instructions="Be long."
    )
    assert prompt(server, **continued) == prompt(server, input=history, instructions="Be long.")


def test_item_references_stand_for_the_items(server):
    output = post(server, input="Hi").json()["output"]
    reasoning, message, call = ({"id": item["id"]} for item in output)
    whole = prompt(server, input=[user("Hi"), *output, result(output)])
    assert REPLY in whole
    for thought in ({"type": "item_reference"}, {"type": "reasoning", "summary": []}):
        items = [user("Hi"), reasoning | thought, message, call | {"type": "item_reference"}, result(output)]
        assert prompt(server, input=items) == whole


def test_references_in_a_long_history_resume_too(server):
    history, whole = [user("other " * 30_000)], [user("other " * 30_000)]
    for turn in range(4):
        answer = post(server, input=history)
        assert server.record(answer.headers["x-request-id"]).get("resumed", False) is (turn > 0)
        output = answer.json()["output"]
        history += [*({"type": "item_reference", "id": item["id"]} for item in output), result(output)]
        whole += [*output, result(output)]
    assert prompt(server, input=history) == prompt(server, input=whole)


def test_odd_values_are_answered_or_refused_and_never_fail_the_gateway(server):
    first = post(server, input="Hi").json()
    options = ("previous_response_id", "store", "include", "metadata", "prompt_cache_key", "input", "tools")
    reference = {"id": first["output"][0]["id"]}
    with httpx.Client(base_url=server.url, headers={"x-api-key": "ann"}, timeout=60) as http:
        for odd in (None, 7, "", "\ud83d", [], [None], {"a": "\n"}):
            items = [
                {"type": "item_reference", "id": odd},
                {"type": "reasoning", "encrypted_content": odd, **reference},
                {"type": "reasoning", "id": odd},
            ]
            for fields in [*({name: odd} for name in options), *({"input": [item]} for item in items)]:
                body = ASK | {"input": "On", "previous_response_id": first["id"]} | fields
                answer = http.post("/v1/responses", content=json.dumps(body, indent=1).encode("utf-8-sig"))
                assert answer.status_code in (200, 400), fields
                if answer.is_success and answer.json()["store"]:
                    assert "Be brief." in prompt(
                        server, input="End", previous_response_id=answer.json()["id"]
                    )


def test_many_references_cannot_pass_the_limit_of_a_body(server):
    output = post(server, input="Hi").json()["output"]
    answer = post(server, input=[{"id": output[0]["id"]}] * 5000)
    assert answer.status_code == 413
    assert f"with its stored items, larger than {MAX_BODY_BYTES} bytes" in answer.text


def test_what_is_gone_or_another_keys_gets_the_code_on_which_clients_resend(server, client):
    unstored, deleted = (client.responses.create(**ASK, input="Hi", store=store) for store in (False, True))
    client.responses.delete(deleted.id)
    with connect(server, "bob") as bob:
        others = bob.responses.create(**ASK, input="Hi")
        for gone in (unstored, deleted, others):
            reference = {"type": "item_reference", "id": gone.output[1].id}
            for param, fields in [
                ("previous_response_id", {"input": "Go on", "previous_response_id": gone.id}),
                ("input[1].id", {"input": [user("Hi"), reference]}),
            ]:
                with pytest.raises(openai.BadRequestError) as refusal:
                    client.responses.create(**ASK, **fields)
                assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", param)
            for ask in (client.responses.retrieve, client.responses.delete):
                with pytest.raises(openai.NotFoundError):
                    ask(gone.id)
        assert bob.responses.retrieve(others.id).id == others.id


def test_reasoning_whose_item_is_gone_does_not_end_the_conversation(server):
    output = post(server, input="Hi", store=False).json()["output"]
    bare = {"type": "reasoning", "id": output[0]["id"], "summary": []}
    assert prompt(server, input=[user("Hi"), bare, *output[1:]]) == prompt(
        server, input=[user("Hi"), *output[1:]]
    )


def test_nothing_is_kept_of_a_request_that_says_so_or_whose_client_left(server, folder):
    before = held_bytes(folder)
    assert post(server, input="secret " * 20_000, store=False).json()["store"] is False
    assert held_bytes(folder) == before
    body = ASK | {"input": "secret " * 20_000, "stream": True, "ignore_eos": True}
    with httpx.stream("POST", f"{server.url}/v1/responses", json=body, headers={"x-api-key": "ann"}):
        wait_until(lambda: held_bytes(folder) > before)
    wait_until(lambda: held_bytes(folder) == before)


def test_stream_ends_only_once_its_response_is_stored(server, folder, client):
    body = ASK | {"input": "Hi", "stream": True}
    with closing(sqlite3.connect(folder / "state" / RESPONSES_FILE.name)) as other_worker:
        other_worker.execute("BEGIN IMMEDIATE")
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(f"{server.url}/v1/responses", json=body, headers={"x-api-key": "ann"}, timeout=1)
        assert post(server, input="Hi", store=False).is_success


def test_other_workers_go_on_from_a_response_the_moment_it_ends(folder, client):
    previous = client.responses.create(**ASK, input="Hi").id
    with gateway(folder, "--workers", 2) as successor:
        for _ in range(20):  # each on a new connection, which either worker may take
            with connect(successor) as new:
                events = new.responses.create(**ASK, input="On", previous_response_id=previous, stream=True)
                previous = next(each for each in events if each.type == "response.completed").response.id
        assert prompt(successor, input="End", previous_response_id=previous).count(REPLY) == 21


def test_zero_turns_storing_off(folder, client):
    earlier = client.responses.create(**ASK, input="Hi").id
    with gateway(folder, "--max-stored-bytes", 0) as server:
        response = post(server, input="Hi", store=True).json()
        assert response["store"] is False
        assert response["output"][0]["encrypted_content"]
        for id in (earlier, response["id"]):
            refusal = post(server, input="Hi", previous_response_id=id).json()
            assert refusal["error"]["code"] == "previous_response_not_found"
