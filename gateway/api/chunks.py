"""The frame that Chat Completions and Completions put around their choices."""

import time
from typing import Any

from msgspec import Struct

from gateway.api.openai import DONE, KEEP_ALIVE, error_event, usage_body
from gateway.errors import RequestError
from gateway.generation.generation import Generation
from gateway.http.exchange import to_json


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class ChunkWriter:
    """All of a `Writer` but the choices themselves."""

    def __init__(
        self, generation: Generation, *, prefix: str, model: str, options: StreamOptions | None
    ) -> None:
        self._generation = generation
        self._head = {"id": f"{prefix}-{generation.id}", "created": int(time.time()), "model": model}
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.include_usage and options.continuous_usage_stats)
        self._opening = b""

    def keep_alive(self) -> bytes:
        return KEEP_ALIVE

    def close(self) -> bytes:
        return self._chunk(b"", usage=True) + DONE if self._final_usage else DONE

    def fail(self, error: RequestError) -> bytes:
        return error_event(error)

    def _begin_stream(self, kind: str) -> None:
        # Written once: a chunk then costs only its choice.
        self._opening = b'data: %b,"choices":[' % to_json({**self._head, "object": kind})[:-1]

    def _chunk(self, choice_json: bytes, *, usage: bool = False) -> bytes:
        if usage or self._running_usage:
            return b'%b%b],"usage":%b}\n\n' % (
                self._opening,
                choice_json,
                to_json(usage_body(self._generation.usage())),
            )
        return b"%b%b]}\n\n" % (self._opening, choice_json)

    def _answer(self, kind: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            **self._head,
            "object": kind,
            "choices": choices,
            "usage": usage_body(self._generation.usage()),
        }
