"""The fuzz targets hold on their seeds and can fail, and what fuzzing has found stays mended."""

import pytest

from gateway.preprocess import tokenize
from gateway.reply.stops import StopMatcher
from loadtest.fuzz.target import SHARES, load

FINDINGS = {
    "an event without the optional space": ("events", b'data:{"output_ids": [1]}\n'),
    "an error that is a string": ("events", b'data: {"error": "overloaded"}\n'),
    "an error whose code is a word": ("events", b'data: {"error": {"code": "busy", "message": [1]}}\n'),
    "no UTF-8 in an ignored field of a tool": ("bodies", b'{"input":"a","tools":[{"name":"t","x":"\xff"}]}'),
    "no UTF-8 in such a field's name": ("bodies", b'{"input":"a","tools":[{"name":"t","\xff":1}]}'),
}


@pytest.mark.parametrize("name", SHARES)
def test_a_target_holds_on_its_seeds(name):
    target = load(name)
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.check(seed)


@pytest.mark.parametrize("finding", FINDINGS)
def test_a_finding_stays_mended(finding):
    name, data = FINDINGS[finding]
    load(name).check(data)


def test_a_parser_that_loses_text_fails_its_target(monkeypatch):
    monkeypatch.setattr(StopMatcher, "finish", lambda self: "")
    with pytest.raises(AssertionError):
        load("stops").check(b"</done>|ok</do")


def test_resuming_at_a_wrong_id_fails_its_target(monkeypatch):
    buffer, target = tokenize.PromptBuffer, load("bodies")
    monkeypatch.setattr(tokenize, "PromptBuffer", lambda known, new: buffer(known[1:], new))
    with pytest.raises(AssertionError, match="and cold"):
        for seed in target.seeds():
            target.check(seed)
