import json
import re

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway import errors
from gateway.observe.record import Record
from loadtest import servers
from loadtest.servers import ROOT, wait_until
from loadtest.v4_folder import v4_folder
from tests.operations.support import chat, converse, doc_rows, http, post, stream

UNWRAPPED_CALL = '<｜DSML｜invoke name="run">\n</｜DSML｜invoke>'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    replies = tmp_path_factory.mktemp("sim") / "replies.jsonl"
    replies.write_text(json.dumps({"text": f"One two three four five.</think>{UNWRAPPED_CALL}"}))
    flags = ("--engine", "sim", "--sim-replies", replies, "--sim-token-ms", 5, "--shadow-check-rate", 1)
    with servers.serve("--model", v4_folder(), *flags) as server:
        yield server


@pytest.fixture(scope="module")
def turns(server):
    return [server.record(answer.headers["x-request-id"]) for answer in converse(server)]


def test_metrics_agree_with_the_log_about_a_conversation(server, turns):
    first, second, third = turns
    assert second["resumed"] and second["cached_tokens"] > 0.9 * first["prompt_tokens"]
    assert third["divergence"]["at"] == "system"
    expected = {
        "forebay_prompt_tokens_total": sum(turn["prompt_tokens"] for turn in turns),
        "forebay_context_tokens_sum": sum(turn["prompt_tokens"] for turn in turns),
        "forebay_cached_tokens_total": sum(turn.get("cached_tokens", 0) for turn in turns),
        "forebay_completion_tokens_total": 12,
        "forebay_resumed_conversations_total": 1,
        "forebay_prefix_divergences_total": 1,
        "forebay_prefix_diverged_tokens_total": third["divergence"]["lost_tokens"],
        "forebay_time_to_first_token_seconds_count": 3,
        "forebay_time_between_tokens_seconds_count": 3,
        "forebay_requests_in_flight": 0,
    }
    assert {name: server.metric(name) for name in expected} == expected
    assert server.metric("forebay_history_bytes") > 40_000
    wait_until(lambda: server.metric("forebay_shadow_checks_total", result="match"))


def test_the_docs_list_exactly_the_metrics_that_are_served(server, turns):
    post(server, {})  # a counter with labels has no series before its first count
    parts = [{"type": "hologram"}, {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]
    post(server, chat(parts)).raise_for_status()
    served = {
        (
            family.name + "_total" * (family.type == "counter"),
            family.type,
            frozenset(family.samples[0].labels) - {"le"},
        )
        for family in text_string_to_metric_families(http.get(f"{server.url}/metrics").text)
        if not family.name.endswith("_created")
    }
    documented = {
        (name.strip("`"), kind, frozenset(re.findall(r"\w+", labels)))
        for name, kind, labels, _ in doc_rows("monitoring.md", "Metrics")
    }
    assert served == documented
    for path in ("prometheus/alerts.yml", "grafana/dashboard.json"):
        queried = re.findall(r"(forebay_\w+?)(?:_bucket|_count)?\b", (ROOT / "config" / path).read_text())
        assert set(queried) <= {name for name, _, _ in served}


def test_the_docs_list_exactly_the_log_fields_and_causes():
    fields = [row[0].strip("`") for row in doc_rows("monitoring.md", "The request log")]
    assert sorted(fields) == sorted(Record.__struct_encode_fields__)
    kinds = [each for each in vars(errors).values() if isinstance(each, type) and hasattr(each, "code")]
    rows = doc_rows("monitoring.md", "Causes")
    documented = {(cause, int(status)) for causes, status in rows for cause in re.findall(r"\w+", causes)}
    assert documented == {(kind.code, kind.status) for kind in kinds}


def test_a_request_id_passes_through_and_the_stages_are_timed(server, turns):
    answer = post(server, chat("my private words"), headers={"x-request-id": "trace-1"})
    assert answer.headers["x-request-id"] == "trace-1"
    stages = [row[0].strip("`") for row in doc_rows("monitoring.md", "Stages")]
    stages.remove("images")  # this request has none
    assert re.findall(r"(\w+);dur=[\d.]+", answer.headers["server-timing"]) == stages
    assert list(server.record("trace-1")["stages_ms"]) == stages
    assert "private" not in server.log()


@pytest.mark.parametrize("given", [b"a" * 129, b"two words", "é".encode()])
def test_an_unusable_request_id_is_replaced(server, turns, given):
    answer = post(server, chat(), headers={"x-request-id": given})
    assert re.fullmatch("[0-9a-f]+", answer.headers["x-request-id"])


def test_refusals_are_counted_by_cause_and_no_path_becomes_a_label(server):
    post(server, {}, path="/private-path")
    assert server.metric("forebay_refusals_total", cause="not_found") == 1
    assert server.metric("forebay_requests_total", route="other", status="404") == 1


def test_a_damaged_tool_call_is_counted(server, turns):
    tools = [{"type": "function", "function": {"name": "run", "parameters": {"type": "object"}}}]
    post(server, chat(max_tokens=100, tools=tools, reasoning_effort="high"))
    assert server.metric("forebay_malformed_tool_calls_total") == 1


def test_a_client_that_leaves_is_logged_as_a_disconnect(server, turns):
    with stream(server, ignore_eos=True) as response:
        request_id = response.headers["x-request-id"]
    assert server.record(request_id)["finish"] == "disconnect"
