"""What a conversation's screenshots cost on each later turn."""

import base64
from collections.abc import Iterator
from io import BytesIO
from itertools import islice

from PIL import Image, ImageDraw

from loadtest.servers import serve
from loadtest.speed import bodies
from loadtest.speed.client import post
from loadtest.speed.measure import WARM_UP_ROUNDS, interleave
from loadtest.speed.rows import Row, cost
from loadtest.v4_folder import v4_folder
from loadtest.workload import Corpus, Json, next_turn

SCREENSHOTS = 50
CONTEXT_TOKENS = 2**22  # as text, the bytes of fifty screenshots pass the model's own context


def screenshot(corpus: Corpus) -> str:
    """The data URL of a 1080p PNG with a page of source code."""
    picture, file = Image.new("RGB", (1920, 1080), "white"), BytesIO()
    ImageDraw.Draw(picture).multiline_text((24, 16), corpus.take(2400), "black", font_size=16)
    picture.save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def _turns(body: Json) -> Iterator[bytes]:
    for turn in range(10_000):
        yield post(body)
        body = next_turn(body, seed=turn)


def screenshots(rounds: int) -> Iterator[Row]:
    corpus, with_images, with_text = Corpus(0), bodies.agent(0, seed=0), bodies.agent(0, seed=0)
    for turn in range(SCREENSHOTS):
        url = screenshot(corpus)
        with_images, with_text = (next_turn(body, seed=-1 - turn) for body in (with_images, with_text))
        with_images["messages"][-1]["content"] = [{"type": "image_url", "image_url": {"url": url}}]
        text = corpus.take(len(url))
        while (excess := len(post({"": text})) - len(post({"": url}))) > 0:  # JSON's escapes count too
            text = text[:-excess]
        with_text["messages"][-1]["content"] = [{"type": "text", "text": text}]

    flags = ("--model", v4_folder("v41-vision"), "--engine", "sim", "--context-length", CONTEXT_TOKENS)
    with serve(*flags) as first, serve(*flags) as second:
        count = WARM_UP_ROUNDS + rounds
        requests = islice(zip(_turns(with_images), _turns(with_text), strict=True), count)
        ours, other = interleave([first, second], requests)
        if (shown := first.metric("forebay_images_total", outcome="shown")) != SCREENSHOTS * count:
            raise RuntimeError(f"{shown:g} images were shown, not {SCREENSHOTS} in each of {count} turns")
    megabytes = len(post(with_images)) / 1e6
    yield cost(
        f"Next turn, {SCREENSHOTS} screenshots against text of the same {megabytes:.1f} MB", ours, other, 2
    )
