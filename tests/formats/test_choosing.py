"""Which call format a template gets, and what start-up says about it."""

import json

import pytest

from gateway.prompt.template import load_template
from loadtest.servers import ROOT
from loadtest.v4_folder import v4_folder
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from tests.prompt.support import CHAT, read

HERMES = ROOT / "config/hermes.jinja"
NO_TOOLS = "{% for message in messages %}{{ message.content }}{% endfor %}"


def writing(call, parameter):
    return (
        "{{ tools }}{% for message in messages %}{{ message.content }}{% for each in message.tool_calls %}"
        + call.replace("NAME", "{{ each.function.name }}").replace(
            "...", "{% for k, v in each.function.arguments.items() %}" + parameter + "{% endfor %}"
        )
        + "{% endfor %}{% endfor %}"
    )


@pytest.fixture
def load(tmp_path):
    def load(source, **options):
        (tmp_path / "chat_template.jinja").write_text(source, encoding="utf-8")
        return load_template(ModelFiles(tmp_path), **options)

    return load


@pytest.mark.parametrize(
    ("name", "call", "parameter"),
    [
        ("hermes", '<tool_call>{"name": "NAME", "arguments": { ... }}</tool_call>', '"{{k}}": "{{v}}"'),
        (
            "qwen3-xml",
            "<tool_call><function=NAME>...</function></tool_call>",
            "<parameter={{k}}>{{v}}</parameter>",
        ),
        ("glm", "<tool_call>NAME...</tool_call>", "<arg_key>{{k}}</arg_key><arg_value>{{v}}</arg_value>"),
        ("dsml", '<｜DSML｜function_calls><｜DSML｜invoke name="NAME">...', "{{k}}"),
    ],
)
def test_the_format_is_the_one_that_the_template_writes(load, caplog, name, call, parameter):
    assert load(writing(call, parameter)).calls.name == name
    assert not caplog.text


def test_a_template_without_tools_or_with_unknown_calls_gets_a_warning(load, caplog):
    assert load(NO_TOOLS).calls.name == "hermes"
    assert "shows the model no tools" in caplog.text
    caplog.clear()
    unknown = writing("[TOOL_CALLS]NAME(...)", "{{k}}={{v}}")
    assert load(unknown, tool_call_parser="glm").calls.name == "glm"
    assert not caplog.text
    load(unknown)
    assert "--tool-call-parser" in caplog.text


def test_a_template_file_replaces_the_models_however_it_was_saved(load, tmp_path, caplog):
    saved = tmp_path / "saved.jinja"
    saved.write_text(HERMES.read_text(), encoding="utf-8-sig", newline="\r\n")
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": json.dumps({"a": "<é>"})}}
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "Wait.", "tool_calls": [call, call | {"id": "2"}]},
        *({"role": "tool", "tool_call_id": id, "content": id} for id in "12"),
    ]
    written = '\n<tool_call>\n{"name": "f", "arguments": {"a": "<é>"}}\n</tool_call>'
    for path in (HERMES, saved):
        template = load(NO_TOOLS, chat_template=path)
        assert template.calls.name == "hermes"
        assert template.render(read(CHAT, {"messages": messages}, False)).content == (
            "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
            f"<|im_start|>assistant\nWait.{written}{written}<|im_end|>\n<|im_start|>user\n"
            "<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response>\n"
            "Answer my question in a plain sentence, using this result.<|im_end|>\n<|im_start|>assistant\n"
        )
    assert not caplog.text


def test_flags_that_cannot_work_are_refused_by_name(load, tmp_path):
    (tmp_path / "empty.jinja").touch()
    for name in ("absent.jinja", "empty.jinja", "."):
        with pytest.raises(StartupError, match="--chat-template"):
            load(NO_TOOLS, chat_template=tmp_path / name)
    with pytest.raises(StartupError, match="--chat-template"):
        load(NO_TOOLS, dialect="v4", chat_template=HERMES)
    with pytest.raises(StartupError, match="--tool-call-parser glm"):
        load_template(ModelFiles(v4_folder()), tool_call_parser="glm")
