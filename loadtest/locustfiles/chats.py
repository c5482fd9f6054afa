"""Short chats: a question of about 100 tokens, a reply of up to 128, and a moment to read it."""

from locust import between, task

from loadtest.locustfiles.streaming import CHAT, StreamingUser, text


class Chatter(StreamingUser):
    wait_time = between(0.5, 2)

    @task
    def ask(self) -> None:
        self.stream(CHAT, {"messages": [{"role": "user", "content": text(400)}], "max_tokens": 128})
