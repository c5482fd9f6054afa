import copy
import threading

import pytest

from gateway.errors import BodyTooLarge, InvalidRequest
from gateway.history import resuming
from gateway.observe.record import Divergence
from gateway.preprocess import parse
from gateway.tokens.shadow import Shadow
from loadtest.workload import agent_body, next_turn
from tests.history.support import Gateway

BODY = agent_body(60_000, 12)


def titled(title):
    """Conversations that differ only in a few early bytes."""
    body = copy.deepcopy(BODY)
    body["messages"][1]["content"] += title
    body["messages"][2]["tool_calls"][0]["id"] += title
    return body


async def test_growing_conversation_holds_one_entry(encoder):
    gateway, body = Gateway(encoder), BODY
    await gateway.send(body)
    first_size = gateway.history.used_bytes
    for seed in range(5):
        await gateway.send(body := next_turn(body, seed=seed))
        assert gateway.record.resumed and gateway.record.divergence is None
    assert gateway.history.used_bytes < 1.5 * first_size


async def test_one_key_never_resumes_from_anothers_history(encoder):
    gateway = Gateway(encoder)
    await gateway.send(BODY, owner="alice")
    await gateway.send(next_turn(BODY), owner="bob")
    assert not gateway.record.resumed and gateway.record.divergence is None


@pytest.mark.parametrize(("max_bytes", "all_resume"), [(2**26, True), (500_000, False)])
async def test_lookalike_conversations_all_resume_within_the_bound(encoder, max_bytes, all_resume):
    gateway, bodies = Gateway(encoder, max_bytes=max_bytes), [titled(f"{n:02}") for n in range(12)]
    for body in bodies:
        await gateway.send(body)
        assert gateway.record.divergence is None
    for body in bodies:
        await gateway.send(next_turn(body))
        assert gateway.record.resumed == all_resume
        assert 0 < gateway.history.used_bytes <= max_bytes


async def test_parent_and_fork_both_go_on(encoder):
    gateway = Gateway(encoder)
    await gateway.send(BODY)
    branches = [BODY, BODY | {"messages": BODY["messages"][:10]}]
    for seed in range(3):
        for index, body in enumerate(branches):
            branches[index] = next_turn(body, seed=seed + 10 * index)
            await gateway.send(branches[index])
            assert gateway.record.resumed
            assert seed == 0 or gateway.record.divergence is None


def edit_tool(body):
    body["tools"][3]["function"]["description"] += "!"


def edit_message(index):
    def edit(body):
        body["messages"][index]["content"] = "Today is Friday. " + body["messages"][index]["content"]

    return edit


@pytest.mark.parametrize(
    ("edit", "at", "index"),
    [
        (edit_tool, "tools", 3),
        (edit_message(0), "system", 0),
        (edit_message(1), "message", 1),
        (edit_message(3), "message", 3),
        (edit_message(14), "message", 14),
        (lambda body: body.update(reasoning_effort="max"), "settings", None),
    ],
)
async def test_divergence_says_where_and_how_many_tokens(encoder, edit, at, index):
    gateway, changed = Gateway(encoder), next_turn(copy.deepcopy(BODY))
    edit(changed)
    (old, _), (new, _) = await gateway.send(BODY), await gateway.send(changed)
    same = next(position for position, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    assert gateway.record.divergence == Divergence(at, index, len(old) - same)


async def test_divergence_in_a_message_with_half_an_emoji(encoder):
    gateway, body = Gateway(encoder), copy.deepcopy(BODY)
    body["messages"][0]["content"] += "\ud83d"
    await gateway.send(body)
    edit_message(0)(body)
    await gateway.send(next_turn(body))
    assert gateway.record.divergence.at == "system"


async def test_limit_on_unbroken_text_counts_the_known_messages_too(encoder):
    gateway, body = Gateway(encoder), BODY
    for seed in range(2):
        body = next_turn(next_turn(body, seed=seed), seed=seed + 10)
        body["messages"][-3]["content"] = " " * 600_000
        outcome = await gateway.send(body)
    assert outcome[0] is InvalidRequest and "unbroken" in outcome[1]


async def test_limit_on_json_values_counts_the_known_messages_too(encoder, monkeypatch):
    gateway, body = Gateway(encoder), BODY
    limit = parse.CONVERSATION_LIMIT._replace(containers=260)
    for module in (parse, resuming):
        monkeypatch.setattr(module, "CONVERSATION_LIMIT", limit)
    for seed in range(30):
        body = next_turn(body, chars=800, seed=seed)
        outcome = await gateway.send(body)
        assert outcome == await Gateway(encoder, max_bytes=0).send(body)
    assert outcome[0] is BodyTooLarge


@pytest.mark.parametrize("is_broken", [False, True])
async def test_shadow_check_turns_resuming_off_only_on_a_mismatch(encoder, monkeypatch, is_broken):
    results, checked = [], threading.Event()
    gateway = Gateway(encoder, shadow=Shadow(1, lambda *result: (results.append(result), checked.set())))
    await gateway.send(BODY)
    if is_broken:
        monkeypatch.setattr(resuming, "common_length", lambda old, *new: len(old))
    body = next_turn(copy.deepcopy(BODY))
    body["messages"][-3]["content"] = (
        body["messages"][-3]["content"][:-50] + body["messages"][-3]["content"][-50:].upper()
    )
    await gateway.send(body)
    assert checked.wait(60)
    assert results == [("history", not is_broken)]
    await gateway.send(next_turn(body))
    assert gateway.record.resumed != is_broken


def test_divergence_is_logged_and_counted_without_its_text(v4_gateway, v4_http):
    def send(body):
        return v4_gateway.record(v4_http.post("/v1/chat/completions", json=body).headers["x-request-id"])

    body = next_turn(titled("served"))
    before = v4_gateway.metric("forebay_prefix_diverged_tokens_total", at="message")
    send(titled("served"))
    assert send(body)["resumed"]
    body["messages"][9]["content"] = "a secret edit"
    divergence = send(body)["divergence"]
    assert (divergence["at"], divergence["index"]) == ("message", 9)
    assert (
        v4_gateway.metric("forebay_prefix_diverged_tokens_total", at="message")
        == before + divergence["lost_tokens"]
    )
    assert "secret" not in v4_gateway.log()


def test_every_turn_and_fork_reaches_the_scheduler_as_it_would_cold(v4_http):
    """`sim`'s reply depends on every id that it was given. Ids sent as such are never resumed."""
    bodies = [titled("growing") | {"stream": False}]
    for seed in range(14):
        bodies.append(next_turn(bodies[-3 if seed in (5, 10) else -1], 12_000, seed))
    for body in bodies:
        reply = v4_http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]
        ids = v4_http.post("/v1/chat/completions/render", json=body).json()["token_ids"]
        cold = v4_http.post("/v1/completions", json={"prompt": ids, "max_tokens": 12}).json()
        assert reply["reasoning_content"] == cold["choices"][0]["text"]


def test_a_refused_request_logs_its_divergence_too(v4_gateway, v4_http):
    body = next_turn(agent_body(30_000, 3, seed=77))
    v4_http.post("/v1/chat/completions", json=body).raise_for_status()
    body["messages"][-3]["content"] = "edited"
    refused = v4_http.post("/v1/chat/completions", json=body | {"logit_bias": {"x": 1}})
    record = v4_gateway.record(refused.headers["x-request-id"])
    assert (record["status"], record["divergence"]["at"]) == (400, "message")


async def test_ids_from_a_tokenizer_that_failed_a_check_are_not_resumed(encoder, monkeypatch):
    gateway = Gateway(encoder)
    await gateway.send(BODY)
    monkeypatch.setattr(encoder, "_path", encoder._path.slower)
    await gateway.send(body := next_turn(BODY))
    assert not gateway.record.resumed
    await gateway.send(next_turn(body))
    assert gateway.record.resumed


async def test_what_each_turn_notes_about_deferred_tools_is_counted(encoder):
    count, turns, used = 16_000, 200, {}
    tools = [{"name": f"t{n}", "input_schema": {}, "defer_loading": n > 0} for n in range(count)]
    for loaded in (1, count - 1):  # a turn notes a bit for each tool, up to the last one that is loaded
        call = {"type": "tool_use", "id": "a", "name": "t0", "input": {}}
        reference = {"type": "tool_reference", "tool_name": f"t{loaded}"}
        result = {"type": "tool_result", "tool_use_id": "a", "content": [reference]}
        turn = [{"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
        messages = [{"role": "user", "content": "Hi"}, *turn * turns]
        gateway = Gateway(encoder, dialect="v41")
        await gateway.send({"max_tokens": 1, "tools": tools, "messages": messages}, "/v1/messages")
        used[loaded] = gateway.history.used_bytes
    assert used[count - 1] - used[1] > turns * count // 8
