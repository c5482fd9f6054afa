"""The gateway under test, as the checks reach it."""

import json
import ssl
import time
import uuid
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from urllib.parse import quote

import httpx
from click import ClickException
from msgspec import Struct

from gateway.agent_settings import NO_KEY
from gateway.commands import connect
from gateway.commands.check.results import Failed
from gateway.errors import excerpt
from gateway.json_types import JsonObject

CHAT = "/v1/chat/completions"
TIMEOUT_S = 300  # for the answer's first byte, and between two of a stream
REPLY_TOKENS, REASONING_REPLY_TOKENS = 256, 4096
MAX_WAIT_FOR_ROOM_S = 30

_ADVICE_BY_STATUS = {
    400: "the message names the cause; docs/troubleshooting.md has more on it",
    404: "have the proxy in front of the gateway pass on every route",
    413: "raise the limit on a body's size, in the gateway or in the proxy in front of it",
    429: "use a key that has not reached its limits",
}
_SEE_THE_LOGS = "see /server_info, and the logs of the gateway and the scheduler"


class Scheduler(Struct):
    max_running_requests: int = 0
    graph_prefill_steps: int = 0
    eager_prefill_steps: int = 0


class ServerInfo(Struct):
    served_model_name: str
    context_length: int
    max_req_input_len: int
    engine: str | None
    cuda_graph_prefill_max_context: int | None
    schedulers: list[Scheduler]


@dataclass
class Reply:
    """A streamed Chat Completions reply, put together."""

    message: JsonObject
    finish: str | None
    prompt_tokens: int
    cached_tokens: int
    first_token_s: float

    @property
    def text(self) -> str:
        return str(self.message["content"])

    @property
    def reasoning(self) -> str:
        return str(self.message.get("reasoning_content", ""))


def user(text: str) -> JsonObject:
    return {"role": "user", "content": text}


def new_salt() -> str:
    """Under a new cache salt no prefix is cached, so a prompt can be the same in every run."""
    return uuid.uuid4().hex


class Deployment:
    """Sends requests for one model, and turns whatever goes wrong with one into `Failed`."""

    def __init__(self, typed_url: str, typed_key: str, model: str | None) -> None:
        self.url, self._key = connect.root_url(typed_url), connect.tidy_key(typed_key)
        self._query = "" if model is None else f"?model={quote(model, safe='', errors='replace')}"
        connect.get_json(self.url, f"/ready{self._query}", self._key, Struct)
        self.info = self.read_info()
        if model is not None and model.strip().casefold() != self.info.served_model_name.casefold():
            # The gateway answers any name, so a slip of the pen would check another model.
            served = excerpt(self.info.served_model_name, 100)
            raise ClickException(f"--model: {excerpt(model)} is no model's own name; it would reach {served}")
        self.has_reasoned = False
        # No proxy from the environment, and no redirects: the key goes only where the user said.
        self._http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self._key or NO_KEY}"},
            timeout=TIMEOUT_S,
            trust_env=False,
            verify=ssl.create_default_context(),
        )

    def close(self) -> None:
        self._http.close()

    @property
    def reply_tokens(self) -> int:
        """Room for a short answer, after the reasoning if the model has any."""
        return REASONING_REPLY_TOKENS if self.has_reasoned or self.has_thinking_switch else REPLY_TOKENS

    @cached_property
    def has_thinking_switch(self) -> bool:
        on, off = (
            self.post(f"{CHAT}/render", messages=[user("Hello")], enable_thinking=switch)["prompt"]
            for switch in (True, False)
        )
        return bool(on != off)

    def read_info(self) -> ServerInfo:
        return connect.get_json(self.url, f"/server_info{self._query}", self._key, ServerInfo)

    def post(self, path: str, **body: object) -> Any:
        with self._response(path, body) as response:
            response.read()
            return response.json()

    def abort(self, rid: str) -> bool:
        """Whether a scheduler still had the request."""
        with self._response("/abort_request", {"rid": rid}, also=404) as response:
            # Any other 404 comes from a proxy that does not pass the route on.
            if b"rid: " not in response.read() and response.is_error:
                raise _refusal(response)
            return response.is_success

    def events(self, path: str, **body: object) -> Generator[JsonObject, None, None]:
        """The data of a stream's events. Closing the iterator closes the connection."""
        with self._response(path, {**body, "stream": True}) as response:
            # Not `iter_lines`, which also cuts at Unicode's line separators inside a JSON string.
            rest = b""
            for data in response.iter_bytes():
                *lines, rest = (rest + data).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = json.loads(line.removeprefix(b"data: "))
                        if error := event.get("error") or event.get("response", {}).get("error"):
                            raise Failed(
                                f"the stream failed: {excerpt(error['message'], 300)}", _SEE_THE_LOGS
                            )
                        yield event

    def chat(self, messages: list[JsonObject], **fields: object) -> Reply:
        fields = {"temperature": 0, "max_tokens": self.reply_tokens, **fields}
        message: JsonObject = {"role": "assistant", "content": ""}
        usage: JsonObject = {}
        finish, first_token_s, started = None, None, time.monotonic()
        for event in self.events(CHAT, messages=messages, stream_options={"include_usage": True}, **fields):
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                finish = choice.get("finish_reason") or finish
                if (_add_delta(message, choice["delta"]) or finish) and first_token_s is None:
                    first_token_s = time.monotonic() - started
        if not usage or first_token_s is None:
            raise Failed(
                "the stream was cut short", "have the proxy in front of the gateway keep streams open"
            )
        self.has_reasoned |= "reasoning_content" in message
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        return Reply(message, finish, usage["prompt_tokens"], cached_tokens, first_token_s)

    @contextmanager
    def _response(self, path: str, body: JsonObject, also: int = 200) -> Iterator[httpx.Response]:
        """A successful response, or one with the status `also`. It waits a while if there is no room."""
        body = {"model": self.info.served_model_name, **body}
        deadline = time.monotonic() + MAX_WAIT_FOR_ROOM_S
        try:
            while True:
                with self._http.stream("POST", path, json=body) as response:
                    if response.status_code in (200, also):
                        yield response
                        return
                    response.read()
                wait = response.headers.get("retry-after", "")
                if not wait.isdecimal() or time.monotonic() + int(wait) > deadline:
                    raise _refusal(response)
                time.sleep(max(1, int(wait)))
        except httpx.TimeoutException:
            raise Failed(f"{path} was silent for {TIMEOUT_S} s", _SEE_THE_LOGS) from None
        except httpx.HTTPError as error:
            raise Failed(f"the connection failed: {excerpt(str(error), 200)}", _SEE_THE_LOGS) from None


def _add_delta(message: JsonObject, delta: JsonObject) -> bool:
    """False if it holds nothing that the model wrote."""
    texts = [key for key in ("content", "reasoning_content") if delta.get(key)]
    for key in texts:
        message[key] = message.get(key, "") + delta[key]
    for part in delta.get("tool_calls") or ():
        calls = message.setdefault("tool_calls", [])
        if part["index"] == len(calls):
            function = {"name": part["function"]["name"], "arguments": ""}
            calls.append({"id": part["id"], "type": "function", "function": function})
        calls[part["index"]]["function"]["arguments"] += part["function"].get("arguments", "")
    return bool(texts or delta.get("tool_calls"))


def _refusal(response: httpx.Response) -> Failed:
    try:
        message = response.json()["error"]["message"]
    except (ValueError, LookupError, TypeError):
        message = response.text
    advice = _ADVICE_BY_STATUS.get(response.status_code, _SEE_THE_LOGS)
    return Failed(f"HTTP {response.status_code}: {excerpt(message, 300)}", advice)
