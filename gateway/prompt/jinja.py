"""A model's own chat template, given what transformers gives it."""

import json
from collections.abc import Hashable
from datetime import datetime
from itertools import groupby
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gateway.conversation.turns import (
    Assistant,
    Conversation,
    Developer,
    LoadedTools,
    Setup,
    System,
    Tool,
    ToolCall,
    ToolResult,
    User,
)
from gateway.errors import InvalidRequest
from gateway.formats.choosing import format_of
from gateway.formats.interface import CallFormat
from gateway.json_types import JsonObject
from gateway.prompt.constraint import constrain
from gateway.prompt.deepseek import reminder
from gateway.prompt.dialects import DIALECTS, DSML, GAP, THINK_OPEN
from gateway.prompt.interface import Prompt
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Constraint

NAMES = DIALECTS["v4"]  # how a tool's name is joined to its namespace
# Put after the text to continue, so that the cut is found whatever the template writes around it.
CUT = "\ue000forebay:cut\ue000"
SAMPLE_TOOL = Tool("sample_tool", "A sample.", {"type": "object", "properties": {"key": {"type": "string"}}})


def read_sources(files: ModelFiles) -> dict[str, str]:
    """A folder's templates by name. Most have only `default`; some add `tool_use`."""
    path = files.folder / "chat_template.jinja"
    if path.is_file():
        return {"default": path.read_text(encoding="utf-8-sig", errors="replace")}
    source = files.tokenizer_config.get("chat_template")
    if isinstance(source, list):
        return {entry["name"]: entry["template"] for entry in source}
    return {"default": source} if source else {}


class JinjaTemplate:
    """Renders a conversation with a Jinja template, and learns what that can do by rendering samples."""

    name = "jinja"
    may_open_reasoning = True

    def __init__(self, sources: dict[str, str], tokenizer_config: JsonObject) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _Generation]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": _now}
        try:
            self._plain = environment.from_string(sources["default"])
            self._with_tools = (
                environment.from_string(sources["tool_use"]) if "tool_use" in sources else self._plain
            )
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(
                f"the model's chat template is broken at line {error.lineno}: {error.message}"
            ) from error
        self._knows_developer = "developer" in sources["default"]
        self._special_tokens = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in tokenizer_config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        hello = [{"role": "user", "content": "Hello"}]
        self.default_thinking = self._probe(hello, {}) != self._probe(hello, _thinking(False))
        self._shows_late_system = CUT in self._probe([*hello, {"role": "system", "content": CUT}], {})
        self.shows_tools = SAMPLE_TOOL.name in self._probe(hello, {}, SAMPLE_TOOL)
        self.written_calls = self._written_calls()
        self.calls: CallFormat = self.written_calls or NAMES.calls

    def tool_name(self, tool: Tool) -> str:
        return NAMES.qualify(tool.name, tool.namespace)

    def constraint(self, setup: Setup) -> Constraint | None:
        return constrain(setup, self.calls, self.tool_name, in_block=False)

    def resume(self, conversation: Conversation, state: Hashable) -> None:
        """Any turn may change any part of the prompt."""

    def render(self, conversation: Conversation) -> Prompt:
        setup = conversation.setup
        turns = [System(setup.system), *conversation.turns] if setup.system else conversation.turns
        messages = [self._message(turn) for turn in turns if not isinstance(turn, LoadedTools)]
        if not self._shows_late_system and any(
            each["role"] in ("system", "developer") for each in messages[1:]
        ):
            messages = _with_one_system(messages)
        if conversation.continue_final:
            messages[-1]["content"] += CUT
        variables = setup.template_arguments | _thinking(setup.thinking)
        text = self._apply(
            messages, [self._tool(tool) for tool in setup.tools], variables, not conversation.continue_final
        )
        if not conversation.continue_final:
            return Prompt(text, in_reasoning=text[-64:].rstrip().endswith(THINK_OPEN))
        text, found, _ = text.rpartition(CUT)
        if not found:
            raise InvalidRequest(
                "messages: the model's chat template cannot continue a final assistant message"
            )
        return Prompt(text)

    def _apply(
        self, messages: list[JsonObject], tools: list[JsonObject], variables: JsonObject, add_header: bool
    ) -> str:
        template = self._with_tools if tools else self._plain
        given = {"messages": messages, "tools": tools or None, "add_generation_prompt": add_header}
        try:
            return template.render({"documents": None} | variables | self._special_tokens | given)
        except Exception as error:  # a template is a program, and a conversation can make it raise anything
            raise InvalidRequest(
                f"messages: the model's chat template refused them: {str(error)[:200]}"
            ) from None

    def _written_calls(self) -> CallFormat | None:
        """The format in which the template writes a past call, if it is a known one."""
        call = ToolCall("sample123", SAMPLE_TOOL.name, {"key": "value"})
        turns = User(CUT), Assistant(calls=(call,)), ToolResult(call.id, "done")
        text = self._probe([self._message(turn) for turn in turns], {}, SAMPLE_TOOL).partition(CUT)[2]
        dsml = (dialect.calls for dialect in DIALECTS.values() if f"<{DSML}{dialect.block}>" in text)
        return next(dsml, None) or format_of(text, call.name, "key")

    def _probe(self, messages: list[JsonObject], variables: JsonObject, *tools: Tool) -> str:
        try:
            return self._apply(messages, [self._tool(tool) for tool in tools], variables, True)
        except InvalidRequest:
            return ""

    def _tool(self, tool: Tool) -> JsonObject:
        function = {
            "name": self.tool_name(tool),
            "description": tool.description,
            "parameters": tool.parameters,
        }
        return {"type": "function", "function": function}

    def _message(self, turn: System | Developer | User | Assistant | ToolResult) -> JsonObject:
        if isinstance(turn, Assistant):
            return _assistant(turn)
        if isinstance(turn, ToolResult):
            return {"role": "tool", "tool_call_id": turn.call_id, "content": turn.text}
        if isinstance(turn, User):
            return {"role": "user", "content": turn.text}
        is_developer = isinstance(turn, Developer) and self._knows_developer
        return {"role": "developer" if is_developer else "system", "content": turn.text}


def _with_one_system(messages: list[JsonObject]) -> list[JsonObject]:
    """For a template that would refuse or drop the system messages that agents send in mid-conversation."""
    kept: list[JsonObject] = []
    for is_prose, group in groupby(messages, lambda message: message["role"] not in ("assistant", "tool")):
        if not is_prose:
            kept += group
            continue
        leading: list[str] = []
        texts: list[str] = []
        for message in group:
            if message["role"] == "user":
                texts.append(message["content"])
            elif kept or texts:
                texts.append(reminder(message["content"]))
            else:
                leading.append(message["content"])
        for role, parts in (("system", leading), ("user", texts)):
            if parts:
                kept.append({"role": role, "content": GAP.join(parts)})
    return kept


def _assistant(turn: Assistant) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": turn.content}
    if turn.reasoning:
        message["reasoning_content"] = turn.reasoning
    for call in turn.calls:
        arguments = {"arguments": call.arguments} if isinstance(call.arguments, str) else call.arguments
        function = {"name": NAMES.qualify(call.name, call.namespace), "arguments": arguments}
        message.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return message


def _thinking(on: bool) -> JsonObject:
    return {"enable_thinking": on, "thinking": on}


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(format: str) -> str:
    return datetime.now().strftime(format)


class _Generation(Extension):
    """`{% generation %}` marks an assistant's text for training, and writes just that text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it so)

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
