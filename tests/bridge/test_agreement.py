"""Schedulers of one model must agree on its architecture and size."""

import json
import shutil

import pytest

from scheduler_bridge.client.agreement import Heard, why_left_out
from scheduler_bridge.client.errors import NotAccepted
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Sampling
from tests.bridge.rig import Reply, ask, prompt, smol, until

FLASH = {"model_type": "deepseek_v4", "hidden_size": 4096}
PRO, OTHER = FLASH | {"hidden_size": 7168}, FLASH | {"model_type": "llama"}
TOO_OLD = {}


def up(shape):
    return Heard(shape, is_connected=True)


def down(shape):
    return Heard(shape, is_connected=False)


@pytest.mark.parametrize(
    ("own", "schedulers", "used"),
    [
        (FLASH, [up(PRO), up(FLASH), up(PRO), up(OTHER)], [1]),
        (FLASH, [up(TOO_OLD), up(FLASH), up(PRO)], [0, 1]),
        (FLASH, [up(PRO), up(TOO_OLD)], [1]),
        (FLASH, [up(FLASH | {"num_experts": 8}), up(FLASH)], [0, 1]),
        (FLASH, [up(PRO), up(PRO)], [0, 1]),
        (FLASH, [down({}), up(PRO)], [1]),
        (FLASH, [down(OTHER), up(PRO), up(OTHER), up(PRO)], [1, 3]),
        (FLASH, [up(PRO), down(FLASH)], []),
        ({"model_type": "deepseek_v4"}, [up(FLASH), up(PRO)], [0]),
    ],
)
def test_which_schedulers_are_used(own, schedulers, used):
    reasons = why_left_out(own, schedulers)
    assert [at for at, each in enumerate(schedulers) if each.is_connected and not reasons[at]] == used


def variant(folder, **changes):
    folder.mkdir()
    shutil.copy(smol().folder / "tokenizer.json", folder)
    (folder / "config.json").write_text(json.dumps(smol().config | changes))
    return folder


def test_another_path_quantization_or_context_is_no_difference(tmp_path):
    quantized = {"quantization_config": {"bits": 4}, "torch_dtype": "float16", "max_position_embeddings": 99}
    assert ModelFiles(variant(tmp_path / "q", **quantized)).shape == smol().shape != {}


async def test_a_larger_model_with_the_same_vocabulary_answers_nothing(rig, tmp_path, caplog):
    larger = rig.start("--model", variant(tmp_path / "l", hidden_size=960, max_position_embeddings=99_999))
    right = rig.start()
    fleet = await rig.fleet(larger, right, wait=False, shape=smol().shape)
    await until(lambda: fleet.ready and all(link.welcome for link in fleet.links))
    assert {(await ask(fleet, prompt(seed))).address for seed in range(12)} == {right.address}
    assert fleet.info.context_length == smol().context_length
    assert f"{larger.address}: it is left out" in caplog.text and "hidden_size is 960, not 576" in caplog.text

    right.process.kill()
    await until(lambda: not fleet.ready)
    with pytest.raises(NotAccepted, match="runs another model"):
        await ask(fleet, prompt(0))

    fleet.set_addresses([larger.address])
    assert (await ask(fleet, prompt(0))).address == larger.address


async def test_a_removed_scheduler_finishes_its_reply_and_its_counts_stay(rig):
    old, new = rig.several(2, "--sim-token-ms", 5)
    fleet = await rig.fleet(old)
    running = await Reply(fleet, prompt(0), sampling=Sampling(600, ignore_eos=True)).begun()
    fleet.set_addresses([new.address])
    await until(lambda: [link.state for link in fleet.links] == ["ready", "draining"])
    assert (await ask(fleet, prompt(0))).address == new.address
    await running.ended(120)
    assert (len(running.ids), running.address, running.stream.moves) == (600, old.address, 0)
    await until(lambda: len(fleet.links) == 1)
    await until(lambda: len(fleet.engine_stats()) == 2)
