"""Coding agents on all three APIs. Each turn sends the whole history and one more tool result.

The history is scripted, so every model and every run gets the same kind of load.
"""

import json
import random

from locust import between, task

from loadtest.locustfiles.streaming import CHAT, CORPUS, MESSAGES, RESPONSES, StreamingUser, text
from loadtest.workload import NOUNS, VERBS, Json

TURNS = 40
MAX_TOKENS = 200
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
    abstract = True
    wait_time = between(0.2, 2)  # the tool runs
    path: str
    _turns = 0

    def body(self, history: list[Json]) -> Json:
        raise NotImplementedError

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        raise NotImplementedError

    @task
    def work(self) -> None:
        if self._turns % TURNS == 0:
            self._history: list[Json] = [{"role": "user", "content": text(600)}]
        self._turns += 1
        self.stream(self.path, self.body(self._history))
        result = text(min(60_000, round(3000 * random.lognormvariate(0, 1))))
        self._history += self.turn(f"call_{self._turns}", text(300), result)


class ChatAgent(Agent):
    path = CHAT

    def body(self, history: list[Json]) -> Json:
        return {
            "messages": [{"role": "system", "content": SYSTEM}, *history],
            "tools": [{"type": "function", "function": {**tool, "parameters": SCHEMA}} for tool in TOOLS],
            "max_tokens": MAX_TOKENS,
        }

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        call = {"id": call_id, "type": "function", "function": CALL}
        return [
            {"role": "assistant", "reasoning_content": thought, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]


class MessagesAgent(Agent):
    path = MESSAGES

    def body(self, history: list[Json]) -> Json:
        tools = [{**tool, "input_schema": SCHEMA} for tool in TOOLS]
        return {"messages": history, "system": SYSTEM, "tools": tools, "max_tokens": MAX_TOKENS}

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        thinking = {"type": "thinking", "thinking": thought, "signature": ""}
        call = {"type": "tool_use", "id": call_id, "name": NAME, "input": INPUT}
        return [
            {"role": "assistant", "content": [thinking, call]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call_id, "content": result}]},
        ]


class ResponsesAgent(Agent):
    path = RESPONSES

    def body(self, history: list[Json]) -> Json:
        tools = [{"type": "function", **tool, "parameters": SCHEMA} for tool in TOOLS]
        return {"instructions": SYSTEM, "input": history, "tools": tools, "max_output_tokens": MAX_TOKENS}

    def turn(self, call_id: str, thought: str, result: str) -> list[Json]:
        return [
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": thought}]},
            {"type": "function_call", "call_id": call_id, **CALL},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
