from contextlib import ExitStack

import anthropic
import openai
import pytest

from gateway.admission.keys import ApiKeys, Key, read_keys
from gateway.api.routes import ROUTES
from gateway.api.status.files import FILES
from loadtest.servers import wait_until
from scheduler_bridge.errors import StartupError
from tests.operations.support import chat, http, last_event, post, serve, status, stream

KEYS = """
[keys.root]
key = "sk-root"
admin = true

[keys.ann]
key = "sk-ann"
cache_group = "red"

[keys.amy]
key = "sk-amy"
cache_group = "red"

[keys.bob]
key = "sk-bob"
cache_group = "blue"

[keys.urgent]
key = "sk-urgent"
priority = 5

[keys.single]
key = "sk-single"
max_concurrent_requests = 1
"""


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("keys") / "keys.toml"
    path.write_text(KEYS)
    return path


@pytest.fixture(scope="module")
def running(keys_file):
    limits = ("--max-running-requests", 2, "--max-queued-requests", 4, "--sim-token-ms", 10)
    with serve("--api-keys-file", keys_file, *limits) as server:
        yield server


@pytest.fixture
def server(running):
    wait_until(lambda: running.metric("forebay_requests_in_flight", "sk-root") == 0)
    return running


def test_every_route_but_the_probes_and_the_pages_files_needs_a_key(server):
    paths = [
        *ROUTES,
        "/v1/models/any",
        "/v1/responses/resp_1",
        "/unknown",
        "/metrics/",
        "//metrics",
        "/%6Detrics",
        "/health/%2E%2E/metrics",
    ]
    open_paths = {
        path
        for path in paths
        for method in ("GET", "POST")
        if http.request(method, server.url + path).status_code != 401
    }
    assert open_paths == {"/health", "/ready", "/health_generate", *FILES}


def test_official_clients_send_their_key_in_either_header(server):
    assert openai.OpenAI(base_url=f"{server.url}/v1", api_key="sk-ann").chat.completions.create(**chat()).id
    assert anthropic.Anthropic(base_url=server.url, api_key="sk-ann").models.list().data
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="sk-an").models.list()


@pytest.mark.parametrize("value", [b"Bearer", b"sk-ann", b"Basic sk-ann", b"Bearer sk-annx", b"Bearer \xff"])
def test_anything_but_the_whole_key_is_refused(server, value):
    assert http.get(f"{server.url}/v1/models", headers={b"authorization": value}).status_code == 401


def test_a_key_past_its_concurrency_gets_429_until_its_request_ends(server):
    with stream(server, key="sk-single"):
        refused = post(server, chat(), "sk-single")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert post(server, chat(), "sk-ann").status_code == 200
    wait_until(lambda: post(server, chat(), "sk-single").status_code == 200)


def test_cached_token_counts_stay_within_a_cache_group(server):
    def cached(key, **fields):
        usage = post(server, chat("a secret plan " * 300, **fields), key).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert cached("sk-ann") < 50  # the template's own start
    assert cached("sk-amy") > 500
    assert cached("sk-bob") == 0
    assert cached("sk-urgent", cache_salt="red") == 0


def test_only_an_admin_flushes_the_cache(server):
    assert [status(server, "/flush_cache", key) for key in ("sk-ann", "sk-root")] == [403, 200]


def test_a_rid_is_aborted_only_by_its_owner(server):
    with stream(server, key="sk-ann", rid="job") as response:
        assert post(server, {"rid": "job"}, "sk-bob", "/abort_request").status_code == 404
        assert post(server, {"abort_all": True}, "sk-bob", "/abort_request").json() == {"aborted": 0}
        assert post(server, {"rid": "job"}, "sk-ann", "/abort_request").json() == {"aborted": 1}
        assert last_event(response)["choices"][0]["finish_reason"]


def test_a_swarm_that_fills_the_queue_cannot_starve_another_key(server):
    with ExitStack() as stack:
        swarm = [stack.enter_context(stream(server, key="sk-ann")) for _ in range(7)]
        assert [each.status_code for each in swarm] == [200] * 6 + [503]
        with stream(server, 2, "sk-bob") as single:
            swarm[0].close()  # one slot comes free, and four of the swarm have waited longer
            assert last_event(single)["choices"][0]["finish_reason"] == "length"


def test_a_keys_priority_goes_first_and_cannot_be_claimed_by_others(server):
    with (
        stream(server, key="sk-ann") as first,
        stream(server, key="sk-ann"),
        stream(server, key="sk-bob", priority=50),
        stream(server, 2, "sk-urgent") as urgent,
    ):
        first.close()
        assert last_event(urgent)["choices"][0]["finish_reason"] == "length"


def test_keys_change_without_a_restart_and_a_broken_file_changes_nothing(server, keys_file):
    keys_file.write_text(KEYS + "[keys.new")
    server.wait_for_log("keeping the last good keys: .* not valid TOML", 30)
    assert status(server, "/v1/models", "sk-amy") == 200
    keys_file.write_text(KEYS.replace("sk-amy", "sk-rotated"))
    wait_until(lambda: status(server, "/v1/models", "sk-rotated") == 200)
    assert status(server, "/v1/models", "sk-amy") == 401
    assert "sk-" not in server.log()


def test_a_file_caught_empty_while_it_is_saved_revokes_nothing(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_text(KEYS)
    keys = ApiKeys(None, path)
    for text in ("", KEYS):
        path.write_text(text)
        keys.reload()
        assert keys.identify({b"x-api-key": b"sk-ann"}).name == "ann"


def test_a_key_file_is_read_as_people_save_it(tmp_path):
    path = tmp_path / "keys.toml"
    path.write_bytes('\ufeff\r\n[Keys."Zoë"]\r\nKey = " sk-z "\r\nMax-Concurrent-Requests = "4"'.encode())
    assert ApiKeys(None, path).identify({b"x-api-key": b"sk-z"}) == Key("Zoë", max_concurrent_requests=4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[keys]\nann = "sk-1"', r"write each key as a table: \[keys.NAME\]"),
        ("[keys.ann]\nadmin = true", r'\[keys.ann\]: needs a line key = "..."'),
        ('[keys.ann]\nkey = "sk-1"\nprioriti = 1', "unknown key 'prioriti'; the nearest is 'priority'"),
        ('[keys.ann]\nkey = "sk-1"\npriority = 101', "priority: Expected `int` <= 100"),
        ('[keys.ann]\nkey = "sk-1"\ncache_group = ""', "cache_group: Expected `str` of length >= 1"),
        ("[keys.ann]\nkey = “sk-1”", "line 2, column 7.; that is a LEFT DOUBLE QUOTATION MARK"),
        ('[keys.a]\nkey = "sk-1"\n[keys.b]\nkey = "sk-1"', r"\[keys.b\]: has the same key as \[keys.a\]"),
    ],
)
def test_a_wrong_key_file_names_the_cause_and_no_secret(tmp_path, text, message):
    path = tmp_path / "keys.toml"
    path.write_text(text)
    with pytest.raises(StartupError, match=message) as error:
        read_keys(path)
    assert "sk-1" not in str(error.value)
