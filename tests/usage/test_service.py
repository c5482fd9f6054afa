"""Usage, quotas, live requests and stops, through a gateway with two workers."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import anthropic
import openai
import pytest
from click.testing import CliRunner

from gateway.cli import main
from gateway.usage.days import USAGE_FILE
from loadtest.servers import wait_until
from tests.operations.support import CHAT, ENDLESS, bearer, chat, descendants, http, last_event, post, stream
from tests.usage.team import KEYS, get, live, team_gateway, used, write_keys


def abort(server, caller, **target):
    return post(server, target, caller, "/abort_request")


def wait_for_live(server, count):
    return wait_until(lambda: len(found := live(server)) == count and [found])[0]


def test_usage_is_the_sum_of_what_clients_were_told(team):
    bodies = [chat("Hello there. " * (20 + n % 3), max_tokens=1 + n % 4, n=1 + n % 2) for n in range(24)]
    with ThreadPoolExecutor(6) as threads:
        told = list(threads.map(lambda body: post(team, body, "ann").json()["usage"], bodies))
    assert post(team, chat(temperature=-1), "ann").status_code == 400
    prompt, completion = (sum(each[name] for each in told) for name in ("prompt_tokens", "completion_tokens"))
    cached = sum(each["prompt_tokens_details"]["cached_tokens"] for each in told)
    assert cached
    wait_until(lambda: used(team, "ann") == [24, prompt, cached, completion])
    assert get(team, "/status/hour", "ann")["total"]["cached_tokens"] == cached

    printed = CliRunner().invoke(main, ["usage", "--url", team.url, "--api-key", "ann", "--csv"]).output
    assert printed.endswith(f",ann,small,24,{prompt},{cached},{completion},{prompt - cached + completion}\n")
    assert len(printed.splitlines()) == 2


def test_usage_is_kept_apart_by_the_model_that_answered(team):
    for name in ("v4", "V4", "small", "whatever"):
        post(team, chat(model=name), "fay").raise_for_status()

    def requests_by_model():
        return {row["model"]: row["requests"] for row in get(team, "/usage", "fay")["usage"]}

    wait_until(lambda: requests_by_model() == {"small": 2, "v4": 2})
    assert get(team, "/usage?until=2020-01-01", "fay")["usage"] == []


def test_a_key_past_its_quota_is_told_when_it_ends_and_clients_do_not_retry(team):
    assert post(team, chat("Spend it all. " * 30), "capped").status_code == 200
    wait_until(lambda: all(post(team, chat(), "capped").status_code == 429 for _ in range(8)))
    clients = (
        openai.OpenAI(base_url=f"{team.url}/v1", api_key="capped").chat.completions,
        anthropic.Anthropic(base_url=team.url, api_key="capped").messages,
    )
    for client in clients:
        with pytest.raises((openai.RateLimitError, anthropic.RateLimitError)) as refusal:
            client.create(**chat())
        assert "its 60 tokens for today (tokens_per_day); the quota resets at" in refusal.value.message
        assert refusal.value.request.headers["x-stainless-retry-count"] == "0"
    resets_at = post(team, chat(), "paused").json()["error"]["resets_at"]
    assert resets_at % 86400 == 0 < resets_at - time.time() <= 86400
    assert post(team, chat(), "capped", "/v1/messages/count_tokens").status_code == 200
    assert post(team, chat(), "rich").status_code == 200


def test_a_key_sees_only_its_own_and_an_admin_all(team):
    with stream(team, key="bob"), stream(team, key="rich"):
        assert {each["key"] for each in wait_for_live(team, 2)} == {"bob", "rich"}
        (own,) = wait_until(lambda: live(team, "bob"))
        assert (own["key"], own["model"], own["route"]) == ("bob", "small", CHAT)
        wait_until(lambda: used(team, "bob")[3] and used(team, "rich")[3])  # while they run
        for path in ("/requests", "/usage", "/status", "/status/hour", "/status/agents?url=x"):
            assert "rich" not in str(get(team, path, "bob"))
            assert http.get(team.url + path).status_code == 401
        assert get(team, "/status/hour", "bob")["total"]["requests"] == 1
        assert get(team, "/usage", "rich")["tokens_per_day"] == {"rich": 5_000_000}
        assert abort(team, "rich", key="bob").status_code == 403
        assert abort(team, "rich", id=own["id"]).status_code == 404
        assert abort(team, "bob", id=own["id"]).json() == {"aborted": 1}
        assert [each["key"] for each in wait_for_live(team, 1)] == ["rich"]
    wait_for_live(team, 0)


def test_the_pages_polls_are_counted_only_when_they_fail(team):
    for path in ("/requests", "/usage", "/status", "/status/hour", "/status/agents?url=x"):
        get(team, path, "kim")
    assert http.get(f"{team.url}/usage?since=x", headers=bearer("kim")).status_code == 400
    wait_until(lambda: team.metric("forebay_requests_total", "boss", key="kim", status="400"))
    assert team.metric("forebay_requests_total", "boss", key="kim") == 1


def test_an_admin_sees_who_is_queued_and_stops_a_key_in_every_worker(team):
    with ExitStack() as stack:
        hogs = [stack.enter_context(stream(team, key="cat")) for _ in range(10)]
        states = ["generating"] * 4 + ["queued"] * 6
        wait_until(lambda: [each["state"] for each in live(team)] == states)
        patient = stack.enter_context(stream(team, 3, key="dan"))
        stopped = abort(team, "boss", key="cat").json()["aborted"]
        assert all("stopped the request" in last_event(each)["error"]["message"] for each in hogs)
        assert stopped == 10
        assert last_event(patient)["choices"][0]["finish_reason"] == "length"
    assert post(team, chat(), "cat").status_code == 200
    wait_until(lambda: used(team, "cat")[0] == 11)


def test_the_retry_of_a_stopped_conversation_is_refused_and_others_go_on(team):
    with ThreadPoolExecutor(1) as thread:
        headers = {"x-session-id": "runaway"}
        answer = thread.submit(post, team, chat(max_tokens=ENDLESS), "eve", headers=headers)
        (request,) = wait_for_live(team, 1)
        assert abort(team, "boss", id=request["id"]).json() == {"aborted": 1}
        assert (answer.result().status_code, answer.result().json()["error"]["code"]) == (
            403,
            "request_stopped",
        )
    assert {post(team, chat(max_tokens=ENDLESS), "eve", headers=headers).status_code for _ in range(6)} == {
        403
    }
    assert post(team, chat(), "eve", headers={"x-session-id": "another"}).status_code == 200
    assert post(team, chat(), "dan", headers=headers).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/abort_request", {"key": "nobody"}, 404, "key: no key is named 'nobody'"),
        ("/abort_request", {"key": "ann", "abort_all": True}, 400, "give only one"),
        ("/abort_request", {"id": "x" * 9000}, 404, "id: no live request has it"),
        ("/abort_request", {"key": 3}, 400, "key"),
        ("/usage?since=yesterday", None, 400, "since: 'yesterday' is not a day"),
        ("/status/agents", None, 400, "url: needs"),
    ],
)
def test_bad_input_is_named(team, path, body, status, message):
    answer = http.request("POST" if body else "GET", team.url + path, json=body, headers=bearer("boss"))
    assert (answer.status_code, message in answer.json()["error"]["message"]) == (status, True)


def test_revoking_a_key_or_replacing_its_secret_ends_its_requests(team):
    with stream(team, key="gone") as gone, stream(team, key="rotated") as rotated, stream(team, key="rich"):
        kept = {name: fields for name, fields in KEYS.items() if name != "gone"}
        write_keys(team.folder / "keys.toml", kept | {"rotated": {"key": "new"}, "rich": {"priority": 1}})
        for each in (gone, rotated):
            assert "has been revoked" in last_event(each)["error"]["message"]
        assert [each["key"] for each in wait_for_live(team, 1)] == ["rich"]
    write_keys(team.folder / "keys.toml", KEYS)


def test_usage_and_quotas_outlive_a_crash_and_a_shutdown(tmp_path):
    with team_gateway(tmp_path) as server, stream(server, key="capped"):
        before = wait_until(lambda: (now := used(server, "capped"))[3] > 60 and now)
        for process in (*descendants(server), server.process):
            process.kill()
    with team_gateway(tmp_path) as server:
        assert used(server, "capped") >= before
        assert post(server, chat(), "capped").status_code == 429
        wait_for_live(server, 0)
        told = post(server, chat(), "ann").json()["usage"]
    printed = CliRunner().invoke(main, ["usage", "--state-dir", str(tmp_path / "state"), "--csv"]).output
    assert f",ann,small,1,{told['prompt_tokens']},0,2," in printed


def test_a_gateway_does_not_start_on_a_damaged_file(tmp_path):
    path = tmp_path / "state" / USAGE_FILE.name
    path.parent.mkdir()
    path.write_text("day,key\n" * 100)
    with pytest.raises(RuntimeError, match=f"Error: {path} is damaged"), team_gateway(tmp_path):
        pass
    assert path.read_text() == "day,key\n" * 100
