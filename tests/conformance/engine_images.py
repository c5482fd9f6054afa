"""Runs in a real engine's Python: our adapter's prompt, through that engine's own types and image processor.

    python -m tests.conformance.engine_images sglang|vllm

No V4.1 model runs on a CPU, so nothing is generated. A failed assertion is the result.
"""

import asyncio
import inspect
import random
import sys

import numpy as np
from msgspec.structs import replace
from PIL import Image

from scheduler_bridge.engines.embedded.images import sglang_prompt, vllm_prompt
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.images.files import image_digest, shown_size
from scheduler_bridge.images.pictures import Pictures
from scheduler_bridge.images.stand_ins import as_model_ids, stand_ins
from scheduler_bridge.protocol import ID_DTYPE, PromptImage, Sampling, Submit
from tests.images.files import FILES, VISION, saved

RNG = random.Random(0)
# Size, EXIF orientation and low detail. The last is too thin to be fitted beforehand.
CASES = [
    ((1920, 1080), 1, False),
    ((1920, 1080), 6, False),
    ((1280, 720), 1, True),
    ((1, 1), 1, False),
    ((8192, 1), 1, False),
]
SIZES = [(RNG.randint(1, side), RNG.randint(1, 8192)) for side in (64, 8192) for _ in range(5000)]
SIZES += [size[::-1] for size in SIZES]
NOISE = [Image.frombytes("RGB", size, RNG.randbytes(3 * size[0] * size[1])) for size, *_ in CASES]


def request():
    ids, images = [0], []
    for noise, (size, orientation, is_low) in zip(NOISE, CASES, strict=True):
        file = saved(noise, orientation=orientation, compress_level=0)
        digest = image_digest(file, low_detail=is_low)
        tokens = VISION.tokens(shown_size(size, orientation, low_detail=is_low))
        images.append(PromptImage(digest, len(ids), tokens, is_low, file))
        ids += [*stand_ins(digest, tokens).tolist(), 500]
    submit = Submit(id="a" * 32, sampling=Sampling(4), cache_salt="salt", images=tuple(images))
    return Start(submit, np.array(ids, ID_DTYPE))


async def check_sglang(start):
    from sglang.srt.configs.deepseek_v41 import DeepseekV41Config
    from sglang.srt.entrypoints.engine import Engine
    from sglang.srt.managers.io_struct import GenerateReqInput
    from sglang.srt.multimodal import deepseek_v41_image_processing as theirs
    from sglang.srt.multimodal.media_io import load_image

    from scheduler_bridge.engines.sglang.requests import generate_arguments

    arguments = await sglang_prompt(start, Pictures(VISION)) | generate_arguments(
        start.request, frozenset({1}), 0
    )
    inspect.signature(Engine.async_generate).bind(None, **arguments)
    taken = GenerateReqInput(**arguments)
    taken.normalize_batch_and_arguments()
    assert taken.is_single and taken.contains_mm_input()
    assert isinstance(taken.input_ids, list)  # or its processor would take them for text
    assert all(isinstance(each, Image.Image) for each in taken.image_data)

    config = DeepseekV41Config(**FILES.config, vision_max_wh_ratio=None)
    made = [theirs.patchify_image(load_image(each)[0], config) for each in taken.image_data]
    counts = iter([len(theirs.image_token_types(rows, columns)) for *_, rows, columns in made])
    expanded = [
        id for id in taken.input_ids for _ in range(next(counts) if id == config.image_token_id else 1)
    ]
    assert expanded == as_model_ids(start.ids, VISION.token_id).tolist()
    assert made[0][0].equal(theirs.patchify_image(NOISE[0], config)[0])  # fitting it first changes no pixel
    for config.vision_max_wh_ratio in (None, 8):
        vision = replace(VISION, max_wh_ratio=config.vision_max_wh_ratio)
        for size in SIZES:
            rows, columns, height, width = theirs.plan_image_grid(*size, config)
            assert vision.fitted(size) == (width, height)
            assert vision.tokens(size) == theirs.num_image_tokens(rows, columns)


async def check_vllm(start):
    from vllm.config import ModelConfig, VllmConfig
    from vllm.models.deepseek_v41.common import mm_preprocess as theirs
    from vllm.renderers import renderer_from_config
    from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config

    from scheduler_bridge.engines.vllm.engine import image_limit

    prompt = await vllm_prompt(start, Pictures(VISION))
    process = theirs.DeepseekV4VLImageProcessor(DeepseekV41Config(**FILES.config))
    made = [process(each) for each in prompt["multi_modal_data"]["image"]]
    assert [theirs.num_image_tokens(*each[3:]) for each in made] == [
        each.tokens for each in start.request.images
    ]
    assert made[0][0].equal(process(NOISE[0])[0])  # fitting it first changes no pixel

    # The renderer needs no model, only a description of one.
    shape = {"hidden_size": 64, "num_attention_heads": 1, "num_hidden_layers": 1, "head_dim": 64}
    config = VllmConfig()
    config.model_config = ModelConfig(
        str(FILES.folder), max_model_len=8192, hf_overrides=shape, limit_mm_per_prompt={"image": 7}
    )
    assert image_limit(config) == 7
    (taken,) = await renderer_from_config(config).render_cmpl_async([prompt])
    assert taken["prompt_token_ids"] == as_model_ids(start.ids, VISION.token_id).tolist()
    places = [(each.offset, each.length) for each in taken["mm_placeholders"]["image"]]
    assert places == [(image.offset, image.tokens) for image in start.request.images]
    assert taken["mm_hashes"]["image"] == [image.digest.hex() for image in start.request.images]
    assert taken["cache_salt"] == "salt"


if __name__ == "__main__":
    asyncio.run({"sglang": check_sglang, "vllm": check_vllm}[sys.argv[1]](request()))
    print("The engine takes the images")
