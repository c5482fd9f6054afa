"""What the scripts share: text to send, and a user that times a streamed reply on any of the three APIs."""

import json
import os
import random
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import requests
from locust import HttpUser, events
from locust.env import Environment
from locust.runners import WorkerRunner

from loadtest.workload import Corpus, Json

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_TOKENS = "tokens"  # the type of the rows that count them
CORPUS = Corpus(seed=0).take(2_000_000)


def text(chars: int) -> str:
    start = random.randrange(len(CORPUS) - chars)
    return CORPUS[start : start + chars]


@dataclass
class Reply:
    delta_times: list[float] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    error: str | None = "the stream ended early"

    def read(self, lines: Iterable[bytes]) -> None:
        for line in lines:
            if line == b"data: [DONE]":
                self.error = None
            elif line.startswith(b"data: "):
                event = json.loads(line[6:])
                inner = event.get("response") or event.get("message") or event
                if error := inner.get("error"):
                    self.error = f"in the stream: {error['message']}"
                    return
                self.usage |= inner.get("usage") or {}
                if event.get("type") in _LAST_EVENTS:
                    self.error = None
                elif _has_tokens(event):
                    self.delta_times.append(time.perf_counter())

    def tokens(self) -> dict[str, int]:
        usage = self.usage
        details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details") or {}
        read = usage.get("cache_read_input_tokens", 0)  # Anthropic leaves these out of input_tokens
        return {
            "prompt": usage.get("prompt_tokens") or usage["input_tokens"] + read,
            "cached": details.get("cached_tokens", read),
            "output": usage.get("completion_tokens") or usage["output_tokens"],
        }


def _has_tokens(event: Json) -> bool:
    if choices := event.get("choices"):
        return any(value for name, value in choices[0]["delta"].items() if name != "role")
    return event.get("type") == "content_block_delta" or event.get("type", "").endswith(".delta")


class StreamingUser(HttpUser):
    abstract = True
    host = "http://127.0.0.1:8000"
    expects_refusals = False

    def on_start(self) -> None:
        self.client.headers["authorization"] = f"Bearer {os.environ.get('FOREBAY_API_KEY', 'none')}"

    def stream(self, path: str, body: Json) -> None:
        body = {"model": "any", "stream": True, **body}
        if path == CHAT:
            body["stream_options"] = {"include_usage": True}
        data, reply = json.dumps(body), Reply()
        started = time.perf_counter()
        with self.client.post(
            path, data, headers={"content-type": "application/json"}, stream=True, catch_response=True
        ) as response:
            if (
                self.expects_refusals
                and response.status_code in (429, 503)
                and "retry-after" in response.headers
            ):
                response.request_meta["name"] = f"refused: {response.json()['error']['code']}"
                response.success()
                return
            if response.status_code != 200:
                response.failure(f"{response.status_code}: {response.text[:200] or response.error}")
                return
            try:
                reply.read(response.iter_lines(chunk_size=None))
            except requests.RequestException as error:
                reply.error = type(error).__name__
            response.request_meta["response_time"] = (time.perf_counter() - started) * 1000
            if reply.error:
                response.failure(reply.error)
                return
        self._report(path.rpartition("v1/")[2], started, reply)

    def _report(self, api: str, started: float, reply: Reply) -> None:
        """Straight into rows of their own, so that the aggregate still counts only requests."""
        stats, tokens, times = self.environment.stats, reply.tokens(), reply.delta_times
        for name, count in tokens.items():
            stats.get(name, _TOKENS).log(count, count)
        if times:
            stats.get(f"{api}: first token", "ms").log((times[0] - started) * 1000, 0)
        if len(times) > 1 and tokens["output"] > 1:
            gap_s = (times[-1] - times[0]) / (tokens["output"] - 1)
            stats.get(f"{api}: between tokens", "ms").log(gap_s * 1000, 0)
            stats.get(f"{api}: longest pause", "ms").log(max(b - a for a, b in pairwise(times)) * 1000, 0)
            stats.get(f"{api}: one stream", "tokens/s").log(1 / gap_s, 0)


def _print_token_rates(environment: Environment, **_: Any) -> None:
    total = environment.stats.total
    if total.last_request_timestamp and not isinstance(environment.runner, WorkerRunner):
        for (name, kind), row in environment.stats.entries.items():
            if kind == _TOKENS:
                rate = row.total_content_length / (total.last_request_timestamp - total.start_time)
                print(f"{name} tokens: {row.total_content_length}, {rate:.0f} a second")


events.quitting.add_listener(_print_token_rates)  # type: ignore[no-untyped-call]
