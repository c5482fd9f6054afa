"""Forebay beside vLLM's Rust front end."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial

from loadtest.servers import Running
from loadtest.speed import bodies
from loadtest.speed.client import Connection, post, stream_together
from loadtest.speed.measure import Row, Sample, cpu_s, forebay, in_turns, interleave, speed_up
from loadtest.speed.peer import vllm_rs
from loadtest.workload import huge_message_body

PEER_CACHE_MIB = 1024
FILLING = 36  # 950k requests that fill the default --max-history-bytes
TINY_REQUESTS = 500
STREAMS, STREAM_TOKENS, STEP_MS = 256, 100, 20
# The peer's engine looks at no prompt, so ours is spared its simulated prefix cache.
_forebay = partial(forebay, "--cache-tokens", 1)


def turns(rounds: int) -> Iterator[Row]:
    with _forebay() as ours, vllm_rs() as peer, vllm_rs(cache_mib=PEER_CACHE_MIB) as caching_peer:
        for tokens, target, cached_target in ((950_000, 5, 4), (100_000, 2.5, None)):
            requests = ([post(body)] * 3 for body in bodies.growing(tokens, 2 * rounds, seed=0))
            mine, plain, cached = interleave([ours, peer, caching_peer], requests)
            yield speed_up(f"Next turn, {tokens // 1000}k tokens", mine, plain, target)
            if cached_target:
                yield speed_up(f"Next turn, {tokens // 1000}k, peer's cache on", mine, cached, cached_target)


def cold(rounds: int) -> Iterator[Row]:
    with _forebay() as ours, vllm_rs() as peer:
        for work, make_body, count, target in (
            # Until the memory for conversations is full, each request takes new pages from the kernel.
            (
                "Cold request, 950k, first after a start",
                lambda seed: bodies.agent(950_000, seed),
                FILLING,
                1.2,
            ),
            ("Cold request, 950k tokens", lambda seed: bodies.agent(950_000, FILLING + seed), rounds, 1.2),
            ("One huge message", lambda seed: huge_message_body(seed=seed) | bodies.ONE_TOKEN, rounds, 1.2),
            ("Cold request, 100k tokens", lambda seed: bodies.agent(100_000, 500 + seed), 2 * rounds, 1.0),
        ):
            mine, theirs = interleave([ours, peer], ([post(make_body(seed))] * 2 for seed in range(count)))
            yield speed_up(work, mine, theirs, target)
        if ours.metric("forebay_resumed_conversations_total"):
            raise RuntimeError("a request that was meant to be cold was resumed")


def tiny(rounds: int) -> Iterator[Row]:
    request = post(bodies.TINY)

    def run(server: Running) -> int:
        with Connection(server.url) as connection:
            for _ in range(TINY_REQUESTS):
                connection.round_trip(request)
        return TINY_REQUESTS

    with _forebay() as ours, vllm_rs() as peer:
        mine, theirs = _cpu_each([ours, peer], run, rounds // 2)
    yield speed_up("Tiny request, CPU", mine, theirs, 0.8)


def streams(rounds: int) -> Iterator[Row]:
    request = post(bodies.with_tools(STREAM_TOKENS))

    def run(server: Running) -> int:
        with ExitStack() as stack:
            stream_together([stack.enter_context(Connection(server.url)) for _ in range(STREAMS)], request)
        return STREAMS * STREAM_TOKENS

    with _forebay("--sim-token-ms", STEP_MS) as ours, vllm_rs(STREAM_TOKENS, STEP_MS) as peer:
        mine, theirs = _cpu_each([ours, peer], run, rounds // 4)
    yield speed_up(f"{STREAMS} paced streams, CPU a token", mine, theirs, 1.0)


def _cpu_each(servers: Sequence[Running], run: Callable[[Running], int], rounds: int) -> list[Sample]:
    samples = [Sample(unit="µs") for _ in servers]
    for number in range(rounds + 1):
        for side in in_turns(len(servers), number):
            before = cpu_s(servers[side])
            count = run(servers[side])
            if number:
                samples[side].values.append((cpu_s(servers[side]) - before) * 1e6 / count)
    return samples
