"""A prompt cut at a checkpoint and resumed with any other history equals a cold render of that history."""

import random
from collections import Counter

import pytest

from gateway.conversation.turns import Assistant
from gateway.prompt.interface import Checkpoint, Prompt
from gateway.tokens.segments import Segments
from tests.prompt import conversations as make
from tests.prompt.support import CHAT, REQUESTS, TEMPLATES, read


def joined(old, cut, rest):
    assert rest.content.runs[0] == ""
    runs = old.content.runs[: cut.control + 1] + rest.content.runs[1:]
    controls = old.content.controls[: cut.control] + rest.content.controls
    checkpoints = old.checkpoints[: old.checkpoints.index(cut)] + [
        Checkpoint(each.turn + cut.turn, each.control + cut.control, each.state) for each in rest.checkpoints
    ]
    return Prompt(Segments(runs, controls), rest.in_reasoning, rest.in_block, checkpoints)


def continuations(rng, path, tail):
    yield tail + make.disorderly_history(rng, path)  # append
    yield make.assistant(rng, path, ["a"])[rng.choice([0, -1]) :] + make.disorderly_history(rng, path)  # edit
    yield make.disorderly_history(rng, path)
    if tail:
        yield tail[: rng.randint(1, len(tail))]  # truncate


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("dialect", TEMPLATES)
def test_resumed_prompt_equals_a_cold_one(dialect, path):
    template, outcomes = TEMPLATES[dialect], Counter()
    for seed in range(120):
        rng = random.Random(seed)
        fields = make.fields(rng, path)

        def conversation(items, fields=fields):
            return read(path, fields | {REQUESTS[path].items_field: items})

        history = make.disorderly_history(rng, path) + make.disorderly_history(rng, path)
        first = conversation(history)
        old = template.render(first)
        for cut in old.checkpoints:
            at = [*first.origins, len(history)][cut.turn]
            for tail in continuations(rng, path, history[at:]):
                if path == CHAT and tail[-1]["role"] == "assistant":
                    tail[-1] = tail[-1] | {"prefix": rng.random() < 0.5}
                rest = template.resume(conversation(tail), cut.state)
                if rest is not None:
                    cold = template.render(conversation(history[:at] + tail))
                    assert joined(old, cut, rest) == cold, f"seed {seed}"
                elif (turns := conversation(tail).turns) and isinstance(turns[0], Assistant):
                    assert dialect == "v32", "only V3.2 rewrites earlier turns"
                outcomes[rest is not None] += 1
    assert outcomes[True] > 500
    assert outcomes[False] > 50


@pytest.mark.parametrize("path", REQUESTS)
@pytest.mark.parametrize("dialect", TEMPLATES)
def test_tool_loop_always_resumes_and_only_appends(dialect, path):
    template, rng = TEMPLATES[dialect], random.Random(0)
    fields = next(each for each in iter(lambda: make.fields(rng, path), None) if "tools" in each) | {
        "thinking": True
    }
    field, history = REQUESTS[path].items_field, make.said(rng, path, "user")
    for _ in range(5):
        old = template.render(read(path, fields | {field: history}))
        step = make.assistant(rng, path, ["a"]) + make.results(rng, path, ["a"])
        if path != CHAT and isinstance(step[-1].get("content"), list):
            del step[-1]["content"][1:]  # V3.2 would read text after the result as a user message
        history += step
        cut = old.checkpoints[-1]
        new = joined(old, cut, template.resume(read(path, fields | {field: step}), cut.state))
        assert new.text().startswith(old.text())
