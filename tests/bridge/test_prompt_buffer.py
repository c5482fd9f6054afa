"""Prompts of which only the new ids cross the bridge. `sim`'s reply depends on every id that it was given."""

import signal

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from scheduler_bridge.prompt_buffer import MIN_SPARE_IDS, PromptBuffer
from scheduler_bridge.protocol import ID_DTYPE, Sampling, Submit
from scheduler_bridge.server import kept_prompts
from scheduler_bridge.wire import Wire
from tests.bridge.rig import Reply, ask, prompt, until

few_ids = st.lists(st.integers(0, 1), max_size=4)


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(few_ids, st.lists(st.tuples(st.integers(0, 8), few_ids)))
def test_a_prompt_buffer_takes_exactly_the_prompts_that_agree_with_it_and_changes_none(longest, turns):
    buffer = PromptBuffer(np.array(longest, ID_DTYPE))
    given_out = [(buffer.first, longest)]
    for known, new in turns:
        wanted = longest[:known] + new
        agrees = known <= len(longest) and wanted[: len(longest)] == longest[: len(wanted)]
        ids = buffer.extend(known, np.array(new, ID_DTYPE))
        assert (ids is not None) == agrees
        if agrees:
            given_out.append((ids, wanted))
            longest = max(longest, wanted, key=len)
    assert all(ids.tolist() == wanted and not ids.flags.writeable for ids, wanted in given_out)


def test_a_scheduler_keeps_recent_buffers_within_its_bound_and_apart_by_gateway(monkeypatch):
    monkeypatch.setattr(kept_prompts, "MAX_BYTES", 2 * PromptBuffer(prompt(0)).nbytes)
    kept = kept_prompts.KeptPrompts()

    def send(peer, buffer_number, omitted, ids):
        request = Submit(id="", sampling=Sampling(1), buffer_number=buffer_number, omitted=omitted)
        whole = kept.whole_prompt(peer, request, ids)
        return None if whole is None else whole.tolist()

    for number in (0, 1, 1):
        send(b"a", number, 0, prompt(number))
    assert send(b"b", 0, 50, prompt(9)) is None
    assert send(b"a", None, 50, prompt(9)) is None
    assert send(b"a", 0, 50, prompt(9)) == prompt(9, after=prompt(0)).tolist()
    send(b"a", 2, 0, prompt(2))
    assert [send(b"a", number, 50, prompt(9)) is None for number in range(3)] == [False, True, False]


async def test_only_new_ids_are_sent_unless_the_scheduler_lacks_the_old(rig, monkeypatch):
    sent, send = [], Wire.send

    def record(wire, *frames):
        sent.extend(map(len, frames[1:]))
        return send(wire, *frames)

    async def lengths_sent(length):
        expected = (await ask(fleet, ids[:length], 12)).ids
        sent.clear()
        assert (await ask(fleet, ids[:length], 12, buffer_number=7)).ids == expected
        return sent.copy()

    monkeypatch.setattr(Wire, "send", record)
    running = rig.start("--context-length", 32768)
    fleet, ids = await rig.fleet(running), prompt(0, 2 * MIN_SPARE_IDS)
    assert [await lengths_sent(length) for length in (100, 130, 130, 90, 140)] == [
        [100],
        [30],
        [0],
        [0],
        [50],
    ]
    outgrown = MIN_SPARE_IDS + 101
    assert await lengths_sent(outgrown) == [outgrown - 140, outgrown]

    running.process.send_signal(signal.SIGKILL)
    await until(lambda: not fleet.ready)
    rig.start("--context-length", 32768, address=running.address)
    await until(lambda: fleet.ready)
    assert await lengths_sent(outgrown + 5) == [5, outgrown + 5]


async def test_a_moved_reply_does_not_become_part_of_its_prompt_buffer(rig):
    fleet = await rig.fleet(*rig.several(2, "--sim-token-ms", 10))
    moved = await Reply(fleet, prompt(0), 60, buffer_number=1).begun()
    rig.by_address[moved.address].process.send_signal(signal.SIGKILL)
    await moved.ended()
    assert moved.stream.moves == 1
    following = prompt(1, 100, after=prompt(0))
    assert (await ask(fleet, following, 12, buffer_number=1)).ids == (await ask(fleet, following, 12)).ids
