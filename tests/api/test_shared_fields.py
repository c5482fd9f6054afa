"""Fields that mean the same on each of OpenAI's and Anthropic's generating routes."""

import re

import pytest

TEXT = "A prompt that is long enough to be cached. " * 20
BODIES = {
    "/v1/chat/completions": {"messages": [{"role": "user", "content": TEXT}]},
    "/v1/messages": {"messages": [{"role": "user", "content": TEXT}]},
    "/v1/responses": {"input": TEXT},
    "/v1/completions": {"prompt": TEXT},
}


@pytest.mark.parametrize("path", BODIES)
def test_prefixes_are_shared_only_under_the_same_salt(v4_http, path):
    def is_cached(salt):
        reply = v4_http.post(path, json=BODIES[path] | {"cache_salt": path + salt}).raise_for_status()
        return re.search(r'"(?:cached_tokens|cache_read_input_tokens)":(\d+)', reply.text)[1] != "0"

    assert [is_cached(salt) for salt in "aab"] == [False, True, False]


@pytest.mark.parametrize("path", BODIES)
def test_another_servers_grammar_is_refused_by_name(v4_http, path):
    response = v4_http.post(path, json=BODIES[path] | {"structured_outputs": {"choice": ["a"]}})
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("structured_outputs: not supported")
