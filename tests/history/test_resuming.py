"""A resumed request equals a cold one in ids, options and errors."""

import copy
import json
import random

import pytest

from gateway.history import cache
from gateway.preprocess import resume
from tests.api.test_request_sets import cases
from tests.history.support import KINDS, Gateway
from tests.prompt import conversations as make
from tests.prompt.test_golden import CASES as GOLDEN


@pytest.fixture(autouse=True)
def remember_tiny_bodies(monkeypatch):
    monkeypatch.setattr(resume, "MIN_REMEMBERED_BYTES", 0)
    monkeypatch.setattr(cache, "POSITIONS", cache.positions(8))


def ordinary_turn(rng, path):
    ids = [f"c{rng.getrandbits(20)}" for _ in range(rng.randrange(3))]
    return make.assistant(rng, path, ids) + (
        make.results(rng, path, ids) if ids else make.said(rng, path, "user")
    )


class Agent:
    def __init__(self, rng, path):
        self.rng, self.path = rng, path
        self.fields = make.fields(rng, path)
        self.history = [make.other_item(rng, path)] * (rng.random() < 0.4) + make.said(rng, path, "user")
        self.style = rng.choice([{}, {"separators": (",", ":")}, {"indent": 1}, {"ensure_ascii": False}])

    def fork(self):
        twin = copy.copy(self)
        twin.history = self.history[: self.rng.randint(max(1, len(self.history) - 4), len(self.history))]
        return twin

    def step(self):
        rng, path, history = self.rng, self.path, self.history
        at = rng.randrange(len(history))
        self.history = rng.choices(
            [
                history + ordinary_turn(rng, path),
                history + make.disorderly_history(rng, path, other_items=True),
                history[: at + 1],
                history[:at] + make.disorderly_history(rng, path, other_items=True) + history[at + 1 :],
                history,
            ],
            weights=[12, 4, 1, 1, 1],
        )[0]
        if rng.random() < 0.05:
            self.fields = make.fields(rng, path)

    def body(self):
        """With fields on both sides of the history that change every time, and now and then a flaw."""
        rng, name = self.rng, KINDS[self.path].items_field
        history = list(self.history)
        if isinstance(content := history[-1].get("content"), list):
            marked = {**content[-1], "cache_control": {"type": "ephemeral"}}
            history[-1] = {**history[-1], "content": [*content[:-1], marked]}
        before = {"user": "u" * rng.randrange(9), "temperature": rng.random()}
        after = {"stream": rng.random() < 0.5, "top_p": rng.uniform(0.1, 1)}
        flaw = rng.randrange(60)
        if flaw == 0:
            history.append({"role": "nobody", "content": 5})
        elif flaw == 1:
            after["top_p"] = 7
        elif flaw == 2:
            before["decoy"] = {name: [*history, *ordinary_turn(rng, self.path)]}
        elif flaw == 3:
            self.history = history = [*history, {"role": "user", "content": "half \ud83e"}]
            self.style = {}
        text = json.dumps({**before, name: history, **self.fields, **after}, **self.style)
        if flaw == 4:
            twice = name.replace("s", "\\u0073").replace("n", "\\u006e")
            text = f'{text[:-1]}, "{twice}": {json.dumps(ordinary_turn(rng, self.path))}}}'
        elif flaw == 5:
            text = text[: -rng.randint(1, 300)]
        elif flaw == 6:
            text = "\ufeff" + text
        return text.encode()


@pytest.mark.parametrize("path", KINDS)
@pytest.mark.parametrize("dialect", ["v32", "v4", "v41"])
async def test_appended_edited_truncated_forked_and_interleaved_histories(encoder, dialect, path):
    rng = random.Random(f"{dialect}{path}")
    warm, cold = Gateway(encoder, dialect, max_bytes=400_000), Gateway(encoder, dialect, max_bytes=0)
    agents, resumed, steps = [Agent(rng, path)], 0, 600
    for _ in range(steps):
        agent = rng.choice(agents[-4:])
        if rng.random() < 0.08:
            agents.append(agent := agent.fork() if rng.random() < 0.5 else Agent(rng, path))
        agent.step()
        body, limit = agent.body(), rng.choice([2**20] * 30 + [700])
        assert await warm.send(body, path, limit=limit) == await cold.send(body, path, limit=limit), body
        assert not cold.record.resumed
        assert warm.history.used_bytes <= 400_000
        resumed += warm.record.resumed
    assert resumed > steps / 3


def known_conversations():
    for case in [*GOLDEN, *cases("clients.jsonl")]:
        path = case["path"].removesuffix("/render")
        if "previous_response_id" in case["body"]:
            continue  # its endpoint fills the history in first
        if path in KINDS and isinstance(case["body"].get(KINDS[path].items_field), list):
            yield pytest.param(case.get("dialect", "v41"), path, case["body"], id=case["id"])


@pytest.mark.parametrize(("dialect", "path", "body"), list(known_conversations()))
async def test_known_conversation_that_grows_item_by_item(encoder, dialect, path, body):
    warm, cold = Gateway(encoder, dialect), Gateway(encoder, dialect, max_bytes=0)
    name = KINDS[path].items_field
    said = [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Go on."}]
    items = [*body[name], *said, *said]
    for count in range(1, len(items) + 1):
        grown = body | {name: items[:count]}
        answer = await cold.send(grown, path)
        assert await warm.send(grown, path) == answer, count
    is_refused = isinstance(answer[0], type)
    assert warm.record.resumed or is_refused
