"""A SIMULATION of routing: real schedulers that run `sim`, behind the gateway's own bridge client.

    python -m loadtest.fleet

No model runs and nothing speaks HTTP. Times follow from `sim`'s cost model and say nothing of a GPU.
"""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

import click
import numpy as np

from loadtest.fleet_workload import REPLY_TOKENS, SYSTEM_TOKENS, Conversation, conversations, perfect_cache
from loadtest.servers import Running, scheduler
from loadtest.v4_folder import v4_folder
from scheduler_bridge import model_files
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.client.fleet import Fleet
from scheduler_bridge.client.link import Link
from scheduler_bridge.client.routing import Destination, Router
from scheduler_bridge.client.stream import ReplyStream
from scheduler_bridge.protocol import Ids, Output, Sampling, Submit

GATEWAYS = 2
COST_FLAGS = ("--sim-prefill-tokens-per-s", 100_000, "--sim-token-ms", 10)
KILL_AFTER_S = 12


class RoundRobin(Router):
    _turns = itertools.count()

    async def routes(self, links: list[Link], request: Submit, *_: object) -> list[Destination]:
        return [Destination(links[next(self._turns) % len(links)], request)]


class LeastLoad(Router):
    """By the requests that all gateways have open, which is more than real gateways know of each other."""

    def __init__(self, fleets: list[Fleet]) -> None:
        self._fleets = fleets

    async def routes(self, links: list[Link], request: Submit, *_: object) -> list[Destination]:
        load: Counter[str] = Counter()
        for fleet in self._fleets:
            load.update({link.address: link.open_streams for link in fleet.links})
        return [Destination(min(links, key=lambda link: load[link.address]), request)]


class Turn(NamedTuple):
    scheduler: str
    prompt_tokens: int
    cached_tokens: int
    first_token_s: float
    moves: int
    reply: list[int]


async def take_turn(fleet: Fleet, ids: Ids, name: str | None) -> Turn | None:
    """None if the request was lost."""
    outputs: asyncio.Queue[Output] = asyncio.Queue()
    stream = ReplyStream(fleet, Submit(id="", sampling=Sampling(REPLY_TOKENS)), ids, outputs.put_nowait, name)
    started = time.monotonic()
    try:
        await stream.open()
    except NotAccepted:
        return None
    got = [await outputs.get()]
    first_token_s = time.monotonic() - started
    while not got[-1].finish:
        got.append(await outputs.get())
    if got[-1].finish == "error" or not stream.placement:
        return None
    reply = [each for output in got for each in output.ids]
    address = stream.placement.link.address
    return Turn(address, len(ids), got[0].cached_tokens or 0, first_token_s, stream.moves, reply)


async def play(fleets: list[Fleet], workload: list[Conversation], *, headers: bool) -> list[Turn | None]:
    async def converse(index: int, conversation: Conversation) -> list[Turn | None]:
        await asyncio.sleep(conversation.start_s)
        turns: list[Turn | None] = []
        for length, pause_s in zip(conversation.lengths, conversation.pauses_s, strict=True):
            fleet = fleets[(index + len(turns)) % len(fleets)]  # every turn changes gateway
            turns.append(await take_turn(fleet, conversation.ids[:length], str(index) if headers else None))
            await asyncio.sleep(pause_s)
        return turns

    await fleets[0].call("flush_cache")
    return list(itertools.chain(*await asyncio.gather(*itertools.starmap(converse, enumerate(workload)))))


def row(name: str, results: list[Turn | None], possible_hits: int, schedulers: int) -> str:
    turns = [turn for turn in results if turn]
    hits = sum(turn.cached_tokens for turn in turns)
    own_hits = sum(max(0, turn.cached_tokens - SYSTEM_TOKENS) for turn in turns)
    possible_own_hits = possible_hits - (len(results) - 1) * SYSTEM_TOKENS
    requests, prefilled = Counter(turn.scheduler for turn in turns), Counter[str]()
    for turn in turns:
        prefilled[turn.scheduler] += turn.prompt_tokens - turn.cached_tokens
    peaks = [max(load.values()) * schedulers / load.total() for load in (requests, prefilled)]
    waits_ms = np.percentile([turn.first_token_s * 1000 for turn in turns], [50, 90, 99])
    return (
        f"| {name} | {hits / possible_hits:.1%} | {own_hits / possible_own_hits:.1%} "
        f"| {peaks[0]:.2f} / {peaks[1]:.2f} | {' / '.join(f'{ms:,.0f}' for ms in waits_ms)} "
        f"| {len(results) - len(turns)} |"
    )


async def compare(servers: list[Running], workload: list[Conversation], possible_hits: int) -> None:
    vocabulary = model_files.ModelFiles(v4_folder()).vocabulary_hash
    fleets = [Fleet([server.address for server in servers], vocabulary) for _ in range(GATEWAYS)]
    running = [asyncio.create_task(fleet.run()) for fleet in fleets]
    async with asyncio.timeout(30):
        while any(len(fleet.ready) < len(servers) for fleet in fleets):
            await asyncio.sleep(0.05)

    async def run(name: str, router: Callable[[], Router], *, headers: bool = False) -> list[Turn | None]:
        for fleet in fleets:
            fleet.router = router()
        results = await play(fleets, workload, headers=headers)
        click.echo(row(name, results, possible_hits, len(servers)))
        return results

    click.echo(
        "| Routing | Hits | Hits past the system prompt | Busiest to mean: requests / prefill "
        "| First token, ms: p50 / p90 / p99 | Lost |\n|---|---|---|---|---|---|"
    )
    ours = partial(Router, len(servers))
    undisturbed = await run("Forebay, no headers", ours)
    await run("Forebay, headers", ours, headers=True)
    await run("Round robin", partial(RoundRobin, len(servers)))
    await run("Least load", partial(LeastLoad, fleets))
    asyncio.get_running_loop().call_later(KILL_AFTER_S, servers[0].process.kill)
    disturbed = await run("Forebay, one scheduler killed", ours)
    moved = sum(turn.moves for turn in disturbed if turn)
    changed = sum(not a or not b or a.reply != b.reply for a, b in zip(undisturbed, disturbed, strict=True))
    click.echo(f"\nAfter the kill {moved} streams moved, and {changed} replies differ from the first run's.")
    for task in running:
        task.cancel()


@click.command(help=__doc__)
@click.option("--schedulers", default=8, type=click.IntRange(2, 64))
@click.option("--conversations", "count", default=200, type=click.IntRange(1, 2000))
@click.option("--cache-tokens", default=655_360, type=click.IntRange(1), help="In each scheduler.")
@click.option("--seed", default=0, type=click.IntRange(0))
def main(schedulers: int, count: int, cache_tokens: int, seed: int) -> None:
    workload = conversations(count, seed)
    possible_hits, distinct_tokens = perfect_cache(workload)
    click.echo(
        f"SIMULATION: {count} conversations, {sum(len(each.lengths) for each in workload):,} requests and "
        f"{distinct_tokens:,} distinct tokens; {schedulers} schedulers that cache {cache_tokens:,} each\n"
    )
    flags = ["--model", v4_folder(), "--engine", "sim", "--cache-tokens", cache_tokens, *COST_FLAGS]
    with ExitStack() as stack:
        servers = [stack.enter_context(scheduler(*flags)) for _ in range(schedulers)]
        asyncio.run(compare(servers, workload, possible_hits))


if __name__ == "__main__":
    main()
