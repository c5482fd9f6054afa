import json
import socketserver
import subprocess
import threading
import tomllib
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from gateway.agent_settings import AGENTS, Gateway, advice
from gateway.cli import main
from gateway.commands.connect import root_url
from loadtest.servers import free_port, serve
from loadtest.v4_folder import v4_folder

KEY = "sk-'a' \"b\" $HOME \\n"
MODEL = "team/V4 'Flash'"


@pytest.fixture(scope="module")
def server():
    flags = ["--engine", "sim", "--api-key", KEY, "--served-model-name", MODEL, "--context-length", 40_000]
    with serve("--model", v4_folder(), *flags) as running:
        yield running


def connect(*arguments, key=None):
    return CliRunner().invoke(main, ["connect", *arguments], env={"FOREBAY_API_KEY": key})


def refusal(*arguments):
    result = connect("codex", *arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    (line,) = result.stderr.splitlines()
    return line


def read_claude(text):
    names = [
        "ANTHROPIC_BASE_URL",
        "ANTHROPIC_AUTH_TOKEN",
        "ANTHROPIC_MODEL",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS",
    ]
    script = f"{text}\nprintf '%s\\0' " + " ".join(f'"${name}"' for name in names)
    url, key, model, context, _ = subprocess.check_output(["sh", "-c", script]).decode().split("\0")
    return Gateway(url, key, model, int(context))


def read_codex(text):
    settings = tomllib.loads(text)
    provider = settings["model_providers"][settings["model_provider"]]
    url, _ = provider["base_url"].rsplit("/v1", 1)
    key = provider["experimental_bearer_token"]
    return Gateway(url, key, settings["model"], settings["model_context_window"])


def read_opencode(text):
    assert "{env:" not in text
    assert "{file:" not in text
    settings = json.loads(text)
    name, model = settings["model"].split("/", 1)
    provider = settings["provider"][name]
    url, _ = provider["options"]["baseURL"].rsplit("/v1", 1)
    return Gateway(url, provider["options"]["apiKey"], model, provider["models"][model]["limit"]["context"])


READERS = {"claude": read_claude, "codex": read_codex, "opencode": read_opencode}


@pytest.mark.parametrize("agent", AGENTS)
def test_stdout_holds_only_the_running_gateways_settings(server, agent):
    result = connect(agent, "--url", f"{server.url}/v1/", key=f"{KEY}\r\n")
    assert READERS[agent](result.stdout) == Gateway(server.url, KEY, MODEL, 40_000)
    assert "the context is 40000 tokens" in result.stderr


@pytest.mark.parametrize("agent", AGENTS)
def test_gateway_without_keys_gets_a_placeholder_and_no_warning(v4_gateway, agent):
    result = connect(agent, "--url", v4_gateway.url)
    assert READERS[agent](result.stdout).key == "none"
    assert "Warning" not in result.stderr


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("text", ["a'b\"c\\", "$(echo x) `echo y`", "東京 🙂\n\t\x7f", "{env:HOME}{file:x}"])
def test_any_name_or_key_is_read_back_as_it_was(agent, text):
    gateway = Gateway("http://127.0.0.1:8000", text, text, 131_072)
    assert READERS[agent](AGENTS[agent].settings(gateway)) == gateway


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("localhost:8000", "http://localhost:8000"),
        (" HTTP://127.0.0.1:8000/v1/ ", "http://127.0.0.1:8000"),
        ("https://[::1]/", "https://[::1]"),
        ("localhost/team/llm/v1", "http://localhost/team/llm"),
    ],
)
def test_url_is_taken_as_people_type_it(typed, url):
    assert root_url(typed) == url


@pytest.mark.parametrize("typed", ["", "ftp://localhost", "localhost:99999", "http://me@localhost"])
def test_url_that_is_none_is_named(typed):
    assert "is not an address" in refusal("--url", typed)


def test_missing_wrong_and_unsendable_keys_are_told_apart(server):
    assert "needs a key" in refusal("--url", server.url)
    assert "does not accept this key" in refusal("--url", server.url, "--api-key", "other")
    assert "printable ASCII" in refusal("--url", server.url, "--api-key", "a\nb")


def test_gateway_that_is_not_running_is_named():
    url = f"http://127.0.0.1:{free_port()}"
    assert f"cannot reach {url}" in refusal("--url", url)


def test_gateway_without_a_scheduler_is_not_ready(tmp_path):
    with serve("--model", v4_folder(), "--scheduler", f"ipc://{tmp_path}/none", wait=False) as waiting:
        assert "is not ready" in refusal("--url", waiting.url)


@contextmanager
def answering(data):
    class Handler(socketserver.StreamRequestHandler):
        def handle(self):
            while self.rfile.readline().strip():
                pass
            self.wfile.write(data)

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as other:
        threading.Thread(target=other.serve_forever, args=(0.01,)).start()
        try:
            yield f"127.0.0.1:{other.server_address[1]}"
        finally:
            other.shutdown()


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.0 200 OK\r\n\r\n<html>\xff",
        b'HTTP/1.0 200 OK\r\n\r\n{"status":"ready","data":[{"id":"m","max_model_len":9,"owned_by":"x"}]}',
        b"HTTP/1.0 302 Found\r\nLocation: /login\r\n\r\n",
        b"SSH-2.0\r\n",
    ],
)
def test_another_server_is_not_taken_for_a_gateway(data):
    with answering(data) as url:
        assert "is not a Forebay gateway" in refusal("--url", url)


@pytest.mark.parametrize(("context", "has_catalog"), [(272_000, False), (272_001, True)])
def test_codex_gets_the_catalog_only_where_it_adds_context_and_is_told_the_price(context, has_catalog):
    gateway = Gateway("http://127.0.0.1:8000", "k", "m", context)
    provider = tomllib.loads(AGENTS["codex"].settings(gateway))["model_providers"]["forebay"]
    assert ("model_catalog_url" in provider) == has_catalog
    assert ("replace Codex's own" in advice(AGENTS["codex"], gateway)) == has_catalog


def test_catalog_that_codex_is_sent_to_has_the_whole_context(v4_gateway, v4_http):
    settings = tomllib.loads(connect("codex", "--url", v4_gateway.url).stdout)
    (entry,) = v4_http.get(settings["model_providers"]["forebay"]["model_catalog_url"]).json()["models"]
    assert (entry["slug"], entry["max_context_window"]) == (settings["model"], 2**20)
    assert "apply_patch" in entry["base_instructions"]


@pytest.mark.parametrize("reads_images", [False, True])
def test_the_user_and_opencode_learn_whether_the_model_reads_images(reads_images):
    gateway = Gateway("http://127.0.0.1:8000", "k", "m", 131_072, reads_images=reads_images)
    model = json.loads(AGENTS["opencode"].settings(gateway))["provider"]["forebay"]["models"]["m"]
    assert ("image" in model["modalities"]["input"]) == reads_images
    assert {"reads images" in advice(agent, gateway) for agent in AGENTS.values()} == {reads_images}


def test_claudes_aliases_name_the_model_unless_the_operator_sends_one_to_another():
    text = AGENTS["claude"].settings(
        Gateway("http://127.0.0.1:8000", "k", "big", 131_072, ("Claude-Haiku-*",))
    )
    assert "ANTHROPIC_DEFAULT_SONNET_MODEL=big" in text and "ANTHROPIC_DEFAULT_OPUS_MODEL=big" in text
    assert "HAIKU" not in text
