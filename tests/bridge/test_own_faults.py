"""What is wrong with one request stays with it, however many schedulers there are."""

import asyncio

import pytest

from scheduler_bridge.client.errors import NotAccepted
from tests.bridge.odd_engine import FAILS
from tests.bridge.rig import Reply, ask, prompt, until


async def test_a_request_that_a_living_engine_fails_is_not_run_again(rig):
    pair = rig.several(2, odd={})
    reply = await ask(await rig.fleet(*pair), prompt(0, after=[FAILS]))
    assert (reply.finish, reply.outputs[-1].error, reply.stream.moves) == ("error", "its own fault", 0)
    assert sum(each.log().count("started on rank") for each in pair) == 1


async def test_one_key_cannot_run_a_rid_on_two_schedulers(rig):
    pair = rig.several(2, "--sim-token-ms", 20)
    one, other = await rig.fleet(*pair), await rig.fleet(*pair)

    def opened(fleet, seed, owner="ann", label="job"):
        return Reply(fleet, prompt(seed), 5000, owner=owner, label=label, group=str(seed)).opened()

    first = await opened(one, 0)
    await until(lambda: any(link.load.running_requests for link in other.links))
    for seed, fleet in enumerate([one, other], 1):  # each would choose the idle scheduler
        with pytest.raises(NotAccepted, match="rid: a request with this rid is still running"):
            await opened(fleet, seed)
    assert sum(await one.call("abort", owner="ann")) == 1
    await first.ended()

    await opened(one, 3)
    await opened(one, 4, owner="bob")
    racing = await asyncio.gather(
        *(opened(one, seed, label="race") for seed in (5, 6)), return_exceptions=True
    )
    assert any(isinstance(each, NotAccepted) for each in racing)


async def test_only_a_move_that_succeeds_is_counted(rig):
    only = rig.start("--sim-token-ms", 20)
    reply = await Reply(await rig.fleet(only), prompt(0), 5000).begun()
    only.process.kill()
    assert ((await reply.ended()).finish, reply.stream.moves) == ("error", 0)
