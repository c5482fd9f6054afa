import json

import pytest

from gateway.errors import InvalidRequest
from gateway.prompt.template import load_template
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles, fetch
from tests.prompt.support import CHAT, read

# Uses what real templates use: whitespace control, tojson, loop controls, generation blocks, special tokens.
FEATURES = """{{ bos_token }}
{% if tools %}
  {% for tool in tools %}{{ tool | tojson }}{{ tool.function.parameters | tojson(indent=2) }}{% endfor %}
{% endif %}
{% for message in messages %}
  {% if message.content == 'skip' %}{% continue %}{% endif %}
<{{ message.role }}{{ mood }}>{{ message.reasoning_content }}{{ message.tool_call_id }}
  {% generation %}{{ message.content | trim }}{% endgeneration %}
  {% for call in message.tool_calls %}
    {{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}
{{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}<assistant>{% if enable_thinking is not false %}<think>
{% endif %}{% endif %}"""
ONE_SYSTEM = """{% for message in messages %}
{% if message.role == 'system' and not loop.first %}{{ raise_exception('Too late. ') }}{% endif %}
{% if message.role == 'tool' %}{{ raise_exception('No tools. ' * 99) }}{% endif %}
[{{ message.role }}]{{ message.content }}{% endfor %}"""

TOOLS = [
    {"type": "function", "function": {"name": "f", "description": "<é>", "parameters": {"z": 1, "a": 2}}}
]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": {"z": "<é>", "a": [1]}}}
MESSAGES = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Hello {{ 1 }} "},
    {"role": "user", "content": "skip"},
    {"role": "assistant", "content": "", "reasoning_content": "Hm.", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "3"},
    {"role": "assistant", "content": "It is"},
]


@pytest.fixture(scope="module")
def smol():
    return fetch("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="module")
def tokenizer(smol):
    return pytest.importorskip("transformers").AutoTokenizer.from_pretrained(smol.folder)


def template_of(folder, source, **tokenizer_config):
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    return load_template(ModelFiles(folder))


def render(template, messages, **fields):
    return template.render(read(CHAT, {"messages": messages} | fields, template.default_thinking))


@pytest.mark.parametrize("source", [None, FEATURES])
def test_text_is_what_transformers_writes(smol, tokenizer, tmp_path, source):
    template = template_of(tmp_path, source, **smol.tokenizer_config) if source else load_template(smol)

    def theirs(messages, **options):
        return tokenizer.apply_chat_template(messages, chat_template=source, tokenize=False, **options)

    for messages in (MESSAGES[1:2], MESSAGES[:5], MESSAGES):
        assert render(template, messages).content == theirs(messages, add_generation_prompt=True)
        variables = {"enable_thinking": False, "mood": "!"}
        ours = render(template, messages, tools=TOOLS, chat_template_kwargs=variables)
        assert ours.content == theirs(messages, tools=TOOLS, add_generation_prompt=True, **variables)
    assert render(template, MESSAGES, continue_final_message=True).content == theirs(
        MESSAGES, continue_final_message=True
    )


def test_reply_starts_in_reasoning_only_when_the_template_opened_it(smol, tmp_path):
    template = template_of(tmp_path, FEATURES)
    assert template.default_thinking
    assert render(template, MESSAGES[:2]).in_reasoning
    assert not render(template, MESSAGES[:2], reasoning_effort="none").in_reasoning
    assert not render(
        load_template(smol), [{"role": "user", "content": "<think>"}], thinking=True
    ).in_reasoning


def test_late_system_message_reaches_a_template_that_would_refuse_it(tmp_path):
    roles = ["developer", "system", "user", "system", "assistant", "user"]
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert render(template_of(tmp_path, ONE_SYSTEM), messages).content == (
        "[system]0\n\n1[user]2\n\n<system-reminder>\n3\n</system-reminder>[assistant]4[user]5"
    )


@pytest.mark.parametrize(
    "source", [ONE_SYSTEM, "{{ messages[0].content + 1 }}", "{{ messages.__class__.__mro__ }}"]
)
def test_template_that_raises_or_leaves_its_sandbox_is_a_short_refusal(tmp_path, source):
    with pytest.raises(InvalidRequest, match="chat template") as refusal:
        render(template_of(tmp_path, source), MESSAGES)
    assert len(str(refusal.value)) < 300


def test_broken_template_stops_start_up_in_one_line(tmp_path):
    with pytest.raises(StartupError, match="broken at line 2"):
        template_of(tmp_path, "\n{% for %}")
