"""A short run of the soak's requests."""

from urllib.parse import urlsplit

import pytest

from loadtest import servers
from loadtest.soak_client import Answer, Client, fault_in
from loadtest.soak_requests import CHAT, Request, Requests
from loadtest.v4_folder import v4_folder


@pytest.fixture(scope="module")
def server():
    with servers.serve(
        "--model", v4_folder(), "--engine", "sim", "--max-output-tokens", 16, "--context-length", 65536
    ) as server:
        yield server


async def test_a_damaged_body_gets_a_reply_or_a_short_400(server):
    requests, client, statuses = Requests(seed=1), Client(urlsplit(server.url).port), set()
    for number in range(1500):
        request = requests.damaged()
        answer = await client.send(request, str(number))
        assert fault_in(answer, request, str(number)) is None, (request, answer.body)
        statuses.add(answer.status)
    client.close()
    assert statuses == {200, 400}


@pytest.mark.parametrize(
    ("status", "body", "fault"),
    [
        (200, b"data: {}\n\ndata: [DONE]\n\n", None),
        (200, b"data: {}\n\n", "a stream that does not end exactly once"),
        (200, b"data: [DONE]\n\ndata: [DONE]\n\n", "a stream that does not end exactly once"),
        (200, b"data: {\n\ndata: [DONE]\n\n", "an answer that is not JSON"),
        (500, b"{}", "status 500"),
        (503, b"{}", "a 503 without Retry-After"),
    ],
)
def test_the_soak_notices_a_wrong_answer(status, body, fault):
    answer = Answer()
    headers = b"x-request-id: 1\r\ncontent-type: text/event-stream\r\ncontent-length: %d" % len(body)
    answer.parser.feed_data(b"HTTP/1.1 %d X\r\n%s\r\n\r\n%s" % (status, headers, body))
    assert fault_in(answer, Request("ordinary", CHAT, b"", (200,), {}), "1") == fault
