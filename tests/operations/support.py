"""Small clients and probes for the tests of the running service."""

import json
import socket
from contextlib import contextmanager, suppress
from functools import cache
from urllib.parse import urlsplit

import httpx
import psutil

from loadtest import servers
from loadtest.workload import agent_body, next_turn
from scheduler_bridge import model_files

CHAT = "/v1/chat/completions"
ENDLESS = 8000  # tokens that outlast any test, once `sim` takes time for each


@cache
def model():
    return str(model_files.fetch("HuggingFaceTB/SmolLM2-135M-Instruct").folder)


def serve(*flags, **options):
    return servers.serve("--model", model(), "--engine", "sim", *flags, **options)


def chat(text="Hello", max_tokens=2, **fields):
    return {"model": "m", "messages": [{"role": "user", "content": text}], "max_tokens": max_tokens, **fields}


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


# Each request has a connection of its own, so that requests spread over the workers.
http = httpx.Client(timeout=30, limits=httpx.Limits(max_connections=None, max_keepalive_connections=0))


def post(server, body, key=None, path=CHAT, headers=None):
    return http.post(server.url + path, json=body, headers=bearer(key) | (headers or {}))


def status(server, path="/ready", key=None):
    return http.get(server.url + path, headers=bearer(key)).status_code


def stream(server, max_tokens=ENDLESS, key=None, **fields):
    """A streamed chat whose headers have arrived."""
    body = chat(max_tokens=max_tokens, stream=True, **fields)
    return http.stream("POST", server.url + CHAT, json=body, headers=bearer(key))


def last_event(response):
    return json.loads([line for line in response.iter_lines() if line.startswith("data: {")][-1][6:])


def head(length, path=CHAT, more=""):
    return f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n{more}\r\n".encode()


@contextmanager
def connection(server, data=b"", receive_bytes=None):
    with socket.socket() as client:
        if receive_bytes:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_bytes)
        client.settimeout(30)
        client.connect(("127.0.0.1", urlsplit(server.url).port))
        with suppress(ConnectionError):
            client.sendall(data)
        yield client


def read_to_end(client):
    """All that arrives until the server hangs up."""
    chunks = []
    with suppress(ConnectionError):
        while chunk := client.recv(2**20):
            chunks.append(chunk)
    return b"".join(chunks)


def descendants(server):
    return psutil.Process(server.process.pid).children(recursive=True)


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def scheduler_of(server):
    """The child that holds the lock on the bridge address."""
    (found,) = (
        child
        for child in descendants(server)
        if any(file.path.endswith("scheduler.lock") for file in child.open_files())
    )
    return found


def workers_of(server):
    return [child for child in descendants(server) if child.net_connections("tcp")]


def doc_rows(page, *headings):
    """The cells of the table rows that begin with code, under these headings of a page in docs/."""
    sections = (servers.ROOT / "docs" / page).read_text().split("\n## ")
    lines = [line for section in sections if section.startswith(headings) for line in section.splitlines()]
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def converse(server, key=None):
    """A first turn, a second that resumes it, and a third whose system prompt has changed."""
    first = agent_body(40_000, turns=4) | {"max_tokens": 4}
    second = next_turn(first)
    third = second | {"messages": [{"role": "system", "content": "Be brief."}, *second["messages"][1:]]}
    return [post(server, body, key).raise_for_status() for body in (first, second, third)]
