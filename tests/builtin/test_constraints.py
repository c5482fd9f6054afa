"""A random model wants none of this, so only the engine can be making it comply."""

import json

import jsonschema
import pytest
from msgspec.structs import replace

from scheduler_bridge.client.stream import remainder
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.protocol import Constraint, Reasoning
from tests.builtin.harness import EOS, SYMBOLS, THINK_END, TOKENIZER, VOCAB_SIZE, prompt, start

PROPERTIES = {"n": {"type": "integer", "minimum": 0, "maximum": 999}, "unit": {"enum": ["m", "µs"]}}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": [*PROPERTIES],
    "additionalProperties": False,
}
JSON = Constraint("json_schema", json.dumps(SCHEMA))
SAMPLED = {"max_tokens": 400, "temperature": 1.0, "seed": 1, "ignore_eos": False}


def validate(ids):
    assert ids[-1] == EOS
    jsonschema.validate(json.loads(TOKENIZER.decode(ids[:-1], skip_special_tokens=False)), SCHEMA)


def test_replies_match_a_schema_and_never_use_ids_that_the_tokenizer_lacks(client):
    unknown = dict.fromkeys(range(len(SYMBOLS), VOCAB_SIZE), 100)
    commands = [start(prompt(5, n), constraint=JSON, logit_bias=unknown, **SAMPLED) for n in range(4)]
    for reply in client.run(*commands):
        assert max(reply.ids) < len(SYMBOLS)
        validate(reply.ids)


def test_a_reply_matches_a_structural_tag(client):
    call = {
        "type": "tag",
        "begin": "<call>",
        "end": "</call>",
        "content": {"type": "json_schema", "json_schema": {"enum": [1, 2]}},
    }
    tag = Constraint("structural_tag", json.dumps({"type": "structural_tag", "format": call}))
    reply = client.generate(prompt(5), constraint=tag, **SAMPLED)
    assert TOKENIZER.decode(reply.ids) in ("<call>1</call>", "<call>2</call>")


def test_a_complete_grammar_ends_the_reply_despite_min_tokens_and_ignore_eos(client):
    constant = Constraint("json_schema", '{"const": true}')
    reply = client.generate(prompt(5), 50, constraint=constant, min_tokens=40, stop_ids=(EOS,))
    assert (TOKENIZER.decode(reply.ids), reply.finish) == ("true", "stop")
    assert client.generate(prompt(5), 50, constraint=constant).ids == reply.ids


@pytest.mark.parametrize("budget", [0, 6])
def test_the_budget_closes_the_reasoning_and_the_constraint_starts_after_it(client, budget):
    fields = {"reasoning": Reasoning(THINK_END, budget), "logit_bias": {THINK_END: -100, EOS: 100}}
    reply = client.generate(prompt(5), constraint=JSON, **fields, **SAMPLED)
    assert reply.ids.index(THINK_END) == budget
    validate(reply.ids[budget + 1 :])


def test_reasoning_that_ends_by_itself_is_not_closed_again(client):
    first = client.generate(prompt(5), 8).ids
    assert client.generate(prompt(5), 8, reasoning=Reasoning(first[1], 4)).ids == first


def test_a_constrained_reply_resumes_at_any_point_as_if_undisturbed(client):
    request = start(
        prompt(5), constraint=JSON, reasoning=Reasoning(THINK_END, 4), presence_penalty=0.5, **SAMPLED
    )
    whole = client.run(request)[0].ids
    cuts = [*range(1, 9), *range(9, len(whole), 11), len(whole) - 1]
    moved = [replace(remainder(request.request, whole[:cut]), id=f"{cut:032x}") for cut in cuts]
    rests = client.run(
        *(Start(each, start(prompt(5) + whole[:cut]).ids) for each, cut in zip(moved, cuts, strict=True))
    )
    assert [rest.ids for rest in rests] == [whole[cut:] for cut in cuts]


def test_resumed_ids_that_break_the_constraint_end_with_an_error(client):
    reply = client.generate(TOKENIZER.encode("say: no").ids, constraint=JSON, resumed=2)
    assert (reply.finish, reply.ids) == ("error", [])


@pytest.mark.parametrize(
    "constraint",
    [
        Constraint("json_schema", "{"),
        Constraint("json_schema", '{"type": "nonsense"}'),
        Constraint("json_schema", '{"$ref": "#/missing"}'),
        Constraint("json_schema", json.dumps({"type": "string", "pattern": "(" * 5000})),
        Constraint("structural_tag", "not json"),
        Constraint("structural_tag", '{"type": "structural_tag", "format": {"type": "nonsense"}}'),
    ],
)
def test_a_constraint_that_does_not_compile_gets_a_short_reason(client, constraint):
    with pytest.raises(ValueError, match=r"^the schema of the reply format[^\n]{20,280}$") as refusal:
        client.engine.check(constraint)
    assert ".cc:" not in str(refusal.value)
    assert client.generate(prompt(5), constraint=constraint).finish == "error"
