"""A body read in parts, or after a known head, equals one read plainly in ids, options and errors."""

import copy
import queue
import random

import pytest

from gateway.errors import PromptTooLong
from gateway.history.heads import Heads
from gateway.history.reading import RenderNotes
from gateway.preprocess import render, resume, tokenize
from gateway.tokens.backends import JOINT
from gateway.tokens.shadow import Shadow
from loadtest.speed.bodies import as_messages, as_responses
from loadtest.workload import Corpus, agent_body, next_turn
from tests.history.support import KINDS, Gateway
from tests.history.test_resuming import Agent
from tests.prompt import conversations as make

DIALECTS = ["v32", "v4", "v41"]
FORMS = dict(zip(KINDS, [dict, as_messages, as_responses], strict=True))
LONG = agent_body(300_000, 40)


@pytest.fixture
def parts(monkeypatch):
    """The parts that have been rendered."""
    seen, add = [], RenderNotes.add

    def spy(self, part, *rest, **options):
        seen.append(part)
        return add(self, part, *rest, **options)

    monkeypatch.setattr(RenderNotes, "add", spy)
    return seen


@pytest.fixture
def both_ways(monkeypatch):
    async def send(gateway, *request, part_bytes=None, **options):
        with monkeypatch.context() as patch:
            usual = tokenize.MIN_PARTED_BYTES
            patch.setattr(resume, "MIN_REMEMBERED_BYTES", 2**40)
            patch.setattr(tokenize, "MIN_PARTED_BYTES", 2**40)
            plain = await gateway.send(*request, **options)
            patch.setattr(resume, "MIN_REMEMBERED_BYTES", 0)
            patch.setattr(tokenize, "MIN_PARTED_BYTES", 0 if part_bytes else usual)
            if part_bytes:
                patch.setattr(render, "MAX_PART_BYTES", part_bytes)
            assert await gateway.send(*request, **options) == plain
        return plain

    return send


def first_turn(words, system=LONG["messages"][0]["content"]):
    return LONG | {"messages": [{"role": "system", "content": system}, {"role": "user", "content": words}]}


@pytest.mark.parametrize("path", KINDS)
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_disorderly_histories_in_parts(encoder, both_ways, parts, dialect, path):
    rng, gateway = random.Random(f"{dialect}{path}"), Gateway(encoder, dialect, max_bytes=0)
    divided = refused = 0
    for step in range(200):
        if step % 12 == 0:
            agent = Agent(rng, path)
        agent.step()
        parts.clear()
        part_bytes, limit = rng.choice([1, 300, 2000]), rng.choice([2**20] * 9 + [700])
        outcome, _ = await both_ways(gateway, agent.body(), path, part_bytes=part_bytes, limit=limit)
        divided += len(parts) > 1
        refused += not isinstance(outcome, list)
    assert divided > 20 and refused > 5


@pytest.mark.parametrize("path", KINDS)
@pytest.mark.parametrize("dialect", DIALECTS)
async def test_disorderly_first_turns(encoder, both_ways, monkeypatch, dialect, path):
    monkeypatch.setattr(render, "MIN_HEAD_BYTES", 0)
    monkeypatch.setattr("gateway.history.heads.MIN_TOOLS_BYTES", 0)
    rng, gateway, resumed = random.Random(f"{dialect}{path}"), Gateway(encoder, dialect), 0
    for step in range(150):
        if step % 10 == 0:
            fields, roles = (
                make.fields(rng, path),
                rng.choices(["system", "user"], [3, 1], k=rng.randrange(3)),
            )
            opening = [message for role in roles for message in make.said(rng, path, role)]
        rest = (
            make.said(rng, path, "user")
            if rng.random() < 0.7
            else make.disorderly_history(rng, path, other_items=True)
        )
        body = {KINDS[path].items_field: opening[: rng.choice([9, 9, 9, 1])] + rest, **fields}
        limit = rng.choice([2**20] * 9 + [rng.randrange(10, 600)])
        await both_ways(gateway, body, path, part_bytes=rng.choice([None, 300]), limit=limit)
        resumed += gateway.record.resumed
    assert resumed > 30


@pytest.mark.parametrize(
    "text",
    [JOINT, "\0", "</think>", "a" * 70_000, " " * 1_200_000, "東京 x\n" * 90_000, "7" * 90_000],
    ids=["joint", "nul", "control", "unbroken", "too-much-unbroken", "wide", "uncut"],
)
async def test_awkward_text_in_parts(encoder, both_ways, text):
    body = agent_body(60_000, 12)
    body["messages"][5]["content"] += text
    await both_ways(Gateway(encoder, max_bytes=0), body, part_bytes=5000)


@pytest.mark.parametrize("limit", [10, 5000, 70_000])
async def test_prompt_that_is_too_long_gets_the_same_count(encoder, both_ways, limit):
    assert (await both_ways(Gateway(encoder), LONG, limit=limit))[0] is PromptTooLong


async def test_prompt_that_is_somewhat_too_long_is_read_once_and_counted_exactly(encoder, parts):
    gateway = Gateway(encoder, max_bytes=0)
    ids, _ = await gateway.send(LONG)
    count = len(parts)
    assert {"render", "tokenize"} == gateway.record.stages_ms.keys()
    assert f"{len(ids)} tokens" in (await gateway.send(LONG, limit=len(ids) - 1000))[1]
    assert len(parts) == 2 * count > 2


async def test_invalid_message_is_named_even_after_the_context_is_passed(encoder, both_ways):
    body = LONG | {"messages": [*LONG["messages"], {"role": "nobody"}]}
    for limit in (10, 60_000):
        assert "messages[82].role" in (await both_ways(Gateway(encoder), body, limit=limit))[1]


@pytest.mark.parametrize("path", KINDS)
async def test_conversation_read_in_parts_resumes_from_each_of_them(encoder, both_ways, path):
    gateway = Gateway(encoder)
    await gateway.send(FORMS[path](LONG), path)
    for end in range(82, 4, -14):
        await both_ways(gateway, FORMS[path](next_turn(LONG | {"messages": LONG["messages"][:end]})), path)
        assert gateway.record.resumed


@pytest.mark.parametrize("path", KINDS)
@pytest.mark.parametrize("system_chars", [8000, 200_000])
async def test_first_turn_resumes_after_a_head_of_its_own_key(encoder, both_ways, path, system_chars):
    gateway, system = Gateway(encoder), Corpus(3).take(system_chars)

    async def resumes(body, owner="a"):
        await both_ways(gateway, FORMS[path](body), path, owner=owner)
        return gateway.record.resumed

    edited = copy.deepcopy(first_turn("four", system))
    edited["tools"][0]["function"]["parameters"]["required"] = []
    assert not await resumes(first_turn("one", system))
    assert await resumes(first_turn("two", system))
    assert await resumes(next_turn(first_turn("two", system)))
    assert not await resumes(first_turn("three", system), owner="b")
    assert not await resumes(edited)
    assert not await resumes(first_turn("five", system + "."))


async def test_heads_stay_within_their_share_of_the_memory(encoder):
    gateway = Gateway(encoder, max_bytes=2**23)
    for number in range(12):
        await gateway.send(first_turn("Hi"), owner=str(number))
        assert 0 < gateway.history.heads.used_bytes <= gateway.history.heads.max_bytes
    for owner, is_kept in (("11", True), ("0", False)):
        await gateway.send(first_turn("Hello"), owner=owner)
        assert gateway.record.resumed == is_kept


async def test_shadow_check_finds_a_wrong_head(encoder, monkeypatch):
    results = queue.Queue()
    gateway = Gateway(encoder, shadow=Shadow(1, lambda *result: results.put(result)))
    add = Heads.add_ids
    monkeypatch.setattr(Heads, "add_ids", lambda self, scope, source, ids: add(self, scope, source, ids[1:]))
    await gateway.send(first_turn("one"))
    await gateway.send(first_turn("two"))
    assert results.get(timeout=60) == ("history", False)
    await gateway.send(first_turn("three"))
    assert not gateway.record.resumed


async def test_shadow_check_finds_a_part_that_was_rendered_wrongly(encoder, monkeypatch):
    results = queue.Queue()
    monkeypatch.setattr("gateway.tokens.shadow.CPU_SHARE", 1e9)
    monkeypatch.setattr(encoder, "_shadow", Shadow(1, lambda *result: results.put(result)))
    monkeypatch.setattr(encoder, "_path", encoder._path)  # put back afterwards
    gateway = Gateway(encoder, max_bytes=0)
    right, _ = await gateway.send(LONG)
    assert results.get(timeout=60) == ("tokens", True)
    monkeypatch.setattr(encoder, "_shadow", Shadow(1, lambda *result: results.put(result)))
    resume = gateway.template.resume

    def forgetful(part, state):
        del part.turns[1]
        return resume(part, state)

    monkeypatch.setattr(gateway.template, "resume", forgetful)
    assert (await gateway.send(LONG))[0] != right
    assert results.get(timeout=60) == ("tokens", False)
    assert (await gateway.send(LONG))[0] == right
