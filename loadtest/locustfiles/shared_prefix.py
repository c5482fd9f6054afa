"""512 questions of 4,096 tokens behind one system prompt of 61,440, with 500 tokens out and 32 at once."""

from threading import Lock
from typing import Any

import requests
from locust import LoadTestShape, task
from locust.exception import StopUser

from loadtest.locustfiles.streaming import CHAT, CORPUS, StreamingUser

SYSTEM_TOKENS, QUESTION_TOKENS, OUTPUT_TOKENS = 61_440, 4096, 500
PROMPTS, AT_ONCE = 512, 32


class Asker(StreamingUser):
    """The server's own tokenizer cuts the text to length. Those calls are not measured."""

    ids: list[int]
    system = ""
    preparing = Lock()
    started = 0

    def on_start(self) -> None:
        super().on_start()
        with Asker.preparing:
            if not Asker.system:
                Asker.ids = self._call("/tokenize", prompt=CORPUS, add_special_tokens=False)["tokens"]
                Asker.system = self._call("/detokenize", tokens=Asker.ids[:SYSTEM_TOKENS])["text"]

    @task
    def ask(self) -> None:
        if Asker.started == PROMPTS:
            raise StopUser
        Asker.started += 1
        start = SYSTEM_TOKENS + Asker.started * ((len(self.ids) - SYSTEM_TOKENS - QUESTION_TOKENS) // PROMPTS)
        question = self._call("/detokenize", tokens=self.ids[start : start + QUESTION_TOKENS])["text"]
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": question}]
        self.stream(CHAT, {"messages": messages, "max_tokens": OUTPUT_TOKENS, "ignore_eos": True})

    def _call(self, path: str, **body: Any) -> Any:
        answer = requests.post(f"{self.host}{path}", json=body, headers=self.client.headers, timeout=60)
        answer.raise_for_status()
        return answer.json()


class UntilAllAreAnswered(LoadTestShape):
    def tick(self) -> tuple[int, float] | None:
        # A user stops when no question is left, or when it cannot reach the server.
        if self.get_run_time() > 5 and not self.get_current_user_count():  # type: ignore[no-untyped-call]
            Asker.started = 0
            return None
        return AT_ONCE, AT_ONCE
