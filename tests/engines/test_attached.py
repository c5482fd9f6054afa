"""`--engine-url`, against a fake server. `scripts/test-engines` tests it with the real ones."""

from contextlib import closing
from types import SimpleNamespace

import httpx
import openai
import pytest

from loadtest.servers import scheduler, serve, wait_until
from loadtest.v4_folder import v4_folder
from scheduler_bridge import engines
from scheduler_bridge.engines.attached.url import base_url
from scheduler_bridge.errors import StartupError
from scheduler_bridge.settings import SchedulerSettings
from tests.engines.fake_server import CONTEXT_LENGTH, FIRST_ID, KEY, REFUSED_TOP_K, FakeServer

PATIENCE_S = 120
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}


@pytest.fixture(scope="module", params=["sglang", "vllm"])
def rig(request):
    """The scheduler starts before its server, and so has to wait for it."""
    model = ["--model", v4_folder()]
    with closing(FakeServer(request.param, v4_folder())) as server:
        attach = ["--engine", request.param, "--engine-url", f"{server.url}/v1/"]
        with (
            scheduler(*model, *attach, wait=False, env={"FOREBAY_ENGINE_API_KEY": KEY}) as behind,
            serve(*model, "--scheduler", behind.address, wait=False) as front,
            httpx.Client(base_url=front.url, timeout=PATIENCE_S) as http,
            openai.OpenAI(base_url=f"{front.url}/v1", api_key="none", max_retries=0) as client,
        ):
            behind.wait_for_log("waiting for")
            server.start()
            wait_until(lambda: http.get("/ready").is_success, PATIENCE_S)
            yield SimpleNamespace(
                server=server, scheduler=behind, http=http, chat=client.chat.completions.create
            )


def generate(rig, **sampling):
    return rig.http.post("/generate", json={"input_ids": [5, 6, 7], "sampling_params": sampling})


def report(rig):
    return rig.http.get("/server_info").json()["schedulers"][0]


def test_ids_go_in_and_out_with_the_count_of_cached_ones(rig):
    reply = generate(rig, max_new_tokens=3).json()
    assert reply["output_ids"] == [FIRST_ID, FIRST_ID + 1, FIRST_ID + 2]
    assert reply["meta_info"]["cached_tokens"] == 2
    sent = rig.server.bodies[-1]
    assert sent.get("input_ids", sent.get("prompt")) == [5, 6, 7]


def test_the_servers_limits_and_load_are_reported(rig):
    assert report(rig)["context_length"] == CONTEXT_LENGTH
    wait_until(
        lambda: (report(rig)["cache_used_tokens"], report(rig)["cache_capacity_tokens"]) == (2048, 8192)
    )


def test_start_up_names_what_the_launch_lacks_with_its_flag_and_never_the_key(rig):
    expected = {
        "sglang": [
            "--reasoning-parser deepseek-v4 --enable-strict-thinking",
            "--enable-priority-scheduling",
            "SGLANG_RETURN_ORIGINAL_LOGPROB=1",
        ],
        "vllm": ["--reasoning-parser deepseek_v4", "VLLM_SERVER_DEV_MODE=1", "vLLM 0.99.0 is untested"],
    }
    log = rig.scheduler.log()
    assert [each for each in expected[rig.server.engine] if each not in log] == []
    assert "xgrammar" not in log and KEY not in log
    assert "thinking_budget" not in report(rig)["capabilities"]


def test_a_constraint_after_reasoning_is_refused_with_the_flag_that_it_needs(rig):
    fields = HELLO | {"response_format": {"type": "json_object"}}
    with pytest.raises(openai.BadRequestError, match="--reasoning-parser deepseek"):
        rig.chat(**fields, reasoning_effort="high")
    assert rig.chat(**fields, reasoning_effort="none").usage.completion_tokens == 2


def test_the_servers_own_refusal_is_a_400(rig):
    response = generate(rig, top_k=REFUSED_TOP_K)
    assert response.status_code == 400
    assert "top_k: not that one" in response.text


def test_a_schema_is_tried_once_and_refused_before_the_stream_starts(rig):
    format_ = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "colour"}}}
    before = len(rig.server.bodies)
    for _ in range(2):
        with pytest.raises(openai.BadRequestError, match=r"does not compile: .*colour"):
            rig.chat(**HELLO, response_format=format_, reasoning_effort="none", stream=True)
    assert len(rig.server.bodies) == before + 1


def test_a_client_that_leaves_aborts_its_request_at_the_server(rig):
    with rig.chat(**HELLO | {"max_tokens": 4000}, stream=True):
        wait_until(lambda: rig.server.running == 1)
    wait_until(lambda: rig.server.running == 0)
    if rig.server.engine == "sglang":
        wait_until(lambda: rig.server.bodies[-1]["rid"] in rig.server.aborted)


# Last, because the server returns with another launch.
def test_the_servers_death_ends_its_streams_and_its_return_is_a_new_scheduler(rig):
    with rig.chat(**HELLO | {"max_tokens": 4000}, stream=True) as stream:
        wait_until(lambda: rig.server.running == 1)
        rig.server.stop()
        with pytest.raises(openai.APIError, match="try again"):
            list(stream)
    wait_until(lambda: rig.http.get("/ready").status_code == 503)

    rig.server.reasons = True
    rig.server.start()
    wait_until(lambda: rig.http.get("/ready").is_success, PATIENCE_S)
    assert "thinking_budget" in report(rig)["capabilities"]
    assert generate(rig, max_new_tokens=1).json()["output_ids"] == [FIRST_ID]

    rig.server.stop()
    rig.scheduler.wait_for_log(r"(?s)is gone.*is gone.*waiting for")
    rig.scheduler.process.terminate()
    assert rig.scheduler.process.wait(PATIENCE_S) == 0
    assert "Traceback" not in rig.scheduler.log()


@pytest.fixture(scope="module")
def sglang_server():
    with closing(FakeServer("sglang", v4_folder())) as server:
        server.start()
        yield server


def test_one_command_serves_in_front_of_a_server_and_shows_its_key_nowhere(sglang_server):
    attach = ["--engine", "sglang", "--engine-url", sglang_server.url, "--engine-api-key", KEY]
    with serve("--model", v4_folder(), *attach) as front, httpx.Client(base_url=front.url) as http:
        assert http.post("/v1/chat/completions", json=HELLO).json()["usage"]["completion_tokens"] == 2
        assert KEY not in http.get("/server_info").text + front.log()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"engine_api_key": "wrong"}, "give the right one with --engine-api-key"),
        ({"engine_api_key": "pasted\u00a0key"}, "not printable ASCII"),
        ({"engine": "vllm"}, "status 404; check that it is vLLM's own port"),
        ({"engine": "builtin"}, "needs --engine sglang or --engine vllm"),
        ({"engine_args": ("--tp", "2")}, "takes no arguments after `--`"),
        ({"context_length": CONTEXT_LENGTH + 1}, f"more than the {CONTEXT_LENGTH}"),
    ],
)
def test_what_waiting_cannot_mend_ends_the_start(sglang_server, changes, message):
    fields = {"engine": "sglang", "engine_url": sglang_server.url, "engine_api_key": KEY} | changes
    with pytest.raises(StartupError, match=message):
        engines.load(SchedulerSettings(model=str(v4_folder()), **fields))


def test_a_server_with_another_model_is_refused(sglang_server, tmp_path):
    (tmp_path / "config.json").write_text('{"vocab_size": 2}')
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": [{"content": "<|im_start|>", "id": 1}]}')
    attach = {"engine": "sglang", "engine_url": sglang_server.url, "engine_api_key": KEY}
    with pytest.raises(StartupError, match="has another vocabulary than --model"):
        engines.load(SchedulerSettings(model=str(tmp_path), **attach))


@pytest.mark.parametrize(
    "typed", ["http://gpu:30000", "gpu:30000", "HTTP://gpu:30000/", "http://gpu:30000/v1/"]
)
def test_a_url_may_be_typed_as_for_any_client(typed):
    assert base_url(typed) == "http://gpu:30000"


@pytest.mark.parametrize(
    "typed",
    ["tcp://gpu:1", "http://", "gpu:port", "http://[::1", "http://gpu?key=secret", "http://a:secret@gpu"],
)
def test_a_bad_url_is_refused_without_being_repeated(typed):
    with pytest.raises(StartupError, match=r"^--engine-url ") as raised:
        base_url(typed)
    assert "secret" not in str(raised.value)
