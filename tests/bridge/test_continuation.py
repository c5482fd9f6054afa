"""A stream that goes on from ids which the gateway has changed."""

import signal

from tests.bridge.rig import Reply, ask, prompt, until


async def continued(fleet, keep, max_tokens):
    """A reply that is taken back to its first `keep` ids. It then holds only what follows them."""
    reply = await Reply(fleet, prompt(0), max_tokens).opened()
    await until(lambda: len(reply.ids) > keep)
    kept, reply.outputs = reply.ids[:keep], []
    reply.stream = reply.stream.continuation(kept)
    return reply


async def test_continued_reply_gives_each_later_id_once_even_if_it_then_moves(rig):
    fleet = await rig.fleet(*rig.several(2, "--sim-token-ms", 10))
    whole = (await ask(fleet, prompt(0), 200)).ids
    reply = await continued(fleet, 3, 200)
    await until(lambda: reply.ids)
    rig.by_address[reply.address].process.send_signal(signal.SIGKILL)
    await reply.ended()
    assert (reply.ids, reply.finish, reply.stream.moves) == (whole[3:], "length", 1)


async def test_reply_that_no_scheduler_will_continue_ends_with_an_error(rig):
    running = rig.start("--sim-token-ms", 10)
    fleet = await rig.fleet(running)
    reply = await Reply(fleet, prompt(0), 3000).begun()
    running.process.send_signal(signal.SIGTERM)
    await until(lambda: not fleet.ready)
    reply.stream.continuation(reply.ids)
    assert (await reply.ended()).finish == "error"
