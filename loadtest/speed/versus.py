"""Forebay beside vLLM's Rust front end."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loadtest.servers import Running
from loadtest.speed import bodies
from loadtest.speed.client import CHAT, Connection, post, stream_together
from loadtest.speed.measure import WARM_UP_ROUNDS, cpu_s, forebay, in_turns, interleave
from loadtest.speed.peer import Peer, vllm_rs
from loadtest.speed.rows import Row, Sample, speed_up
from loadtest.workload import Json, huge_message_body

PEER_CACHE_MIB = 1024
FILLING = 36  # 950k requests that fill the default --max-history-bytes
TINY_REQUESTS, AT_ONCE = 480, 16
STREAMS, STREAM_TOKENS, STEP_MS = 256, 100, 20


@contextmanager
def _sides(
    tokens: int = 1, step_ms: int = 0, *, caching_peer: bool = False, used: bool = True
) -> Iterator[list[Running]]:
    """Forebay, then its peers. At the end, all must have made the same number of prompt tokens."""
    with ExitStack() as stack:
        # The peer's engine looks at no prompt, so ours is spared its simulated prefix cache.
        ours = stack.enter_context(forebay("--cache-tokens", 1, "--sim-token-ms", step_ms))
        caches = (0, PEER_CACHE_MIB) if caching_peer else (0,)
        peers: list[Peer] = [stack.enter_context(vllm_rs(tokens, step_ms, mib)) for mib in caches]
        sides = [ours, *peers]
        if used:  # the peer is slower on 100k tokens until it has served a larger request
            _timed(sides, (bodies.agent(950_000, seed) for seed in range(900, 903)))
        yield sides
        made = [int(ours.metric("forebay_prompt_tokens_total")), *(peer.prompt_tokens() for peer in peers)]
        if len(set(made)) > 1:
            raise RuntimeError(f"the sides made different numbers of prompt tokens: {made}")


def _timed(sides: Sequence[Running], requests: Iterable[Json], path: str = CHAT) -> list[Sample]:
    return interleave(sides, ([post(body, path)] * len(sides) for body in requests))


def _cold(sides: Sequence[Running], requests: Iterable[Json]) -> tuple[Sample, Sample]:
    mine, theirs = _timed(sides, requests)
    if sides[0].metric("forebay_resumed_conversations_total"):
        raise RuntimeError("a request that was meant to be cold was resumed")
    return mine, theirs


def turn_950k(rounds: int) -> Iterator[Row]:
    with _sides(caching_peer=True, used=False) as sides:
        mine, plain, cached = _timed(sides, bodies.growing(950_000, 2 * rounds, seed=0))
    yield speed_up("Next turn, 950k tokens", mine, plain, 7)
    yield speed_up("Next turn, 950k, peer's cache on", mine, cached, 4)


def turn_100k(rounds: int) -> Iterator[Row]:
    with _sides() as sides:
        mine, theirs = _timed(sides, bodies.growing(100_000, 4 * rounds, seed=0))
    yield speed_up("Next turn, 100k tokens", mine, theirs, 2.4)


def task(rounds: int) -> Iterator[Row]:
    """One task has some 400 turns, so `rounds` does not shorten it."""
    warm_up = bodies.growing(10_000, WARM_UP_ROUNDS, seed=1)
    with _sides() as sides:
        mine, theirs = _timed(sides, itertools.chain(warm_up, bodies.task(400_000, seed=0)))
    yield speed_up("A whole task, every turn up to 400k tokens", mine.total(), theirs.total(), 2.5)


def known_head(rounds: int) -> Iterator[Row]:
    with _sides() as sides:
        mine, theirs = _timed(sides, bodies.first_turns(4 * rounds))
    yield speed_up("First turn, with a known head of 20k tokens", mine, theirs, 1.0)


def cold_950k(rounds: int) -> Iterator[Row]:
    with _sides(used=False) as sides:
        # Until the memory for conversations is full, each request takes new pages from the kernel.
        first = _cold(sides, (bodies.agent(950_000, seed) for seed in range(FILLING)))
        later = _cold(sides, (bodies.agent(950_000, FILLING + seed) for seed in range(rounds)))
    yield speed_up("Cold request, 950k, first after a start", *first, None)
    yield speed_up("Cold request, 950k tokens", *later, 1.0)


def huge_message(rounds: int) -> Iterator[Row]:
    with _sides(used=False) as sides:
        _cold(sides, (bodies.agent(950_000, seed) for seed in range(FILLING)))
        samples = _cold(sides, (huge_message_body(seed=seed) | bodies.ONE_TOKEN for seed in range(rounds)))
    yield speed_up("One huge message", *samples, 1.0)


def cold_100k(rounds: int) -> Iterator[Row]:
    with _sides(used=False) as sides:
        _cold(sides, (bodies.agent(950_000, seed) for seed in range(FILLING)))
        samples = _cold(sides, (bodies.agent(100_000, 500 + seed) for seed in range(2 * rounds)))
    yield speed_up("Cold request, 100k tokens", *samples, 0.85)


def ids(rounds: int) -> Iterator[Row]:
    with _sides() as sides:
        requests = (bodies.token_ids(131_072, seed) for seed in range(2 * rounds))
        mine, theirs = _timed(sides, requests, "/v1/completions")
    yield speed_up("A prompt sent as 131,072 ids", mine, theirs, 1.2)


def streams(rounds: int) -> Iterator[Row]:
    request = post(bodies.with_tools(STREAM_TOKENS))

    def run(server: Running) -> int:
        _together(server, request, STREAMS)
        return STREAMS * STREAM_TOKENS

    with _sides(STREAM_TOKENS, STEP_MS, used=False) as sides:
        samples = _cpu_each(sides, run, rounds // 4)
    yield speed_up(f"{STREAMS} paced streams, CPU a token", *samples, 1.05)


def tiny(rounds: int) -> Iterator[Row]:
    request = post(bodies.TINY)

    def one_at_a_time(server: Running) -> int:
        with Connection(server.url) as connection:
            for _ in range(TINY_REQUESTS):
                connection.round_trip(request)
        return TINY_REQUESTS

    def at_once(server: Running) -> int:
        for _ in range(TINY_REQUESTS // AT_ONCE):
            _together(server, request, AT_ONCE)
        return TINY_REQUESTS

    with _sides(used=False) as sides:
        alone, together = (_cpu_each(sides, run, rounds // 2) for run in (one_at_a_time, at_once))
    yield speed_up("Tiny request, CPU, one at a time", *alone, 0.8)
    yield speed_up(f"Tiny request, CPU, {AT_ONCE} at once", *together, 0.6)


def _together(server: Running, request: bytes, count: int) -> None:
    """Each on a new connection."""
    with ExitStack() as stack:
        stream_together([stack.enter_context(Connection(server.url)) for _ in range(count)], request)


def _cpu_each(sides: Sequence[Running], run: Callable[[Running], int], rounds: int) -> tuple[Sample, Sample]:
    """These requests are too small for a shadow check."""
    samples = Sample(unit="µs"), Sample(unit="µs")
    for number in range(rounds + 1):
        for side in in_turns(len(sides), number):
            before = cpu_s(sides[side])
            count = run(sides[side])
            if number:
                samples[side].values.append((cpu_s(sides[side]) - before) * 1e6 / count)
    return samples
