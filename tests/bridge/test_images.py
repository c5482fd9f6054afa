"""Images cross the bridge by digest, and their files only when the scheduler lacks them."""

import numpy as np
import pytest
from msgspec.structs import replace

from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.images.files import image_digest
from scheduler_bridge.images.stand_ins import stand_ins
from scheduler_bridge.protocol import PromptImage, Sampling, Submit
from scheduler_bridge.server import kept_images
from scheduler_bridge.server.kept_images import KeptImages, why_too_many_files
from tests.bridge.rig import Reply, ask, prompt
from tests.bridge.test_release import tap
from tests.images.files import FILES, VISION, plain

TOKENS = VISION.tokens((64, 48))
SEES = ("--model", FILES.folder)


def with_images(*colors):
    """A prompt's ids and its images."""
    ids, images = prompt(0), []
    for color in colors:
        digest = image_digest(plain(color=color), low_detail=False)
        images.append(PromptImage(digest=digest, offset=len(ids), tokens=TOKENS, file=plain(color=color)))
        ids = prompt(1, after=np.concatenate([ids, stand_ins(digest, TOKENS)]))
    return ids, tuple(images)


async def show(fleet, *colors, **fields):
    ids, images = with_images(*colors)
    return await ask(fleet, ids, images=images, **fields)


async def connect(rig, *schedulers):
    return await rig.fleet(*schedulers, vocabulary=FILES.vocabulary_hash)


async def test_a_file_crosses_once_for_each_owner(rig):
    address = f"ipc://{rig.folder}/tap"
    headers = rig.enter_context(tap(rig.start(*SEES).address, address))
    fleet = await connect(rig, address)

    async def files_sent(*colors, **fields):
        before = len(headers)
        assert (await show(fleet, *colors, **fields)).finish == "length"
        return [
            image["file"] for each in headers[before:] for image in each.get("images", ()) if "file" in image
        ]

    fifty = range(50)
    assert await files_sent(*fifty, 0) == [plain(color=color) for color in fifty]
    assert await files_sent(*fifty, 0, 50, buffer_number=1) == [plain(color=50)]
    assert await files_sent(*fifty, 0, 50, 51, buffer_number=1) == [plain(color=51)]
    assert await files_sent(*fifty, buffer_number=2) == []
    assert await files_sent(7, owner="another") == [plain(color=7)]


async def test_two_images_of_one_size_share_no_cache_and_no_route(rig):
    fleet = await connect(rig, *rig.several(2, *SEES))
    first, again = await show(fleet, 1, 2), await show(fleet, 1, 2)
    assert (again.address, again.cached > 2 * TOKENS) == (first.address, True)
    assert (await show(fleet, 3, 2)).cached < 64


async def test_a_reply_moves_with_its_images_to_a_scheduler_that_reads_them(rig, released_tree):
    old = rig.start(*SEES, root=released_tree)
    fleet = await connect(rig, old, *rig.several(2, *SEES, "--sim-token-ms", 10))
    ids, images = with_images(1, 2)
    whole = await ask(fleet, ids, 60, images=images)
    reply = await Reply(fleet, ids, 60, images=images).begun()
    rig.by_address[reply.address].process.kill()
    await reply.ended()
    assert (reply.ids, reply.finish, reply.stream.moves) == (whole.ids, "length", 1)
    assert old.address not in (whole.address, reply.address)


async def test_nothing_invalid_reaches_the_engine(rig):
    fleet = await connect(rig, rig.start(*SEES))
    ids, (first, second) = with_images(1, 2)
    stray = np.append(ids, np.uint32(VISION.token_id))
    for sent, images in [
        (ids, ()),
        (ids, (first,)),
        (ids, (second, first)),
        (ids, (first, replace(second, digest=first.digest))),
        (ids, (first, replace(second, offset=len(ids)))),
        (ids, (first, replace(second, digest=b""))),
        (stray, (first, second)),
    ]:
        with pytest.raises(NotAccepted) as refused:
            await ask(fleet, sent, images=images)
        assert refused.value.reason == "invalid"

    await ask(fleet, ids, images=(first, second), buffer_number=1)
    with pytest.raises(NotAccepted, match="prompt id"):  # the kept ids have stand-ins
        await ask(fleet, ids, buffer_number=1)
    ids, (image,) = with_images(3)
    forged = await ask(fleet, ids, images=(replace(image, file=plain(color=4)),))
    assert forged.outputs[-1].error == "an image does not match its digest"


def submit(*colors, files=True):
    images = tuple(image if files else replace(image, file=b"") for image in with_images(*colors)[1])
    return Submit(id="", sampling=Sampling(1), images=images)


def test_the_least_recently_used_file_is_forgotten(monkeypatch):
    monkeypatch.setattr(kept_images, "MAX_BYTES", 2.5 * (len(plain(color=1)) + kept_images.ITEM_BYTES))
    kept = KeptImages()
    assert kept.with_files(submit(1, 2)) == submit(1, 2)
    assert kept.with_files(submit(1, files=False)) == submit(1)
    kept.with_files(submit(3))
    assert kept.with_files(submit(1, 2, 3, files=False)) == [submit(2).images[0].digest]
    assert why_too_many_files([submit(1, 2)] * 9) is None
    assert "bytes of images" in why_too_many_files([submit(*range(20))])
