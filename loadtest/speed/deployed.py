"""A next turn as teams deploy the gateway: with more than one scheduler, or more than one worker."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from loadtest.servers import Running, scheduler, serve, wait_until
from loadtest.speed import bodies
from loadtest.speed.client import post
from loadtest.speed.measure import forebay, interleave
from loadtest.speed.rows import Row, cost
from loadtest.v4_folder import v4_folder

SIZES = (950_000, 100_000)


def _turns(servers: Sequence[Running], tokens: int, rounds: int, seed: int) -> Iterator[list[bytes]]:
    return ([post(body)] * len(servers) for body in bodies.growing(tokens, 2 * rounds, seed))


def schedulers(rounds: int) -> Iterator[Row]:
    with ExitStack() as stack:

        def gateway(count: int) -> Running:
            model = ["--model", v4_folder()]
            started = [stack.enter_context(scheduler(*model, "--engine", "sim")) for _ in range(count)]
            server = stack.enter_context(serve(*model, *(f"--scheduler={each.address}" for each in started)))
            wait_until(lambda: server.metric("forebay_scheduler_up") == count)
            return server

        servers = [gateway(2), gateway(1)]
        for seed, tokens in enumerate(SIZES):
            two, one = interleave(servers, _turns(servers, tokens, rounds, seed))
            yield cost(f"Next turn, {tokens // 1000}k, two schedulers against one", two, one, 1.2)


def workers(rounds: int) -> Iterator[Row]:
    """Each worker has its own memory of conversations, and a new connection may reach either."""
    with forebay("--workers", 2) as with_two, forebay() as with_one:
        servers = [with_two, with_one]
        for seed, tokens in enumerate(SIZES):
            for reconnect, connections in ((False, "a kept connection"), (True, "new connections")):
                turns = _turns(servers, tokens, rounds, 2 * seed + reconnect)
                two, one = interleave(servers, turns, with_cpu=False, reconnect=reconnect)
                work = f"Next turn, {tokens // 1000}k, two workers against one, on {connections}"
                yield cost(work, two, one, None)
