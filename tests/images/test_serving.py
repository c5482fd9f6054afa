"""Images through a real gateway and scheduler, with the official clients."""

import json
import random
import subprocess
import sys

import anthropic
import httpx
import openai
import pytest
from PIL import Image

from gateway.conversation.images import TEXT_ONLY
from loadtest.servers import ROOT, scheduler, serve
from tests.images.files import (
    CHAT,
    FILES,
    IMAGE,
    MESSAGES,
    RESPONSES,
    VISION,
    body,
    call_and_result,
    image_part,
    plain,
    png_claiming,
    saved,
    user,
)

TOKENS = VISION.tokens((64, 48))
REPLY = "<｜ref｜>Cart<｜/ref｜><｜box｜>[1, 2, 3, 4]<｜/box｜>"
FRAME_TOKENS = 4  # the beginning, the user's and the assistant's tokens, and the think mark


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    script = tmp_path_factory.mktemp("images") / "replies.jsonl"
    script.write_text(json.dumps({"text": REPLY}))
    with serve("--model", FILES.folder, "--engine", "sim", "--sim-replies", script) as server:
        yield server


def post(server, path, sent):
    return httpx.post(server.url + path, json=sent, timeout=120).raise_for_status()


def logged(server, response):
    return server.record(response.headers["x-request-id"])


@pytest.mark.parametrize("format", ["PNG", "JPEG", "GIF", "WEBP"])
def test_usage_counts_an_image_in_full_on_every_api(gateway, format):
    file, expected = plain((1280, 720), format=format), 578 + FRAME_TOKENS
    chat, messages, responses = (
        body(path, user(image_part(path, file))) for path in (CHAT, MESSAGES, RESPONSES)
    )
    with openai.OpenAI(base_url=f"{gateway.url}/v1", api_key="none", max_retries=0) as client:
        completion = client.chat.completions.create(extra_body={"thinking": chat.pop("thinking")}, **chat)
        assert completion.usage.prompt_tokens == expected
        assert client.responses.create(**responses).usage.input_tokens == expected
    with anthropic.Anthropic(base_url=gateway.url, api_key="none", max_retries=0) as client:
        usage = client.messages.create(**messages).usage
        assert usage.input_tokens + usage.cache_read_input_tokens == expected
        del messages["max_tokens"]
        assert client.messages.count_tokens(**messages).input_tokens == expected


def test_the_client_reads_where_the_model_points(gateway):
    answer = post(gateway, CHAT, body(CHAT, user(image_part(CHAT, plain()))) | {"max_tokens": 99}).json()
    assert answer["choices"][0]["message"]["content"] == REPLY


def test_the_cache_serves_the_same_image_and_not_another_of_its_size(gateway):
    def cached(color):
        sent = body(CHAT, user(image_part(CHAT, plain(color=color))))
        return post(gateway, CHAT, sent).json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert (cached(201), cached(202)) == (0, 0)
    assert cached(201) > TOKENS - 16


def test_each_images_fate_is_logged_and_counted(gateway):
    before = gateway.metric("forebay_images_total", outcome="unreadable")
    parts = [image_part(CHAT, each) for each in (plain(), png_claiming(99, 99), b"text")]
    record = logged(gateway, post(gateway, CHAT, body(CHAT, user("Hi"), *call_and_result(CHAT, "a", parts))))
    assert (record["status"], record["images"]) == (200, {"shown": 1, "unreadable": 2})
    assert gateway.metric("forebay_images_total", outcome="unreadable") == before + 2
    assert "images" not in logged(gateway, post(gateway, CHAT, body(CHAT, user("Hi"))))


def test_render_shows_what_the_model_gets(gateway):
    parts = [image_part(CHAT, plain()), image_part(CHAT, b"text")]
    shown = post(gateway, f"{CHAT}/render", body(CHAT, user(*parts))).json()
    assert f"<｜User｜>{IMAGE}\n\n[image omitted: it is not a whole PNG" in shown["prompt"]
    assert shown["token_ids"][2 : TOKENS + 2] == [VISION.token_id] * TOKENS
    assert shown["token_ids"].count(VISION.token_id) == TOKENS


def test_a_body_as_large_as_deepseeks_api_takes_is_served(gateway):
    noise = Image.frombytes("RGB", (2500, 2500), random.Random(0).randbytes(3 * 2500 * 2500))
    part = image_part(CHAT, saved(noise, compress_level=0))
    response = post(gateway, CHAT, body(CHAT, user(part, part)))
    assert 47 * 2**20 < len(response.request.content) <= 48 * 2**20
    assert logged(gateway, response)["images"] == {"shown": 2}


def opencode_inputs(server):
    command = [sys.executable, "-m", "gateway", "connect", "opencode", "--url", server.url]
    settings = json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)
    (model,) = settings["provider"]["forebay"]["models"].values()
    return model["modalities"]["input"]


def test_connect_says_whether_the_model_reads_images(gateway, v4_gateway):
    assert (opencode_inputs(gateway), opencode_inputs(v4_gateway)) == (["text", "image"], ["text"])


def test_a_text_model_keeps_the_placeholder_and_logs_it(v4_gateway):
    sent = body(CHAT, user(image_part(CHAT, plain())))
    assert logged(v4_gateway, post(v4_gateway, CHAT, sent))["images"] == {"text_only": 1}
    assert TEXT_ONLY.placeholder in post(v4_gateway, f"{CHAT}/render", sent).json()["prompt"]


def test_beside_the_release_an_image_is_a_placeholder(trees):
    with (
        scheduler("--model", FILES.folder, "--engine", "sim", root=trees.scheduler) as behind,
        serve("--model", FILES.folder, "--scheduler", behind.address, root=trees.gateway) as front,
    ):
        image, text = (
            post(front, CHAT, body(CHAT, user(part))).json()
            for part in (image_part(CHAT, plain()), {"type": "text", "text": TEXT_ONLY.placeholder})
        )
    assert image["choices"] == text["choices"]  # `sim` seeds its reply with the prompt
