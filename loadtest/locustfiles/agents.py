"""Coding agents on all three APIs. Each turn sends the whole history and one more tool result.

The history is scripted, so every model and every run gets the same kind of load.
"""

import json
import random
import sys
import uuid
from typing import Any

from locust import events, task

from loadtest.locustfiles.streaming import CHAT, CORPUS, MESSAGES, RESPONSES, StreamingUser, text
from loadtest.locustfiles.tally import RESULTS
from loadtest.workload import NOUNS, VERBS, Json

MAX_CONTEXT_TOKENS = 1_048_576
HEAD_TOKENS = 12_000  # of the system text and the tools, rounded up
CHARS_PER_TOKEN, MIN_CHARS_PER_TOKEN = 3.3, 2.0  # of source code
TURNS_PER_REQUEST = 10  # a person's request
SYSTEM = CORPUS[:24_000]
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
TOOLS = [
    {"name": f"{verb}_{noun}", "description": f"Call this to {verb} a {noun}. " * 20}
    for verb in VERBS
    for noun in NOUNS
]
NAME, INPUT = TOOLS[0]["name"], {"path": "src/main.py"}
CALL = {"name": NAME, "arguments": json.dumps(INPUT)}


class Agent(StreamingUser):
    """It works through one task after another, each until its context is full."""

    abstract = True
    path: str

    def body(self, history: list[Json], max_tokens: int) -> Json:
        raise NotImplementedError

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        raise NotImplementedError

    def on_start(self) -> None:
        """Join at a random point of a task. That request is cold, so it is not measured."""
        super().on_start()
        self._options = self.environment.parsed_options
        self._begin_task()
        chars = random.uniform(0, 0.9) * (self._options.context_tokens - HEAD_TOKENS) * CHARS_PER_TOKEN
        while (turn := self._next_turn()) and (chars := chars - len(json.dumps(turn))) > 0:
            self._history += turn
        self._ask(is_measured=False)
        RESULTS.warm_agents.add(self)
        self.wait()  # type: ignore[no-untyped-call]

    def on_stop(self) -> None:
        RESULTS.warm_agents.discard(self)

    @task
    def work(self) -> None:
        self._ask(is_measured=True)

    def wait_time(self) -> float:
        is_persons_turn = self._options.person_pause_s and random.random() < 1 / TURNS_PER_REQUEST
        mean_s: float = self._options.person_pause_s if is_persons_turn else self._options.tool_pause_s
        return mean_s * random.uniform(0.2, 1.8)

    def _begin_task(self) -> None:
        self._history: list[Json] = [{"role": "user", "content": text(600)}]
        self.client.headers["x-session-id"] = uuid.uuid4().hex

    def _next_turn(self) -> list[Json]:
        thought = text(round(self._options.reply_tokens * CHARS_PER_TOKEN))
        result = text(min(60_000, round(3000 * random.lognormvariate(0, 1))))
        return self.turn(f"call_{len(self._history)}", thought, result)

    def _ask(self, *, is_measured: bool) -> None:
        reply_tokens = self._options.reply_tokens
        body = self.body(self._history, reply_tokens) | {"ignore_eos": True}
        reply, turn = self.stream(self.path, body, is_measured=is_measured), self._next_turn()
        if reply is None:
            return  # the same turn is tried again
        needed = reply.tokens()["prompt"] + len(json.dumps(turn)) / MIN_CHARS_PER_TOKEN + reply_tokens
        if needed < self._options.context_tokens:
            self._history += turn
        else:
            self._begin_task()


class ChatAgent(Agent):
    path = CHAT

    def body(self, history: list[Json], max_tokens: int) -> Json:
        return {
            "messages": [{"role": "system", "content": SYSTEM}, *history],
            "tools": [{"type": "function", "function": {**tool, "parameters": SCHEMA}} for tool in TOOLS],
            "max_tokens": max_tokens,
        }

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        call = {"id": call_id, "type": "function", "function": CALL}
        return [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]


class MessagesAgent(Agent):
    path = MESSAGES

    def body(self, history: list[Json], max_tokens: int) -> Json:
        tools = [{**tool, "input_schema": SCHEMA} for tool in TOOLS]
        options = {"max_tokens": max_tokens, "thinking": {"type": "adaptive"}}
        return {"messages": history, "system": SYSTEM, "tools": tools, **options}

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        thinking = {"type": "thinking", "thinking": thought, "signature": ""}
        call = {"type": "tool_use", "id": call_id, "name": NAME, "input": INPUT}
        return [
            {"role": "assistant", "content": [thinking, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]


class ResponsesAgent(Agent):
    path = RESPONSES

    def body(self, history: list[Json], max_tokens: int) -> Json:
        tools = [{"type": "function", **tool, "parameters": SCHEMA} for tool in TOOLS]
        options = {"max_output_tokens": max_tokens, "store": False}
        return {"instructions": SYSTEM, "input": history, "tools": tools, **options}

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        return [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
            {"type": "function_call", "call_id": call_id, **CALL},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]


def _add_options(parser: Any) -> None:
    add = parser.add_argument
    add("--context-tokens", type=int, default=60_000, help="A task ends when its history is this long")
    add("--reply-tokens", type=int, default=200, help="The length of each reply")
    add("--tool-pause-s", type=float, default=1.0, help="The mean time that a tool runs")
    add("--person-pause-s", type=float, default=0.0, help="A person's mean pause, at one turn in ten")


def _check_options(environment: Any, **_: Any) -> None:
    options = environment.parsed_options
    if not 2 * HEAD_TOKENS <= options.context_tokens <= MAX_CONTEXT_TOKENS:
        sys.exit(f"--context-tokens must be from {2 * HEAD_TOKENS} to {MAX_CONTEXT_TOKENS}")
    if not 1 <= options.reply_tokens <= (most := options.context_tokens // 10):
        sys.exit(f"--reply-tokens must be from 1 to {most}, a tenth of --context-tokens")
    if min(options.tool_pause_s, options.person_pause_s) < 0:
        sys.exit("--tool-pause-s and --person-pause-s cannot be negative")


_hooks: Any = events
_hooks.init_command_line_parser.add_listener(_add_options)
_hooks.init.add_listener(_check_options)
