"""One line of the request log says why a turn was slow, or what went wrong with it."""

import json

import pytest

from loadtest import servers
from loadtest.v4_folder import v4_folder
from tests.operations.support import CHAT, chat, post, stream

REPLY = 'Hm.</think><｜DSML｜invoke name="run">\n</｜DSML｜invoke>'  # its call lacks the block around it
TOOLS = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
PREFILL_TOKENS_PER_S = 2000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    replies = tmp_path_factory.mktemp("sim") / "replies.jsonl"
    replies.write_text(json.dumps({"text": REPLY}))
    engine = ("--engine", "sim", "--sim-replies", replies, "--sim-token-ms", 2, "--max-running-requests", 1)
    flags = ("--sim-prefill-tokens-per-s", PREFILL_TOKENS_PER_S, "--served-model-name", "v4")
    logging = ("--request-log", "prompts", "--thinking-sampling", "top_p=0.5")
    with servers.serve("--model", v4_folder(), *engine, *flags, *logging) as server:
        yield server


def line(server, answer):
    return server.record(answer.headers["x-request-id"])


def test_a_late_first_token_is_split_into_queue_and_prefill(server):
    with (
        stream(server, ignore_eos=True) as occupant,
        stream(server, 1, messages=chat("word " * 1000)["messages"]) as late,
    ):
        lines = occupant.iter_lines()
        for _ in range(400):  # about 200 tokens, which take at least 400 ms
            next(lines)
        occupant.close()
        late.read()
    record = line(server, late)
    assert record["queue_ms"] > 10 * line(server, occupant)["queue_ms"]
    assert record["prefill_ms"] >= 0.9 * 1000 * record["prompt_tokens"] / PREFILL_TOKENS_PER_S
    assert record["queue_ms"] + record["prefill_ms"] < record["first_token_ms"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, chat()),
        ("/v1/messages", chat()),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 2}),
        ("/v1/completions", {"prompt": "Hi", "max_tokens": 2}),
        ("/generate", {"text": "Hi", "sampling_params": {"max_new_tokens": 2}}),
    ],
)
def test_the_line_names_the_reply_the_model_the_client_and_the_conversation(server, path, body):
    headers = {"user-agent": 'agent/1 "' + "x" * 200, "x-claude-code-session-id": "s-1"}
    answer = post(server, body, path=path, headers=headers)
    record, reply = line(server, answer), answer.json()
    assert record["reply_id"] == reply.get("meta_info", reply)["id"]
    assert (record["model"], record["conversation"]) == ("v4", "s-1")
    assert record["client"] == headers["user-agent"][:128]


def test_a_refusal_is_logged_with_its_message_and_its_conversation(server):
    headers = {"x-claude-code-session-id": "s-1", "x-claude-code-agent-id": "a-2"}
    answer = post(server, chat(temperature=-1), headers=headers)
    record = line(server, answer)
    assert (record["message"], record["conversation"]) == (answer.json()["error"]["message"], "s-1/a-2")


def test_the_prompts_log_has_the_sampling_that_was_used_and_the_reply_before_its_repair(server):
    answer = post(server, chat(max_tokens=100, tools=TOOLS, reasoning_effort="high", top_p=1, seed=0))
    record = line(server, answer)
    assert answer.json()["choices"][0]["message"]["tool_calls"] and record["repairs"]
    assert record["reply"] == REPLY + "<｜end▁of▁sentence｜>"
    assert record["sampling"].items() >= {"max_tokens": 100, "top_p": 0.5, "seed": 0}.items()


def test_the_logged_reply_has_what_a_stop_string_hid_from_the_client(server):
    answer = post(server, {"prompt": "Hi", "max_tokens": 100, "stop": "Hm."}, path="/v1/completions")
    assert answer.json()["choices"][0]["text"] == ""
    assert line(server, answer)["reply"].startswith("Hm.")


def test_the_summary_log_has_neither(v4_gateway):
    assert not line(v4_gateway, post(v4_gateway, chat())).keys() & {"prompt", "sampling", "reply"}
