"""What a reply's logprobs hold in the gateway."""

import json
from types import SimpleNamespace

import httpx
import pytest

from gateway.app import App
from gateway.generation import sending
from gateway.settings.fields import GatewaySettings
from loadtest.servers import scheduler
from loadtest.v4_folder import v4_folder

TOKENS = 200
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "logprobs": True, "top_logprobs": 20}
BODIES = {
    "/v1/chat/completions": CHAT | {"max_tokens": TOKENS, "ignore_eos": True},
    "/v1/completions": {"prompt": "Hi", "logprobs": 20, "max_tokens": TOKENS, "ignore_eos": True},
    "/generate": {
        "text": "Hi",
        "return_logprob": True,
        "top_logprobs_num": 20,
        "sampling_params": {"max_new_tokens": TOKENS, "ignore_eos": True},
    },
}


@pytest.fixture(scope="module")
def address():
    with scheduler("--model", v4_folder(), "--engine", "sim") as running:
        yield running.address


@pytest.fixture
async def gateway(address, monkeypatch):
    app, ended = App(GatewaySettings(model=str(v4_folder()), scheduler=(address,), request_log="off")), []
    remove = app.services.live.remove
    monkeypatch.setattr(app.services.live, "remove", lambda each: (ended.append(each), remove(each)))
    http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
    async with app.services.running(app), http:
        await app.services.models.default.fleet.became_ready.wait()
        yield SimpleNamespace(post=http.post, ended=ended)


async def test_a_stream_keeps_no_logprobs_that_it_has_sent(gateway):
    for path, body in BODIES.items():
        response = await gateway.post(path, json=body | {"stream": True})
        assert len(response.text) > TOKENS * 20 * 10, response.text[:300]
        (choice,) = gateway.ended.pop().choices
        assert len(choice.logprobs) == TOKENS and not any(each.top for each in choice.logprobs)


async def test_a_whole_response_has_a_limit_on_its_logprobs(gateway, monkeypatch):
    path = "/v1/completions"
    monkeypatch.setattr(sending, "MAX_KEPT_LOGPROBS", TOKENS * 21)
    assert (await gateway.post(path, json=BODIES[path])).status_code == 200
    refused = await gateway.post(path, json=BODIES[path] | {"n": 2})
    assert refused.status_code == 400 and json.loads(refused.text)["error"]["message"].startswith("logprobs:")
    assert (await gateway.post(path, json=BODIES[path] | {"n": 2, "stream": True})).status_code == 200
