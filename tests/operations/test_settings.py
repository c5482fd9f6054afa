import os
import re
from pathlib import Path

import pytest

from gateway.admission.keys import Key, read_keys
from gateway.settings.fields import READ_BY_BOTH, GatewaySettings, StandaloneSchedulerSettings
from gateway.settings.loading import load_settings, options
from loadtest.servers import ROOT
from scheduler_bridge.errors import StartupError
from tests.operations.support import doc_rows


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("FOREBAY_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def load(tmp_path):
    def load(text, settings=GatewaySettings, **flags):
        path = tmp_path / "forebay.toml"
        path.write_bytes(text if isinstance(text, bytes) else f'model = "m"\n{text}'.encode())
        return load_settings(settings, {"config": path, **flags})

    return load


def test_a_flag_wins_over_a_variable_and_a_variable_over_the_file(load, monkeypatch):
    monkeypatch.setenv("FOREBAY_PORT", "2")
    monkeypatch.setenv("FOREBAY_WORKERS", "2")
    monkeypatch.setenv("FOREBAY_HOST", "")
    settings = load('port = 1\nworkers = 1\nhost = "::1"', port="3", workers=None)
    assert (settings.port, settings.workers, settings.host) == (3, 2, "::1")


def test_variables_hold_lists_sizes_and_switches(load, monkeypatch):
    monkeypatch.setenv("FOREBAY_SCHEDULER", "ipc:///a, ipc:///b")
    monkeypatch.setenv("FOREBAY_ENGINE_ARGS", """--tp 2 --json '{"a": 1, "b": 2}'""")
    monkeypatch.setenv("FOREBAY_MAX_BODY_BYTES", "64Mi\r")
    monkeypatch.setenv("FOREBAY_DEFAULT_THINKING", "Off")
    settings = load("")
    assert settings.scheduler == ("ipc:///a", "ipc:///b")
    assert settings.engine_args == ("--tp", "2", "--json", '{"a": 1, "b": 2}')
    assert (settings.max_body_bytes, settings.default_thinking) == (2**26, False)


def test_a_file_is_read_as_people_save_it(load):
    settings = load('\ufeff\r\nModel = " m "\r\n\r\nMAX-BODY-BYTES = "1k"\r\nengine = "SIM"'.encode())
    assert (settings.model, settings.max_body_bytes, settings.engine) == ("m", 1000, "sim")


def test_relative_paths_start_from_the_file(load, tmp_path):
    settings = load(b'model = "./weights"\napi_keys_file = "keys.toml"')
    assert (Path(settings.model), settings.api_keys_file) == (tmp_path / "weights", tmp_path / "keys.toml")


def test_one_file_serves_both_commands(load):
    text = 'port = 1\nbind = "ipc:///a"'
    assert (load(text).port, load(text, StandaloneSchedulerSettings).bind) == (1, "ipc:///a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_body_byte = 1", "unknown key 'max_body_byte'; the nearest is 'max_body_bytes'"),
        ("[server]\nport = 1", r"\[server\]: this file has no sections"),
        ("port = 1\nPort = 2", "port is given twice"),
        ("port = 70000", "forebay.toml: port is 70000: Expected `int` <= 65535"),
        ('engine = "tgi"', "engine is 'tgi': Choose one of builtin, sglang, vllm, sim"),
        ("drain_timeout_s = inf", "drain_timeout_s is inf: Expected a finite number"),
        ("client_timeout_s = 1e9", "<= 86400"),
        ('engine_args = "--json \'{"', "No closing quotation"),
        ("api_key = 123456", "api_key: Expected `str"),
        ('api_key = " "', "api_key: Expected `str`"),
        ("host = localhost", "is not valid TOML: .*line 2"),
        ('model = "m"'.encode("utf-16"), "is not UTF-8"),
        ("port =\u00a01", "that is a NO-BREAK SPACE"),
        (b"", "--model is required"),
    ],
)
def test_a_wrong_file_names_the_cause(load, text, message):
    with pytest.raises(StartupError, match=message):
        load(text)


def test_a_misspelled_variable_names_its_nearest_match(load, monkeypatch, caplog):
    monkeypatch.setenv("FOREBAY_APIKEY", "sk-1")
    monkeypatch.setenv("FOREBAY_SERVICE_HOST", "set by Kubernetes")
    load("")
    assert caplog.messages == ["FOREBAY_APIKEY is not a setting; the nearest is FOREBAY_API_KEY"]


@pytest.mark.parametrize("path", sorted((ROOT / "config").rglob("*.toml")), ids=lambda path: path.stem)
def test_every_example_in_config_loads(path, tmp_path):
    text = path.read_text()
    if "[keys." in text:
        with pytest.raises(StartupError, match="needs a line key"):  # no secret ships
            read_keys(path)
        (tmp_path / "keys").write_text(re.sub('key = ""', lambda blank: f'key = "{blank.start()}"', text))
        assert len(read_keys(tmp_path / "keys")) == text.count("[keys.")
    elif "agents" not in path.parts:  # those are other programs' files
        settings = StandaloneSchedulerSettings if "\nbind =" in text else GatewaySettings
        assert load_settings(settings, {"config": path}).model in text


def test_the_docs_list_every_flag_once_with_its_default_and_choices():
    known = options(GatewaySettings) | options(StandaloneSchedulerSettings)
    del known["engine_args"]
    rows = doc_rows("configuration.md", "Flags of")
    assert sorted(row[0].strip("`") for row in rows) == sorted(option.flag for option in known.values())
    for flag, default, meaning in rows:
        option = known[flag.strip("`-").replace("-", "_")]
        assert all(f"`{choice}`" in default + meaning for choice in option.choices)
        if default.startswith("`"):
            settings = load_settings(GatewaySettings, {"model": "m", option.name: default.strip("`")})
            assert getattr(settings, option.name) == option.default, flag
        else:
            assert option.required == (default == "required") and (option.required or not option.default), (
                flag
            )
    shared = [row[0].strip("`") for row in doc_rows("configuration.md", "Flags of both")]
    assert shared == [known[name].flag for name in READ_BY_BOTH]


def test_the_docs_list_every_field_of_a_key():
    fields = [row[0].strip("`") for row in doc_rows("configuration.md", "The key file")]
    assert fields == ["key", *Key.__struct_fields__[1:]]
