"""From a body with images to its ids, with a history cache and without a server."""

import asyncio
import base64
import json
import random
import threading
from io import BytesIO

import deepseek_recipe as recipe
import pytest
from PIL import Image

from gateway.conversation.images import MISPLACED, TEXT_ONLY
from gateway.conversation.turns import Defaults
from gateway.errors import PromptTooLong
from gateway.history.cache import HistoryCache
from gateway.images import fates, inline
from gateway.images.fates import ImageChecker
from gateway.observe.record import Record
from gateway.preprocess.parse import parse
from gateway.preprocess.preprocessor import Preprocessor
from gateway.preprocess.render import render
from gateway.preprocess.resume import remember, resume
from gateway.preprocess.tokenize import tokenize
from gateway.prompt.template import load_template
from gateway.tokens.encoder import Encoder
from gateway.tokens.shadow import Shadow
from loadtest.servers import wait_until
from scheduler_bridge.images.stand_ins import are_in_place, collapse
from tests.history.support import KINDS, NO_SHADOW
from tests.images.files import (
    CHAT,
    FILES,
    IMAGE,
    MESSAGES,
    RESPONSES,
    VECTORS,
    VISION,
    body,
    call_and_result,
    data_url,
    image_part,
    plain,
    png_claiming,
    text_part,
    user,
)
from tests.prompt.test_recipe import REQUESTS as RECIPE_REQUESTS

PATHS = [CHAT, MESSAGES, RESPONSES]
LONG_TEXT = "A long first message, so that the body is worth remembering. " * 150


@pytest.fixture(scope="module")
def encoder():
    return Encoder(FILES, backend="auto", shadow=NO_SHADOW)


@pytest.fixture
def new_gateway(encoder):
    return lambda **options: Gateway(encoder, **options)


@pytest.fixture
def decodes(monkeypatch):
    """The thread of each decoding."""
    threads, decode = [], fates.decode
    monkeypatch.setattr(
        fates, "decode", lambda image: threads.append(threading.current_thread()) or decode(image)
    )
    return threads


class Gateway:
    def __init__(self, encoder, max_images=600, history_bytes=2**26, shadow=NO_SHADOW):
        self.max_images = max_images
        checker = ImageChecker(VISION, lambda: self.max_images)
        self.history = HistoryCache(history_bytes)
        self._model = Preprocessor(
            load_template(FILES), Defaults(False), encoder, self.history, shadow, checker
        )

    async def send(self, path, sent, owner="a", limit=2**20):
        data, model, kind = json.dumps(sent).encode(), self._model, KINDS[path]
        self.record = Record("test")
        parsed = await parse(model, kind, data, resume(model, kind, data, owner))
        prompt = await tokenize(model, render(model, parsed), self.record, limit, owner)
        remember(model, prompt, self.record)
        assert are_in_place(prompt.ids, prompt.images)
        return prompt

    async def text(self, path, sent):
        return self.spell(await self.send(path, sent))

    def spell(self, prompt):
        ids = collapse(prompt.ids, prompt.images, VISION.token_id).tolist()
        return self._model.encoder.reference.decode(ids, skip_special_tokens=False)


def sizes(prompt):
    return [Image.open(BytesIO(image.file)).size for image in prompt.images]


@pytest.mark.parametrize(
    "vector", [each for each in VECTORS if each["kind"] == "conversation"], ids=lambda each: each["name"]
)
async def test_the_reference_conversations(new_gateway, vector):
    gateway = new_gateway()
    prompt = await gateway.send(CHAT if vector["api"] == "chat" else MESSAGES, vector["body"])
    ids = collapse(prompt.ids, prompt.images, VISION.token_id).tolist()
    assert gateway.spell(prompt) == vector["prompt"]
    assert (len(ids), ids.count(VISION.token_id)) == (vector["ids_before_expansion"], vector["image_ids"])
    assert len(prompt.ids) == vector["prompt_tokens"]
    assert sizes(prompt) == [(each["width"], each["height"]) for each in vector["images"]]
    assert [image.tokens for image in prompt.images] == [each["tokens"] for each in vector["images"]]


def random_parts(rng, path, *, broken=False):
    def part():
        if rng.random() < 0.4:
            return text_part(path, rng.choice(["Look", "cart\n", "é 東京"]))
        if broken and rng.random() < 0.3:
            return image_part(path, rng.choice([png_claiming(90, 90), b"text", "http://127.0.0.1:9/a.png"]))
        return image_part(path, plain((rng.randint(1, 40), rng.randint(1, 40)), rng.randrange(256)))

    return [part() for _ in range(rng.randint(1, 3))]


def random_turn(rng, path, number, **options):
    if rng.random() < 0.3:
        return [{"role": "assistant", "content": "Go on"}, user(*random_parts(rng, path, **options))]
    return call_and_result(path, f"call_{number}", random_parts(rng, path, **options))


@pytest.mark.parametrize("path", PATHS)
async def test_random_conversations_render_as_deepseek_recipe_does(new_gateway, path):
    gateway = new_gateway()
    options = recipe.ConversionOptions().with_model_alias("default", recipe.ModelVersion.DeepseekV41Flash)
    encoding = recipe.DeepseekV41Encoding()
    for seed in range(40):
        rng = random.Random(seed)
        turns = [item for number in range(rng.randrange(4)) for item in random_turn(rng, path, number)]
        sent = body(path, user(*random_parts(rng, path)), *turns)
        conversation = RECIPE_REQUESTS[path](json.dumps(sent).encode()).convert(options).conversation
        expected = encoding.render_conversation(conversation).prompt.replace("<｜image｜>", IMAGE)
        assert await gateway.text(path, sent) == expected, seed


async def test_grounding_is_tokens_only_in_the_assistants_words_as_in_deepseek_recipe(new_gateway):
    text = "It is <｜ref｜>the cart<｜/ref｜><｜box｜>[1, 2, 3, 4]<｜/box｜>, not <｜deepseek_image｜>"
    reply, result = call_and_result(CHAT, "a", text)
    reply |= {"content": text, "reasoning_content": text}
    reply["tool_calls"][0]["function"]["arguments"] = json.dumps({"where": text})
    sent = body(CHAT, user(text_part(CHAT, text)), reply, result) | {"thinking": {"type": "enabled"}}
    sent["tools"] = [{"type": "function", "function": {"name": "shot", "parameters": {"type": "object"}}}]
    options = recipe.ConversionOptions().with_model_alias("default", recipe.ModelVersion.DeepseekV41Flash)
    conversation = recipe.ChatCompletionRequest(json.dumps(sent).encode()).convert(options).conversation
    tokenizer = recipe.Tokenizer.from_file(str(FILES.folder / "tokenizer.json"))
    ids = (await new_gateway().send(CHAT, sent)).ids.tolist()
    assert ids == recipe.DeepseekV41Encoding().with_tokenizer(tokenizer).encode(conversation)
    assert ids.count(FILES.added_tokens["<｜box｜>"]) == 2


@pytest.mark.parametrize("path", PATHS)
async def test_a_growing_conversation_keeps_its_prefix_and_equals_a_whole_read(new_gateway, path):
    checks = []
    shadow = Shadow(1, lambda kind, matched: checks.append(matched))
    warm, cold = new_gateway(max_images=14, shadow=shadow), new_gateway(max_images=14, history_bytes=0)
    first = user(text_part(path, LONG_TEXT), image_part(path, plain()), image_part(path, "file:///a.png"))
    rng, items, last = random.Random(1), [first], []
    for number in range(20):
        resumed, whole = [await each.send(path, body(path, *items)) for each in (warm, cold)]
        assert (resumed.ids.tolist(), resumed.images) == (whole.ids.tolist(), whole.images)
        assert warm.record.images == cold.record.images
        assert resumed.ids.tolist()[: len(last)] == last
        assert (warm.record.resumed, warm.record.divergence) == (number > 0, None)
        items, last = items + random_turn(rng, path, number, broken=True), resumed.ids.tolist()
    assert set(warm.record.images) == {"shown", "unreadable", "not_inline", "too_many"}
    assert all(await asyncio.to_thread(wait_until, lambda: checks))


@pytest.mark.parametrize("path", PATHS)
async def test_fifty_screenshots_are_decoded_once_and_off_the_loop(new_gateway, decodes, monkeypatch, path):
    gateway, items = new_gateway(), [user(text_part(path, LONG_TEXT))]
    for number in range(50):
        items += call_and_result(path, f"call_{number}", [image_part(path, plain(color=number))])
    await gateway.send(path, body(path, *items))
    assert len(decodes) == 50 and threading.current_thread() not in decodes

    await gateway.send(path, body(path, user(text_part(path, "Edited")), *items[1:]))
    assert (gateway.record.resumed, gateway.record.images, len(decodes)) == (False, {"shown": 50}, 50)
    await gateway.send(path, body(path, *items), owner="another key")
    assert len(decodes) == 100

    monkeypatch.delattr(fates, "read_inline")  # a resumed turn does not even look at them
    prompt = await gateway.send(path, body(path, *items, *call_and_result(path, "last", "Done")))
    assert (gateway.record.resumed, len(prompt.images)) == (True, 50)


async def test_another_image_of_the_same_size_is_a_divergence(new_gateway):
    def sent(color):
        turns = [call_and_result(CHAT, "a", [image_part(CHAT, plain(color=each))]) for each in (1, color, 3)]
        return body(CHAT, user(text_part(CHAT, LONG_TEXT)), *(item for turn in turns for item in turn))

    gateway = new_gateway()
    before, after = await gateway.send(CHAT, sent(2)), await gateway.send(CHAT, sent(9))
    assert len(before.ids) == len(after.ids)
    assert (before.ids != after.ids).argmax() == after.images[1].offset
    assert (gateway.record.divergence.at, gateway.record.divergence.index) == ("message", 4)


async def test_a_known_system_text_does_not_stand_for_another_image(new_gateway):
    gateway = new_gateway()
    for color in (1, 2, 2):
        system = {"role": "system", "content": [image_part(CHAT, plain(color=color)), LONG_TEXT]}
        prompt = await gateway.send(CHAT, body(CHAT, system, user("Hi")))
        assert [image.file for image in prompt.images] == [plain(color=color)]


async def test_a_known_system_text_goes_before_a_new_image(new_gateway):
    gateway, system = new_gateway(), {"role": "system", "content": LONG_TEXT}
    await gateway.send(CHAT, body(CHAT, system, user("Hi")))
    sent = body(CHAT, system, user(image_part(CHAT, plain())))
    assert await gateway.text(CHAT, sent) == await new_gateway().text(CHAT, sent)
    assert gateway.record.resumed


async def test_an_image_late_in_a_long_body_is_found(new_gateway):
    items = [user("Hi")]
    for number in range(40):
        items += call_and_result(CHAT, f"call_{number}", LONG_TEXT)
    gateway = new_gateway()
    text = await gateway.text(CHAT, body(CHAT, *items, user(image_part(CHAT, plain()))))
    assert text.endswith(f"{IMAGE}<｜Assistant｜></think>") and gateway.record.images == {"shown": 1}


async def test_the_prompt_follows_what_the_schedulers_can_read(new_gateway):
    gateway, items = new_gateway(), [user(LONG_TEXT, image_part(CHAT, plain()))]
    for number, (gateway.max_images, outcome) in enumerate(
        [(0, "text_only"), (9, "shown"), (0, "text_only")]
    ):
        for _ in range(2):
            items += call_and_result(CHAT, f"call_{number}", "Done")
            text = await gateway.text(CHAT, body(CHAT, *items))
            assert gateway.record.images == {outcome: 1}
            assert (IMAGE if outcome == "shown" else TEXT_ONLY.placeholder) in text


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("image", "omission"),
    [
        (b"", fates.UNREADABLE),
        (b"<svg/>", fates.UNREADABLE),
        (png_claiming(500, 500), fates.UNREADABLE),
        (png_claiming(60_000, 60_000), fates.PICTURE_TOO_LARGE),
        ("http://127.0.0.1:9/a.png", fates.NOT_INLINE),
        ("file:///a.png", fates.NOT_INLINE),
    ],
    ids=["empty", "svg", "cut short", "huge", "url", "file"],
)
async def test_an_image_that_cannot_be_shown_says_why(new_gateway, path, image, omission):
    gateway = new_gateway()
    text = await gateway.text(path, body(path, user(image_part(path, image), image_part(path, plain()))))
    assert f"<｜User｜>{omission.placeholder}\n\n{IMAGE}<" in text
    assert gateway.record.images == {omission.outcome: 1, "shown": 1}


BASE64 = base64.b64encode(plain((7, 7))).decode()


@pytest.mark.parametrize(
    ("path", "part", "outcome"),
    [
        (CHAT, {"type": "image_url", "image_url": data_url(plain())}, "shown"),
        (CHAT, image_part(MESSAGES, plain()), "shown"),
        (CHAT, image_part(CHAT, BASE64), "shown"),
        (CHAT, image_part(CHAT, f"DATA:application/octet-stream;base64,{BASE64.rstrip('=')}"), "shown"),
        (CHAT, image_part(CHAT, f"data:;base64,{BASE64[:37]}\r\n{BASE64[37:]}\n"), "shown"),
        (CHAT, image_part(CHAT, plain(), detail=7), "shown"),
        (CHAT, image_part(CHAT, "data:image/png;base64,é!"), "unreadable"),
        (CHAT, image_part(CHAT, "data:image/png;base64,AAAAA"), "unreadable"),
        (CHAT, image_part(CHAT, "/tmp/a.png"), "unreadable"),
        (CHAT, {"type": "image_url", "image_url": [7]}, "unreadable"),
        (CHAT, {"type": "image_url"}, "not_inline"),
        (RESPONSES, {"type": "input_image", "file_id": "file-1"}, "not_inline"),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}, "not_inline"),
        (MESSAGES, {"type": "image"}, "not_inline"),
        (MESSAGES, image_part(MESSAGES, data_url(plain())), "shown"),
        (MESSAGES, image_part(CHAT, plain()), "shown"),
    ],
)
async def test_each_way_to_send_an_image(new_gateway, monkeypatch, path, part, outcome):
    monkeypatch.setattr(inline, "CHUNK_CHARS", 15)
    gateway = new_gateway()
    await gateway.send(path, body(path, user(part)))
    assert gateway.record.images == {outcome: 1}


async def test_a_computer_calls_screenshot_is_shown(new_gateway):
    output = {"type": "computer_screenshot", "image_url": data_url(plain())}
    call = {"type": "computer_call", "call_id": "a", "action": {"type": "screenshot"}}
    sent = body(
        RESPONSES, user("Hi"), call, {"type": "computer_call_output", "call_id": "a", "output": output}
    )
    assert f"<tool_result>{IMAGE}</tool_result>" in await new_gateway().text(RESPONSES, sent)


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
async def test_a_result_that_is_one_bare_image_is_shown_and_not_spelled_out(new_gateway, path):
    sent = body(path, *call_and_result(path, "a", image_part(path, plain())))
    assert f"<tool_result>{IMAGE}</tool_result>" in await new_gateway().text(path, sent)


@pytest.mark.parametrize(("max_images", "omission"), [(9, MISPLACED), (0, TEXT_ONLY)])
async def test_an_image_in_messages_system_field_is_counted_once_on_every_turn(
    new_gateway, max_images, omission
):
    gateway, items = new_gateway(max_images=max_images), [user(text_part(MESSAGES, LONG_TEXT))]
    system = [text_part(MESSAGES, LONG_TEXT), image_part(MESSAGES, plain())]
    for number in range(4):
        prompt = await gateway.send(MESSAGES, body(MESSAGES, *items) | {"system": system})
        assert omission.placeholder in gateway.spell(prompt)
        assert gateway.record.images == {omission.outcome: 1}
        items += call_and_result(MESSAGES, f"call_{number}", "Done")
    assert prompt.is_next_turn


@pytest.mark.parametrize(("max_images", "reads"), [(9, "text and images"), (0, "text")])
@pytest.mark.parametrize(
    ("path", "kind"), [(CHAT, "file"), (MESSAGES, "document"), (RESPONSES, "input_file")]
)
async def test_a_documents_placeholder_says_what_the_model_reads(new_gateway, path, kind, max_images, reads):
    gateway = new_gateway(max_images=max_images)
    text = await gateway.text(path, body(path, user({"type": kind})))
    assert f"[document omitted: this model reads only {reads}]" in text and not gateway.record.images


@pytest.mark.parametrize("path", PATHS)
async def test_an_image_in_the_assistants_turn_is_omitted(new_gateway, path):
    gateway, reply = new_gateway(), {"role": "assistant", "content": [image_part(path, plain())]}
    asked = user(text_part(path, "Hi"))
    assert MISPLACED.placeholder in await gateway.text(path, body(path, asked, reply, asked))
    assert gateway.record.images == {"misplaced": 1}


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
async def test_detail_and_rotation_decide_the_count(new_gateway, path):
    wide, turned = plain((1920, 1080)), plain((1920, 1080), format="JPEG", orientation=6)
    parts = [
        image_part(path, wide, detail="low"),
        image_part(path, wide, detail="auto"),
        image_part(path, turned),
    ]
    low, high, upright = (await new_gateway().send(path, body(path, user(*parts)))).images
    assert (low.tokens, high.tokens, upright.tokens) == (192, 968, 986)
    assert low.digest != high.digest


@pytest.mark.parametrize(
    ("limit", "omission"),
    [
        ("MAX_FILE_BYTES", fates.FILE_TOO_LARGE),
        ("MAX_TOTAL_BYTES", fates.TOO_MANY_BYTES),
        ("MAX_TOTAL_PIXELS", fates.TOO_MANY_PIXELS),
    ],
)
async def test_an_image_past_a_limit_is_not_decoded_and_spoils_no_other(
    new_gateway, decodes, monkeypatch, limit, omission
):
    small, large = plain((10, 10)), plain((400, 400))
    gateway, sent = (
        new_gateway(),
        body(CHAT, user(*(image_part(CHAT, each) for each in (small, large, small)))),
    )
    values = {"MAX_FILE_BYTES": len(small), "MAX_TOTAL_BYTES": 2 * len(small), "MAX_TOTAL_PIXELS": 200}
    with monkeypatch.context() as patched:
        patched.setattr(fates, limit, values[limit])
        text = await gateway.text(CHAT, sent)
    assert f"{IMAGE}\n\n{omission.placeholder}\n\n{IMAGE}" in text and len(decodes) == 1

    assert len((await gateway.send(CHAT, sent)).images) == 3
    monkeypatch.setattr(fates, limit, values[limit])
    assert await gateway.text(CHAT, sent) == text  # though the large one is known by now


async def test_the_limit_on_a_prompt_counts_images_in_full(new_gateway):
    gateway, items = new_gateway(), [user(LONG_TEXT, image_part(CHAT, plain()))]
    for number in range(2):  # whole, and resumed
        tokens = len((await new_gateway().send(CHAT, body(CHAT, *items))).ids)
        with pytest.raises(PromptTooLong, match=f"{tokens} tokens > {tokens - 1}"):
            await gateway.send(CHAT, body(CHAT, *items), limit=tokens - 1)
        with pytest.raises(PromptTooLong, match=f"{tokens} tokens > 10 "):
            await gateway.send(CHAT, body(CHAT, *items), limit=10)
        await gateway.send(CHAT, body(CHAT, *items), limit=tokens)
        items += call_and_result(CHAT, f"call_{number}", [image_part(CHAT, plain(color=1))])
