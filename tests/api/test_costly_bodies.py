"""The costliest bodies are refused by name or served. `loadtest/costs.py` measures what they take."""

from contextlib import ExitStack

import pytest

from loadtest.costly_bodies import BODIES
from loadtest.servers import wait_until
from tests.operations.support import chat, connection, head, post, serve

MIB = 2**20


@pytest.mark.parametrize("name", BODIES)
def test_a_costly_body_is_served_or_refused_by_name(v4_http, name):
    costly = BODIES[name]
    response = v4_http.post(costly.path, content=costly.write())
    assert response.status_code == costly.status, response.text[:300]
    if costly.status != 200:
        assert costly.names in response.text and len(response.text) < 500


def test_detokenizing_in_pieces_splits_no_character(v4_http, v4_reference):
    text = "𓀀𓀁 a" * 4000  # several tokens for each of these characters
    ids = v4_reference.encode(text, add_special_tokens=False).ids
    assert len(ids) > 3 * 8192
    assert v4_http.post("/detokenize", json={"tokens": [ids, ids[:1]]}).json()["text"] == [text, "\ufffd"]


def test_one_keys_stalled_uploads_leave_room_for_anothers(tmp_path):
    keys = tmp_path / "keys.toml"
    keys.write_text('[keys.ann]\nkey = "sk-ann"\n[keys.bob]\nkey = "sk-bob"\n')
    upload = head(8 * MIB, "/v1/messages/count_tokens", "Authorization: Bearer sk-ann\r\n")
    with serve("--api-keys-file", keys, "--max-body-bytes", "8Mi") as server, ExitStack() as stack:
        for _ in range(8):
            stack.enter_context(connection(server, upload + b" " * (8 * MIB - 1)))
        wait_until(lambda: server.metric("forebay_body_bytes_in_flight", "sk-bob") > 64 * MIB - 100_000)
        body = chat(unknown="x" * 200_000)
        assert post(server, body, "sk-ann").status_code == 503
        assert post(server, body, "sk-bob").status_code == 200
