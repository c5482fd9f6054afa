"""A prompt with images, as each embedded engine takes it.

Both want one id for each image, which they expand themselves. They get pictures, and never a string, which
they might open as a URL or a path.
"""

from typing import Any

from PIL import Image

from scheduler_bridge.engines.embedded.outputs import Refusal
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.images.pictures import Pictures
from scheduler_bridge.images.stand_ins import collapse


async def sglang_prompt(start: Start, pictures: Pictures) -> dict[str, Any]:
    """For `Engine.async_generate`. Its image processor takes any ids but a list for text."""
    ids, shown = await _ids_and_pictures(start, pictures)
    return {"input_ids": ids, "image_data": shown}


async def vllm_prompt(start: Start, pictures: Pictures) -> dict[str, Any]:
    """For the renderer. The digests spare it hashing the pictures, and find them in its caches."""
    ids, shown = await _ids_and_pictures(start, pictures)
    return {
        "prompt_token_ids": ids,
        "multi_modal_data": {"image": shown},
        "multi_modal_uuids": {"image": [image.digest.hex() for image in start.request.images]},
        **({"cache_salt": salt} if (salt := start.request.cache_salt) else {}),
    }


async def _ids_and_pictures(start: Start, pictures: Pictures) -> tuple[list[int], list[Image.Image]]:
    request = start.request
    try:
        shown = await pictures.of(request.owner, request.images)
    except ValueError as error:
        raise Refusal(str(error)) from error
    return collapse(start.ids, request.images, pictures.vision.token_id).tolist(), shown
