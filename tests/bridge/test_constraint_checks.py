"""Whose constraint is checked when, with an engine whose checks end when the test says so."""

import asyncio
import itertools
import threading
from collections import defaultdict
from types import SimpleNamespace

import pytest

from scheduler_bridge.protocol import Constraint, Sampling, Submit
from scheduler_bridge.server import constraint_checks
from scheduler_bridge.server.constraint_checks import MAX_WAITING, ConstraintChecks
from scheduler_bridge.server.queue import QueuedRequest
from tests.bridge.rig import prompt, until


@pytest.fixture
async def rig():
    started, answers, numbers = [], {}, itertools.count()
    gates = defaultdict(threading.Event)

    def check(constraint):
        started.append(constraint.spec)
        gates[constraint.spec].wait(30)
        if constraint.spec == "bad":
            raise ValueError("it is bad")

    def add(owner, spec):
        gates[spec]
        constraint = Constraint("json_schema", spec)
        request = Submit(id=str(next(numbers)), sampling=Sampling(1), constraint=constraint, owner=owner)
        checks.add(entry := QueuedRequest(request, prompt(0), b"peer", 50))
        return entry

    checks = ConstraintChecks(SimpleNamespace(check=check), None, answers.__setitem__)
    yield SimpleNamespace(add=add, remove=checks.remove, started=started, answers=answers, gates=gates)
    for gate in gates.values():
        gate.set()
    await until(lambda: not checks.entries)
    await asyncio.sleep(0)


async def test_an_owner_gets_two_threads_and_keeps_them_until_its_abandoned_checks_return(rig):
    anns = [rig.add("ann", f"a{n}") for n in range(4)]
    rig.remove(anns[0])
    rig.remove(anns[2])
    bob = rig.add("bob", "b")
    rig.gates["b"].set()
    await until(lambda: bob in rig.answers and len(rig.started) == 3)
    assert sorted(rig.started) == ["a0", "a1", "b"]
    rig.gates["a0"].set()
    await until(lambda: len(rig.started) == 4)
    assert rig.started[-1] == "a3" and rig.answers == {bob: None}


async def test_equal_schemas_are_checked_once_and_held_once(rig):
    entries = [rig.add("ann", "same") for _ in range(3)]
    rig.gates["same"].set()
    await until(lambda: len(rig.answers) == 3)
    entries.append(rig.add("bob", "same"))
    assert rig.started == ["same"] and list(rig.answers.values()) == [None] * 4
    assert len({id(entry.request.constraint) for entry in entries}) == 1


async def test_a_refusal_is_remembered(rig):
    rig.gates["bad"].set()
    rig.add("ann", "bad")
    await until(lambda: rig.answers)
    refusal = rig.answers[rig.add("ann", "bad")]
    assert refusal.message == "the schema of the reply format does not compile: it is bad"
    assert rig.started == ["bad"]


async def test_a_full_line_still_takes_another_owner(rig):
    last = [rig.add("ann", "slow") for _ in range(MAX_WAITING + 1)][-1]
    rig.add("bob", "b")
    assert {entry: refusal.reason for entry, refusal in rig.answers.items()} == {last: "full"}


async def test_an_overlong_schema_is_refused_unchecked(rig, monkeypatch):
    monkeypatch.setattr(constraint_checks, "MAX_SPEC_CHARS", 3)
    assert "more than 3 characters" in rig.answers[rig.add("ann", "long")].message
    assert not rig.started
