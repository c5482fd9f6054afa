"""Constraints, as xgrammar's own matcher reads them."""

import json

import pytest

from gateway.admission.nesting import nests_deeper
from gateway.errors import InvalidRequest
from gateway.prompt.dialects import DIALECTS, DSML
from tests.prompt.support import CHAT, MESSAGES, RESPONSES, TEMPLATES, read

xgrammar = pytest.importorskip("xgrammar")

SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}, "days": {"$ref": "#/$defs/days"}},
    "required": ["city"],
    "$defs": {"days": {"type": "integer"}},
}
FORMAT = {"type": "json_schema", "json_schema": {"name": "place", "schema": SCHEMA}}
HELLO = [{"role": "user", "content": "Hello"}]


def tools(schema=SCHEMA, **weather):
    functions = [{"name": "weather", "parameters": schema, **weather}, {"name": "find"}]
    return [{"type": "function", "function": function} for function in functions]


class Model:
    """Writes replies in one dialect, and tells whether a request's constraint allows them."""

    def __init__(self, name):
        self.template, self.dialect = TEMPLATES[name], DIALECTS[name]
        self.opener = f"<{DSML}{self.dialect.block}>\n"
        self.closer = f"</{DSML}{self.dialect.block}>"

    def call(self, name, **arguments):
        invoke, parameter = DSML + self.dialect.invoke, DSML + self.dialect.parameter
        lines = "".join(
            f'<{parameter} name="{key}" string="{json.dumps(isinstance(value, str))}">{value}</{parameter}>\n'
            for key, value in arguments.items()
        )
        return f'<{invoke} name="{name}">\n{lines or self.dialect.empty_arguments}</{invoke}>\n'

    def block(self, *calls):
        return f"\n\n{self.opener}{''.join(calls)}{self.closer}"

    def constraint(self, path=CHAT, **fields):
        return self.template.constraint(read(path, {"messages": HELLO, "input": HELLO} | fields).setup)

    def allows(self, **fields):
        constraint = self.constraint(**fields)
        compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1)
        is_schema = constraint.kind == "json_schema"
        compiled = (compiler.compile_json_schema if is_schema else compiler.compile_structural_tag)(
            constraint.spec
        )

        def allowed(reply):
            matcher = xgrammar.GrammarMatcher(compiled, terminate_without_stop_token=True)
            return matcher.accept_string(reply) and matcher.is_terminated()

        return allowed


@pytest.fixture(params=TEMPLATES)
def model(request):
    return Model(request.param)


def test_nothing_is_constrained_unless_the_request_promises_something(model):
    assert model.constraint() is None
    assert model.constraint(tools=tools(), response_format={"type": "text"}) is None
    assert model.constraint(parallel_tool_calls=False) is None
    assert model.constraint(tools=tools(strict=True), tool_choice="none") is None


def test_reply_format_allows_only_its_json(model):
    allowed = model.allows(response_format=FORMAT)
    assert allowed('{"city": "Oslo", "days": 2}')
    assert not any(map(allowed, ['{"city": "Rome"}', "{}", 'Sure: {"city": "Oslo"}']))
    allowed = model.allows(response_format={"type": "json_object"})
    assert allowed('{"a": [1, {"b": null}]}')
    assert not allowed("[1]")


def test_required_call_after_thinking_is_a_block_of_valid_calls(model):
    allowed = model.allows(tools=tools(), tool_choice="required")
    oslo = model.call("weather", city="Oslo", days=2)
    assert allowed(model.block(oslo))
    assert allowed(model.block(oslo, model.call("find"), model.call("find", pattern="<a>")))
    wrong = [model.call("other"), model.call("weather"), model.call("weather", city="Oslo", days="2")]
    assert not any(map(allowed, ["", "No.", model.block(), *map(model.block, wrong)]))


def test_required_call_without_thinking_starts_inside_the_block_that_the_prompt_opened(model):
    fields = {"tools": tools(), "tool_choice": "required", "thinking": {"type": "disabled"}}
    prompt = model.template.render(read(CHAT, {"messages": HELLO} | fields))
    assert prompt.in_block
    assert prompt.text().endswith(model.opener)
    allowed = model.allows(**fields)
    assert allowed(model.call("find") + model.closer)
    assert not allowed(model.block(model.call("find")))
    assert not allowed(model.closer)


def test_forced_call_cannot_be_put_off_with_white_space(model):
    allowed = model.allows(tools=tools(), tool_choice="required")
    call = model.call("weather", city="Oslo")
    assert allowed(model.block(call.replace(">\n", ">\n  ", 1)))
    assert not allowed(model.block(call.replace(">\n", ">" + "\n" * 20, 1)))


def test_named_choice_allows_that_tool_alone(model):
    allowed = model.allows(tools=tools(), tool_choice={"type": "function", "function": {"name": "find"}})
    assert allowed(model.block(model.call("find")))
    assert not allowed(model.block(model.call("weather", city="Oslo")))


def test_strict_tool_binds_its_own_arguments_and_leaves_the_rest_free(model):
    allowed = model.allows(tools=tools(strict=True))
    assert allowed("No call, though a < b.")
    assert allowed(
        "Checking." + model.block(model.call("weather", city="Lima"), model.call("find", **{"-n": 1}))
    )
    rome = model.call("weather", city="Rome")
    assert not allowed("Checking." + model.block(rome))
    assert not allowed(rome), "the reply parser would take a call outside a block"
    assert not allowed(model.block(model.call("find").split("</")[0] + rome))


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_no_parallel_calls_means_at_most_one(model, choice):
    allowed = model.allows(tools=tools(), tool_choice=choice, parallel_tool_calls=False)
    call = model.call("find", pattern="x")
    assert allowed(model.block(call))
    assert allowed("None needed.") == (choice == "auto")
    assert not allowed(model.block(call, call))
    assert not allowed(model.block(call) + model.block(call))


def test_reply_format_beside_tools_allows_the_json_or_calls(model):
    allowed = model.allows(tools=tools(), response_format=FORMAT)
    assert allowed('{"city": "Oslo"}')
    assert allowed(model.block(model.call("find")))
    assert not allowed("Oslo")
    assert not model.allows(tools=tools(), response_format=FORMAT, tool_choice="required")('{"city": "Oslo"}')


def test_every_api_states_the_same_constraint(model):
    chat = model.constraint(tools=tools(strict=True)[:1], parallel_tool_calls=False, response_format=FORMAT)
    flat = {"type": "json_schema", "schema": SCHEMA}
    assert chat == model.constraint(
        MESSAGES,
        tools=[{"name": "weather", "input_schema": SCHEMA, "strict": True}],
        tool_choice={"type": "auto", "disable_parallel_tool_use": True},
        output_config={"format": flat},
    )
    assert chat == model.constraint(
        RESPONSES,
        tools=[{"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}],
        parallel_tool_calls=False,
        text={"format": flat},
    )


def test_forced_call_uses_the_name_that_the_prompt_lists(model):
    namespace = {"type": "namespace", "name": "notes", "tools": [{"type": "custom", "name": "jot"}]}
    allowed = model.allows(path=RESPONSES, tools=[namespace], tool_choice="required")
    assert allowed(model.block(model.call(model.dialect.qualify("jot", "notes"), input="a\nb")))
    assert not allowed(model.block(model.call("jot", input="a")))


@pytest.mark.parametrize(
    "fields",
    [
        lambda schema: {"tools": tools(schema, strict=True)},
        lambda schema: {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
    ],
)
def test_no_constraint_nests_deeper_than_an_engine_takes(fields):
    model, schema, deepest = Model("v4"), {"type": "object"}, None
    with pytest.raises(InvalidRequest, match="nested more than"):
        for _ in range(64):
            schema = {"type": "object", "additionalProperties": schema}
            deepest = json.loads(model.constraint(**fields(schema)).spec)
    assert nests_deeper(deepest, 63)
    assert not nests_deeper(deepest, 64)


def test_strict_arguments_must_be_an_object(model):
    with pytest.raises(InvalidRequest, match="'weather' must have the type object"):
        model.constraint(tools=tools({"type": "string"}, strict=True))
