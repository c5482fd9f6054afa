import os
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest

from gateway import create_app
from loadtest import servers
from loadtest.servers import ROOT, free_port, wait_until
from scheduler_bridge.errors import StartupError
from tests.operations.support import CHAT, chat, http, model, post, serve

# As if the extra were not installed.
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from gateway.cli import main; main()"


def refusal(*flags, launcher=("-m", "gateway")):
    """The one line with which `forebay serve` gives up."""
    command = [sys.executable, *launcher, "serve", "--model", model(), "--port", 0, *flags]
    # Under its own template, this model would also get a warning that it is shown no tools.
    env = os.environ | {"FOREBAY_ENGINE": "sim", "FOREBAY_CHAT_TEMPLATE": "config/hermes.jinja"}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=120, cwd=ROOT, env=env
    )
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1), done.stderr
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "remedy"),
    [
        (["--model", "/no/such/folder"], "is not a folder, and the hub did not give it"),
        (["--model", ROOT / "docs"], "has no config.json; name a model"),
        (["--host", "0.0.0.0"], "set --api-key, --api-keys-file or --allow-open-access"),
        (["--api-keys-file", "/no/such/file", "--workers", 2], "cannot read /no/such/file"),
        (["--sim-replies", "/no/such/file"], "--sim-replies /no/such/file"),
        (["--ssl-certfile", ROOT / "LICENSE"], "name a PEM certificate"),
        (["--scheduler", "localhost:5557"], "write ipc:///path/to/socket or tcp://host:port"),
    ],
)
def test_a_wrong_start_gives_one_line_that_says_what_to_do(flags, remedy):
    assert remedy in refusal(*flags)


def test_a_port_in_use_gives_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Address already in use); choose another --port" in refusal("--port", taken.getsockname()[1])


def test_a_temporary_folder_too_deep_for_a_socket_is_named(tmp_path, monkeypatch):
    (deep := tmp_path / ("x" * 100)).mkdir()
    monkeypatch.setenv("TMPDIR", str(deep))
    assert "TMPDIR" in refusal()


def test_a_missing_extra_gives_one_line():
    assert "pip install '.[builtin]'" in refusal("--engine", "builtin", launcher=("-c", WITHOUT_TORCH))


def test_tls_with_settings_from_a_file_a_variable_and_a_flag(tmp_path):
    request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test"
    files = "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
    subprocess.run(f"openssl {request} {files}".split(), cwd=tmp_path, check=True, capture_output=True)
    config = tmp_path / "forebay.toml"
    config.write_text('ssl_certfile = "certificate.pem"\nssl_keyfile = "key.pem"\napi_key = "from-file"')
    env = {"FOREBAY_CONFIG": str(config), "FOREBAY_API_KEY": "sk-1", "FOREBAY_REQUEST_LOG": "off"}
    trust = ssl.create_default_context(cafile=tmp_path / "certificate.pem")
    with serve("--request-log", "prompts", env=env) as server, httpx.Client(verify=trust) as client:
        assert server.url.startswith("https://")
        answer = client.post(server.url + CHAT, json=chat("logged words"), headers={"x-api-key": "sk-1"})
        assert "logged words" in server.record(answer.headers["x-request-id"])["prompt"]


@pytest.fixture(scope="module")
def scheduler():
    with servers.scheduler("--model", model(), "--engine", "sim", "--sim-token-ms", 10) as scheduler:
        yield scheduler


def test_a_gateway_alone_says_which_flags_it_ignores_and_may_serve_a_proxy(scheduler):
    with serve("--scheduler", scheduler.address, "--allow-open-access", "--", "--tp", 2) as server:
        assert "--engine has no effect beside --scheduler" in server.log()
        assert post(server, chat(), headers={"host": "llm.example.com"}).status_code == 200
        assert post(server, chat(), headers={"origin": "https://example.com"}).status_code == 403


@pytest.mark.parametrize(
    "command",
    ["uvicorn --factory gateway:create_app --port {}", "hypercorn gateway:create_app() --bind 127.0.0.1:{}"],
)
def test_create_app_serves_under_other_asgi_servers(command, scheduler):
    pytest.importorskip(command.split()[0])
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {"FOREBAY_MODEL": model(), "FOREBAY_SCHEDULER": scheduler.address}

    def page(path):
        with suppress(httpx.TransportError):
            return http.get(url + path).text
        return ""

    with ExitStack() as stack:
        process = subprocess.Popen([sys.executable, "-m", *command.format(port).split()], env=env, cwd=ROOT)
        stack.callback(stack.enter_context(process).terminate)
        wait_until(lambda: page("/ready") == '{"status":"ready"}', 60)
        completions = openai.OpenAI(base_url=f"{url}/v1", api_key="none").chat.completions
        assert completions.create(**chat(max_tokens=3)).usage.completion_tokens == 3
        with completions.create(**chat(max_tokens=8000, stream=True)) as chunks:
            next(chunks)
        wait_until(lambda: "forebay_requests_in_flight 0.0" in page("/metrics"))


def test_create_app_names_a_missing_or_unknown_setting():
    with pytest.raises(StartupError, match="`scheduler` is required"):
        create_app(model=model())
    with pytest.raises(StartupError, match="the nearest is 'scheduler'"):
        create_app(model=model(), schedulers=["ipc:///a"])
