"""Forebay against itself and against plain libraries: what a prompt costs."""

import asyncio
import time
from collections.abc import Callable, Iterator
from typing import Any

import httpx
import msgspec
import psutil

from gateway.api.chat.request import ChatRequest
from gateway.conversation.turns import Defaults
from gateway.prompt.template import load_template
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow
from loadtest.speed import bodies
from loadtest.speed.client import CHAT, Connection, post
from loadtest.speed.measure import WARM_UP_ROUNDS, forebay, interleave
from loadtest.speed.rows import Row, Sample, cost, speed_up
from loadtest.v4_folder import v4_folder
from loadtest.workload import Json, huge_message_body, next_turn
from scheduler_bridge.model_files import ModelFiles

CONVERSATIONS = 200


def _ms(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return (time.perf_counter() - started) * 1000


def tokenizing(rounds: int) -> Iterator[Row]:
    files = ModelFiles(v4_folder())
    encoder = Encoder(files, backend="auto", shadow=Shadow(0, lambda kind, matched: None))
    template = load_template(files)

    def measure(body: Json) -> tuple[float, float, float]:
        request = msgspec.json.decode(msgspec.json.encode(body), type=ChatRequest)
        prompt = template.render(request.conversation(Defaults(thinking=True)))
        text = prompt.text()
        ids: list[Any] = []
        fast = _ms(lambda: ids.append(runner.run(encoder.encode(prompt.content, limit=2**20)).ids))
        plain = _ms(lambda: ids.append(encoder.reference.encode(text, add_special_tokens=False).ids))
        whole = connection.round_trip(post(body)) * 1000
        served = httpx.post(f"{server.url}{CHAT}/render", json=body, timeout=120).json()["token_ids"]
        if not ids[0].tolist() == ids[1] == served:
            raise RuntimeError("the ids differ from the reference's")
        return fast, whole, plain

    with asyncio.Runner() as runner, forebay() as server, Connection(server.url) as connection:
        for work, make_body in (
            ("agent prompt", lambda seed: bodies.agent(950_000, seed)),
            ("huge message", lambda seed: huge_message_body(seed=seed) | bodies.ONE_TOKEN),
        ):
            measured = [measure(make_body(seed)) for seed in range(max(3, rounds // 6))]
            fast, whole, plain = (Sample(list(column)) for column in zip(*measured, strict=True))
            yield speed_up(f"Tokenizing the {work}, against one `tokenizers` encode", fast, plain, 60)
            yield speed_up("Its whole cold round trip, against that encode", whole, plain, 30)


def apis(rounds: int) -> Iterator[Row]:
    with forebay() as server:
        for tokens in (950_000, 100_000):
            requests = (
                [
                    post(body),
                    post(bodies.as_responses(body), "/v1/responses"),
                    post(bodies.as_messages(body), "/v1/messages"),
                ]
                for body in bodies.growing(tokens, 2 * rounds, seed=0)
            )
            chat, responses, messages = interleave([server] * 3, requests, with_cpu=False)
            yield cost(f"Next turn, {tokens // 1000}k, Responses against Chat", responses, chat, 1.2)
            yield cost(f"Next turn, {tokens // 1000}k, Messages against Chat", messages, chat, 1.2)


def conversations(rounds: int) -> Iterator[Row]:
    first_turns = [bodies.agent(100_000, seed) for seed in range(CONVERSATIONS + WARM_UP_ROUNDS)]
    with (
        forebay() as roomy,
        forebay("--max-history-bytes", "32Mi") as cramped,
        forebay("--max-history-bytes", 0) as forgetful,
    ):
        servers = [roomy, cramped, forgetful]
        interleave(servers, ([post(body)] * 3 for body in first_turns))
        before = roomy.metric("forebay_resumed_conversations_total")  # some begin with the same file
        _, evicted, cold = interleave(servers, ([post(next_turn(body))] * 3 for body in first_turns))
        resumed = Sample([roomy.metric("forebay_resumed_conversations_total") - before], "resumed")
        sent = Sample([len(first_turns)], "sent")
        yield Row(
            "Live conversations of 100k tokens", resumed, sent, resumed.median / sent.median, 1, at_least=True
        )
        used = Sample([psutil.Process(roomy.process.pid).memory_info().rss / 1e6], "MB")
        work = "The gateway's resident memory with them"
        yield Row(work, used, None, used.median, 1000, at_least=False, suffix=" MB")
        yield cost("A turn beyond the memory's bound, against no memory at all", evicted, cold, 1.2)
