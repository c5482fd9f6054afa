"""What the operator's settings add to a conversation's request."""

import re
from typing import Any

import msgspec
from msgspec.structs import replace
from tokenizers import Tokenizer

from gateway.admission.sampling import SamplingFields
from gateway.conversation.turns import Setup
from gateway.errors import InvalidRequest, excerpt
from gateway.generation.turn import TurnRules
from gateway.prompt.dialects import THINK_CLOSE
from gateway.prompt.interface import Template
from gateway.settings.fields import GatewaySettings
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Constraint, EngineInfo

OVERRIDABLE = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
)


class TurnPolicy:
    """The operator's thinking budget, sampling while thinking, loop closing and strict tools."""

    def __init__(self, settings: GatewaySettings, files: ModelFiles, tokenizer: Tokenizer) -> None:
        self._strict_tools = settings.strict_tools
        self._thinking_sampling = read_overrides(settings.thinking_sampling)
        self._rules = TurnRules(
            think_close=tokenizer.encode(THINK_CLOSE, add_special_tokens=False).ids,
            eos_ids=files.eos_ids,
            closes_loops=settings.close_reasoning_loops,
            thinking_budget=settings.default_thinking_budget,
        )

    def sampling(self, asked: SamplingFields, setup: Setup) -> SamplingFields:
        overrides = self._thinking_sampling
        return replace(asked, **overrides) if overrides and setup.thinking else asked

    def holds_calls(self, setup: Setup, asked: SamplingFields, engine: EngineInfo | None) -> bool:
        """Whether `--strict-tools` applies. A grammar would clash with a client that sets a reply's end."""
        if not (self._strict_tools and setup.tools) or asked.min_tokens or asked.ignore_eos:
            return False
        return engine is not None and "constraints" in engine.capabilities

    def rules(self, asked: SamplingFields, *, continues_text: bool) -> TurnRules:
        is_one_of_many = (asked.n or 1) > 1
        if asked.thinking_budget is None and not continues_text and not is_one_of_many:
            return self._rules
        return self._rules._replace(
            thinking_budget=self._rules.thinking_budget if asked.thinking_budget is None else None,
            may_be_empty=continues_text,
            is_one_of_many=is_one_of_many,
        )


def strict_grammars(template: Template, setup: Setup) -> list[Constraint]:
    """For `--strict-tools`, best first: one that holds calls to their schemas, and one only to their form."""
    held = replace(setup, holds_calls=True)

    def grammar(setup: Setup) -> Constraint | None:
        try:
            return template.constraint(setup)
        except InvalidRequest:
            return None

    tools = [replace(tool, strict=True) for tool in setup.tools]
    strict = grammar(replace(held, tools=tuple(tools)))
    if strict is None:
        tools = [
            tool if grammar(replace(held, tools=(tool,))) else asked
            for tool, asked in zip(tools, setup.tools, strict=True)
        ]
        strict = grammar(replace(held, tools=tuple(tools)))
    return [each for each in dict.fromkeys([strict, grammar(held)]) if each]


def read_overrides(given: tuple[str, ...]) -> dict[str, Any]:
    """The values of `--thinking-sampling`, checked as a request's would be."""
    overrides = {}
    for pair in re.sub(r"\s*=\s*", "=", " ".join(given)).replace(",", " ").split():
        name, _, value = pair.lower().partition("=")
        name, where = name.replace("-", "_"), f"--thinking-sampling has {excerpt(pair)}"
        if name not in OVERRIDABLE or value in ("", "null"):
            raise StartupError(f"{where}: write NAME=VALUE, where NAME is one of {', '.join(OVERRIDABLE)}")
        try:
            overrides[name] = getattr(msgspec.convert({name: value}, SamplingFields, strict=False), name)
        except msgspec.ValidationError as error:
            raise StartupError(f"{where}: {error}") from None
    return overrides
