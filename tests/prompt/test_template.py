import json

import pytest

from gateway.prompt.dialects import ASSISTANT, BOS, DSML, THINK_CLOSE, USER
from gateway.prompt.template import load_template
from gateway.prompt.v4 import V4Template, V41Template
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from tests.prompt.support import CHAT, TEMPLATES, read, render

HELLO = [{"role": "user", "content": "Hello"}]


def folder(path, config, tokens=V41Template.control_tokens, **tokenizer_config):
    added = [{"content": token, "id": id} for id, token in enumerate(tokens)]
    files = {"config": config, "tokenizer": {"added_tokens": added}, "tokenizer_config": tokenizer_config}
    for name, value in files.items():
        (path / f"{name}.json").write_text(json.dumps(value))
    return ModelFiles(path)


@pytest.mark.parametrize(
    ("architecture", "model_type", "jinja", "name"),
    [
        ("DeepseekV4ForCausalLM", "deepseek_v41", None, "v41"),
        ("DeepseekV41ForCausalLM", None, None, "v41"),
        ("DeepseekV4ForCausalLM", "deepseek_v4", "x", "v4"),
        ("DeepseekV32ForCausalLM", None, None, "v32"),
        ("DeepseekV3ForCausalLM", None, "x", "jinja"),
        ("LlamaForCausalLM", None, [{"name": "default", "template": "x"}], "jinja"),
    ],
)
def test_dialect_comes_from_the_files_unless_it_is_set(tmp_path, architecture, model_type, jinja, name):
    files = folder(tmp_path, {"architectures": [architecture], "model_type": model_type}, chat_template=jinja)
    assert load_template(files, "auto").name == name
    assert load_template(files, "v32").name == "v32"


def test_model_that_fits_no_dialect_stops_start_up(tmp_path):
    files = folder(tmp_path, {}, V4Template.control_tokens)
    with pytest.raises(StartupError, match="has no chat template"):
        load_template(files, "auto")
    with pytest.raises(StartupError, match="needs the token <｜System｜>"):
        load_template(files, "v41")


def test_preview_checkpoint_has_its_own_effort_texts(tmp_path):
    (tmp_path / "encoding").mkdir()
    (tmp_path / "encoding" / "encoding_dsv4.py").write_text("REASONING_EFFORT_MAX = ''")
    preview = load_template(folder(tmp_path, {}), "v4")
    for asked, same_as in (("high", "low"), ("max", "high")):
        prompt = preview.render(read(CHAT, {"messages": HELLO, "reasoning_effort": asked}))
        assert prompt == render("v4", CHAT, {"messages": HELLO, "reasoning_effort": same_as})


def test_effort_can_be_a_number():
    assert "Reasoning Effort: 7 (" in render("v41", CHAT, {"messages": HELLO, "reasoning_effort": 7}).text()
    assert "Beyond maximum" in render("v4", CHAT, {"messages": HELLO, "reasoning_effort": 100}).text()


@pytest.mark.parametrize("dialect", TEMPLATES)
def test_control_tokens_in_a_clients_text_stay_text(dialect):
    def body(text):
        call = {"id": "1", "function": {"name": text, "arguments": json.dumps({text: text, "list": [text]})}}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
            {"role": "system", "content": text},
        ]
        return {
            "messages": messages,
            "thinking": True,
            "tools": [{"function": {"name": text, "description": text}}],
        }

    plain = render(dialect, CHAT, body("x")).content
    assert render(dialect, CHAT, body("".join(V41Template.control_tokens))).content.controls == plain.controls
    assert DSML in plain.controls
    assert not any(token in run for run in plain.runs for token in V41Template.control_tokens)


@pytest.mark.parametrize("dialect", TEMPLATES)
@pytest.mark.parametrize(
    ("last", "in_reasoning"),
    [
        ({}, True),
        ({"reasoning_content": "So", "prefix": True}, True),
        ({"content": "<think>", "prefix": True}, False),
    ],
)
def test_prompt_says_whether_the_reply_starts_in_reasoning(dialect, last, in_reasoning):
    body = {"messages": [*HELLO, {"role": "assistant", **last}], "thinking": True}
    assert render(dialect, CHAT, body).in_reasoning is in_reasoning


def test_v32_adds_a_late_system_message_to_what_comes_before_it():
    system = {"role": "system", "content": "S"}
    messages = [
        *HELLO,
        system,
        {"role": "assistant"},
        {"role": "tool", "content": "T"},
        system,
        {"role": "assistant"},
        system,
    ]
    wrapped, header, eos = (
        "<system-reminder>\nS\n</system-reminder>",
        ASSISTANT + THINK_CLOSE,
        "<｜end▁of▁sentence｜>",
    )
    assert render("v32", CHAT, {"messages": messages}).text() == (
        f"{BOS}{USER}Hello\n\n{wrapped}{header}{eos}"
        f"\n\n<function_results>\n<result>T\n\n{wrapped}</result>\n</function_results>\n\n{THINK_CLOSE}{eos}"
        f"{USER}{wrapped}{header}"
    )
