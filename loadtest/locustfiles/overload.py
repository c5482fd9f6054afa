"""More users than the schedulers hold. A refusal with Retry-After is right; a broken stream is a failure."""

from locust import constant, task

from loadtest.locustfiles.streaming import CHAT, StreamingUser, text


class Impatient(StreamingUser):
    wait_time = constant(0.1)  # far less than Retry-After asks
    expects_refusals = True

    @task
    def ask(self) -> None:
        messages = [{"role": "user", "content": text(8000)}]
        self.stream(CHAT, {"messages": messages, "max_tokens": 256, "ignore_eos": True})
