"""Several models behind one URL."""

import json
from contextlib import ExitStack

import anthropic
import openai
import pytest
from click.testing import CliRunner

from gateway import create_app
from gateway.cli import main
from loadtest import servers
from loadtest.servers import wait_until
from loadtest.v4_folder import v4_folder
from scheduler_bridge.errors import StartupError
from tests.operations.support import chat, http, model, post, status, stream

CONFIG = """\
model = "{v4}"
served_model_name = "claude-haiku-killer"
scheduler = ["{large}"]
max_output_tokens = 7

[Models."team/Small-1.5"]
model = "{smol}"
scheduler = "{small}"
aliases = ["claude-haiku-*", "GPT-?-mini"]
Context-Length = "4k"

[models.absent]
model = "{smol}"
scheduler = ["{small}-absent"]
aliases = "claude-haiku-4-5, other"
"""
LARGE, SMALL = "claude-haiku-killer", "team/Small-1.5"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("m")
    with ExitStack() as stack:
        addresses = {}
        one_slot = ("--max-running-requests", 1, "--max-queued-requests", 0, "--sim-token-ms", 2)
        for name, files in (("large", v4_folder()), ("small", model())):
            (replies := folder / name).write_text(json.dumps({"text": f"I am {name}."}))
            flags = ("--model", files, "--engine", "sim", "--sim-replies", replies, *one_slot)
            addresses[name] = stack.enter_context(servers.scheduler(*flags, wait=False)).address
        (config := folder / "forebay.toml").write_text(
            CONFIG.format(v4=v4_folder(), smol=model(), **addresses)
        )
        server = stack.enter_context(servers.serve("--config", config, "--default-thinking", "false"))
        wait_until(lambda: status(server, f"/ready?model={SMALL}") == 200, 300)
        yield server


@pytest.mark.parametrize(
    ("name", "served"),
    [
        (SMALL, SMALL),
        (SMALL.upper(), SMALL),
        ("claude-haiku-4-5", SMALL),  # the earlier table's alias wins
        ("gpt-5-mini", SMALL),
        (LARGE, LARGE),  # though an alias matches it
        ("gpt-5-mini-2", LARGE),
        ("claude-opus-4", LARGE),
    ],
)
def test_a_name_or_an_alias_chooses_the_model_on_every_api(server, name, served):
    text, messages = "I am small." if served == SMALL else "I am large.", chat()["messages"]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        completion = client.chat.completions.create(model=name, messages=messages)
        assert (completion.model, completion.choices[0].message.content) == (served, text)
        assert server.record(completion._request_id)["model"] == served
        assert client.responses.create(model=name, input="Hi").output_text == text
        assert client.completions.create(model=name, prompt="Hi").choices[0].text == text
        assert client.models.retrieve(name).id == served
    with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
        assert client.messages.create(model=name, messages=messages, max_tokens=9).content[-1].text == text
    assert post(server, {"text": "Hi", "model": name}, path="/generate").json()["text"] == text


def test_each_model_has_its_own_template_tokenizer_and_limits(server):
    prompts = [
        post(server, chat(model=name), path="/v1/chat/completions/render").json() for name in (LARGE, SMALL)
    ]
    assert "<｜User｜>" in prompts[0]["prompt"] and "<|im_start|>" in prompts[1]["prompt"]
    tokens = [
        post(server, {"prompt": "Hello", "model": name}, path="/tokenize").json() for name in (LARGE, SMALL)
    ]
    assert tokens[0]["tokens"] != tokens[1]["tokens"]
    long = "word " * 5000
    assert "> 3999 maximum" in post(server, chat(long, model=SMALL)).text
    assert post(server, chat(long)).status_code == 200
    # The default model's `max_output_tokens` is its own.
    endless = [{"prompt": "Hi", "ignore_eos": True, "model": name} for name in (LARGE, SMALL)]
    usages = [post(server, body, path="/v1/completions").json()["usage"] for body in endless]
    assert [usage["completion_tokens"] for usage in usages] == [7, 16]


def test_a_full_or_absent_model_refuses_only_its_own_requests(server):
    assert post(server, chat(model="other")).json()["error"]["code"] == "unavailable"
    for busy, free in ((LARGE, SMALL), (SMALL, LARGE)):
        with stream(server, 3000, model=busy, ignore_eos=True, rid="busy"):
            assert post(server, chat(model=busy)).json()["error"]["code"] == "overloaded"
            assert post(server, chat(model=free)).status_code == 200
            assert post(server, {"rid": "busy"}, path="/abort_request").json() == {"aborted": 1}


def test_the_list_the_probe_and_the_info_routes_know_the_models(server):
    listed = http.get(f"{server.url}/v1/models").json()["data"]
    assert [each["id"] for each in listed] == [LARGE, SMALL, "absent"]
    assert (listed[1]["max_model_len"], listed[1]["aliases"]) == (4000, ["claude-haiku-*", "GPT-?-mini"])
    states = http.get(f"{server.url}/ready").raise_for_status().json()["models"]
    assert (states[LARGE], states[SMALL]) == ("ready", "ready") and "not connected" in states["absent"]
    assert status(server, "/ready?model=absent") == 503
    assert http.get(f"{server.url}/server_info", params={"model": SMALL}).json()["dialect"] == "jinja"


def test_metrics_are_by_model_and_no_clients_name_becomes_a_label(server):
    def counts():
        names = (
            "requests_total",
            "prompt_tokens_total",
            "context_tokens_sum",
            "time_to_first_token_seconds_count",
        )
        return [server.metric(f"forebay_{name}", model=SMALL) for name in names]

    before = counts()
    post(server, chat(model="private-name"))
    tokens = post(server, chat(model="claude-haiku-private")).json()["usage"]["prompt_tokens"]
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, tokens, tokens, 1]
    assert [server.metric("forebay_scheduler_up", model=name) for name in (LARGE, SMALL, "absent")] == [
        1,
        1,
        0,
    ]
    assert "private" not in http.get(f"{server.url}/metrics").text


def connect(server, *arguments):
    return CliRunner().invoke(main, ["connect", *arguments, "--url", server.url])


def test_connect_gives_side_tasks_to_the_model_that_answers_for_haiku(server):
    claude = connect(server, "claude").stdout
    assert f"ANTHROPIC_MODEL={LARGE}\n" in claude and "ANTHROPIC_DEFAULT_HAIKU_MODEL" not in claude
    opencode = json.loads(connect(server, "opencode").stdout)
    assert (opencode["model"], opencode["small_model"]) == (f"forebay/{LARGE}", f"forebay/{SMALL}")
    assert opencode["provider"]["forebay"]["models"][SMALL]["limit"]["context"] == 4000


def test_connect_takes_a_models_name(server):
    assert (
        f'model = "{SMALL}"\nmodel_context_window = 4000'
        in connect(server, "codex", "--model", SMALL.lower()).stdout
    )
    assert f"serves {LARGE!r}, {SMALL!r}, 'absent'" in connect(server, "codex", "--model", "smal").stderr
    assert "is not ready" in connect(server, "codex", "--model", "absent").stderr


def test_the_status_page_has_every_model_and_the_same_settings_as_connect(server):
    models = http.get(f"{server.url}/status").json()["models"]
    assert [(each["name"], each["schedulers"][0]["state"]) for each in models] == [
        (LARGE, "ready"),
        (SMALL, "ready"),
        ("absent", "down"),
    ]
    shown = http.get(f"{server.url}/status/agents", params={"url": server.url}).json()
    assert len(shown) == 9
    for each in shown[:6]:
        assert each["settings"] + "\n" == connect(server, each["name"], "--model", each["model"]).stdout


def test_usage_is_counted_under_the_served_name(server):
    for name in ("claude-opus-4", "gpt-5-mini"):
        post(server, chat(model=name))
    wait_until(
        lambda: {row["model"] for row in http.get(f"{server.url}/usage").json()["usage"]} == {LARGE, SMALL}
    )


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('[models.a]\nmodel = "m"', r"\[models.a\]: scheduler is required"),
        ('[models.a]\nscheduler = "ipc:///s"', r"\[models.a\]: model is required"),
        ("[models.a]\nalias = []", "unknown key 'alias'; the nearest is 'aliases'"),
        ("[models.a]\naliases = [1]", r"\[models.a\]: aliases is"),
        ("[models.a]\nport = 1", "port is not a setting of one model; move it above"),
        ("[models.a]\ndialect = 'x'", r"\[models.a\]: dialect is 'x': Choose one of"),
        ("[models.qwen2.5]\nmodel = 'm'", r'quote a name that has a dot, as in \[models."qwen2.5"\]'),
        ('[models." "]', "a name is printable"),
        ("[models.a]\n[MODELS.a]", r"\[models.a\] is given twice"),
        ("models = ['a']", "write a table for each"),
        (
            "[models.MAIN]\nmodel = 'm'\nscheduler = 'ipc:///s'",
            r"\[models.MAIN\]: another model has this name",
        ),
        ("[models.a]\nmodel = './gone'\nscheduler = 'ipc:///s'", r"\[models.a\]: .*gone is not a folder"),
    ],
)
def test_a_bad_table_is_named(tmp_path, table, message):
    (config := tmp_path / "forebay.toml").write_text(table)
    with pytest.raises(StartupError, match=message):
        create_app(config=config, model=model(), served_model_name="main", scheduler=f"ipc://{tmp_path}/s")
