"""What the scripts share: text to send, and a user that times a streamed reply on any of the three APIs."""

import json
import math
import os
import random
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import count, pairwise
from typing import Any

import msgspec
import requests
from locust import HttpUser, events

import loadtest.locustfiles.report  # noqa: F401  # it hooks itself into locust
from loadtest.locustfiles.tally import RESULTS
from loadtest.workload import Corpus, Json

CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
CORPUS = Corpus(seed=0).take(2_000_000)
_user_numbers = count()


def text(chars: int) -> str:
    start = random.randrange(len(CORPUS) - chars)
    return CORPUS[start : start + chars]


@dataclass
class Reply:
    delta_times: list[float] = field(default_factory=list)
    usage: Json = field(default_factory=dict)
    error: str | None = "the stream ended early"

    def read(self, lines: Iterable[bytes], on_first_token: Callable[[], None]) -> None:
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
                    self.delta_times.append(time.monotonic())
                    if len(self.delta_times) == 1:
                        on_first_token()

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
        keys = os.environ.get("FOREBAY_API_KEY", "none").split(",")
        self.client.headers["authorization"] = f"Bearer {keys[next(_user_numbers) % len(keys)].strip()}"
        self.client.headers["content-type"] = "application/json"

    def stream(self, path: str, body: Json, *, is_measured: bool = True) -> Reply | None:
        """The reply, or None if there was no whole one."""
        body = {"model": self.environment.parsed_options.model, "stream": True, **body}
        if path == CHAT:
            body["stream_options"] = {"include_usage": True}
        data, reply = msgspec.json.encode(body), Reply()
        started = RESULTS.waiting_since[self] = time.monotonic()

        def on_first_token() -> None:
            del RESULTS.waiting_since[self]
            if is_measured:
                RESULTS.tally.first_token_s.append(time.monotonic() - started)

        try:
            is_whole = self._send(path, data, reply, on_first_token, started)
        finally:
            RESULTS.waiting_since.pop(self, None)
        if is_whole and is_measured:
            self._report(path.rpartition("v1/")[2], started, reply)
        return reply if is_whole else None

    def _send(
        self, path: str, data: bytes, reply: Reply, on_first_token: Callable[[], None], started: float
    ) -> bool:
        with self.client.post(path, data, stream=True, catch_response=True) as response:
            if (
                self.expects_refusals
                and response.status_code in (429, 503)
                and "retry-after" in response.headers
            ):
                response.request_meta["name"] = f"refused: {response.json()['error']['code']}"
                response.success()
                return False
            if response.status_code != 200:
                reply.error = f"{response.status_code}: {response.text[:200] or response.error}"
            else:
                try:
                    reply.read(response.iter_lines(chunk_size=None), on_first_token)
                except requests.RequestException as error:
                    reply.error = type(error).__name__
                finally:
                    response.close()  # a user that is stopped must free its place at the server
                response.request_meta["response_time"] = round((time.monotonic() - started) * 1000, 2)
            if reply.error:
                response.failure(reply.error)
                RESULTS.tally.failures += 1
                RESULTS.tally.first_token_s.append(math.inf)
            return not reply.error

    def _report(self, api: str, started: float, reply: Reply) -> None:
        tally, tokens, times = RESULTS.tally, reply.tokens(), reply.delta_times
        tally.replies += 1
        tally.prompt_tokens += tokens["prompt"]
        tally.cached_tokens += tokens["cached"]
        tally.output_tokens += tokens["output"]
        # Straight into rows of their own, so that locust's aggregate still counts only requests.
        stats = self.environment.stats

        def log(row: str, time_s: float) -> None:
            stats.get(f"{api}: {row}", "ms").log(round(time_s * 1000, 2), 0)  # the page shows every digit

        if times:
            log("first token", times[0] - started)
        if len(times) > 1 and tokens["output"] > 1:
            log("between tokens", (times[-1] - times[0]) / (tokens["output"] - 1))
            log("longest pause", max(b - a for a, b in pairwise(times)))


def _add_options(parser: Any) -> None:
    parser.add_argument("--model", default="any", help="The model to ask for, if the gateway has several")


events.init_command_line_parser.add_listener(_add_options)  # type: ignore[no-untyped-call]
