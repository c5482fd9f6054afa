"""A stream that is read without a pause, to show what a fault elsewhere costs an innocent client."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from loadtest.servers import wait_until

PATIENCE_S = 120
_BODY = {"prompt": "Once", "stream": True, "ignore_eos": True, "max_tokens": 500}


class PacedStream:
    """One long reply after another, read on a thread of its own. The engine's steps set the pace."""

    def __init__(self, url: str, key: str) -> None:
        self.longest_gaps_s: defaultdict[str, float] = defaultdict(float)  # by what went on meanwhile
        self.errors: list[str] = []
        self._client = httpx.Client(base_url=url, headers={"x-api-key": key}, timeout=PATIENCE_S)
        self._phase = ""
        self._last_token_at = 0.0
        self._replies = 0
        self._is_over = False
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> "PacedStream":
        self._thread.start()
        self._await_token()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over = True
        self._thread.join()
        self._client.close()

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        """Charge gaps to this phase, until the first token after its end."""
        self._phase = phase
        yield
        self._await_token()
        self._phase = ""

    @property
    def silence_s(self) -> float:
        return time.monotonic() - self._last_token_at

    def await_new_reply(self) -> None:
        """A reply survives the failure of only one scheduler."""
        replies = self._replies
        wait_until(lambda: self._replies > replies, PATIENCE_S)

    def _await_token(self) -> None:
        now = time.monotonic()
        wait_until(lambda: self._last_token_at > now, PATIENCE_S)

    def _run(self) -> None:
        while not self._is_over:
            try:
                self._read_reply()
            except (httpx.HTTPError, RuntimeError) as error:
                self.errors.append(f"{self._phase or 'between faults'}: {error!r:.200}")
                time.sleep(0.5)

    def _read_reply(self) -> None:
        with self._client.stream("POST", "/v1/completions", json=_BODY) as response:
            self._replies += 1
            has_ended = False
            for line in response.raise_for_status().iter_lines():  # to its end, which keeps the connection
                if self._is_over:
                    return
                has_ended |= line == "data: [DONE]"
                if line.startswith('data: {"error"'):
                    raise RuntimeError(line)
                if line.startswith("data:"):  # a keep-alive is no token
                    now, phase = time.monotonic(), self._phase
                    if phase:
                        self.longest_gaps_s[phase] = max(
                            self.longest_gaps_s[phase], now - self._last_token_at
                        )
                    self._last_token_at = now
        if not has_ended:
            raise RuntimeError("the stream stopped without an end")
