"""We subclass uvicorn's internals. A hook that it renamed would never be called, and nothing would say so.

The hooks and attributes are read from our source, so a new one is covered. Run this before raising
uvicorn's cap in pyproject.toml.
"""

import ast
import asyncio
import inspect
import re
from operator import attrgetter
from pathlib import Path
from unittest.mock import Mock

import pytest
import uvicorn
from starlette.responses import PlainTextResponse
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import gateway
from gateway.http.connection import guarded_protocol
from gateway.http.direct import SCOPE_KEY
from gateway.http.exchange import Exchange
from gateway.launch.worker import _Server

SUBCLASSES = pytest.mark.parametrize("ours", [guarded_protocol(1), _Server], ids=lambda ours: ours.__name__)


@pytest.fixture
async def plain():
    """uvicorn's own objects after one request, by the names that our code gives them."""
    config = uvicorn.Config(
        PlainTextResponse("ok"), log_config=None, access_log=False, ws="none", lifespan="off"
    )
    server = uvicorn.Server(config)
    server.should_exit = True
    await server.serve([])  # it sets some attributes only as it starts
    connection = HttpToolsProtocol(config, server.server_state, {})
    connection.connection_made(Mock(asyncio.Transport, get_extra_info={}.get, is_closing=lambda: False))
    connection.data_received(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await asyncio.gather(*server.server_state.tasks)
    yield {"config": config, "server": server, "connection": connection, "cycle": connection.cycle}
    connection.connection_lost(None)


def dotted_names(source):
    return {ast.unparse(node) for node in ast.walk(source) if isinstance(node, ast.Attribute)}


def exists(owner, path):
    try:
        attrgetter(path)(owner)
    except AttributeError:
        return False
    return True


@SUBCLASSES
def test_each_hook_is_uvicorns_and_takes_the_same_arguments(ours):
    hooks = {name: hook for name, hook in vars(ours).items() if not name.startswith("_")}
    assert hooks
    for name, hook in hooks.items():
        theirs = getattr(ours.__base__, name)
        assert theirs.__module__.startswith("uvicorn."), name  # not an empty one of asyncio.Protocol
        assert list(inspect.signature(hook).parameters) == list(inspect.signature(theirs).parameters), name


@SUBCLASSES
async def test_each_inherited_attribute_exists(ours, plain):
    module = ast.parse(inspect.getsource(inspect.getmodule(ours)))
    (source,) = [n for n in ast.walk(module) if isinstance(n, ast.ClassDef) and n.name == ours.__name__]
    used = [
        found[1] for name in dotted_names(source) if (found := re.fullmatch(r"self\.([a-z][\w.]*)", name))
    ]
    owner = plain["server" if ours is _Server else "connection"]
    assert used
    assert [path for path in used if not exists(owner, path)] == []


async def test_each_attribute_of_a_config_connection_or_cycle_exists(plain):
    sources = [path.read_text(encoding="utf-8") for path in Path(gateway.__file__).parent.rglob("*.py")]
    used = [
        found.groups()
        for source in sources
        if re.search("^(from|import) uvicorn", source, flags=re.M)
        for name in dotted_names(ast.parse(source))
        if (found := re.fullmatch(r"(?:self\._?)?(config|connection|cycle)\.([a-z][\w.]*)", name))
    ]
    assert {owner for owner, _ in used} == {"config", "connection", "cycle"}
    assert [(owner, path) for owner, path in used if not exists(plain[owner], path)] == []


async def written(request, headers, pieces, *, direct):
    """The bytes of a response, the number of writes that had any, and whether the connection was closed."""

    async def app(scope, receive, send):
        if not direct:
            del scope[SCOPE_KEY]
        exchange = Exchange(scope, receive, send)
        await exchange.start(200, headers, pieces[0], last=len(pieces) == 1)
        for number, piece in enumerate(pieces[1:], 2):
            await exchange.write(piece, last=number == len(pieces))

    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", proxy_headers=False)
    state, writes = uvicorn.Server(config).server_state, []
    state.default_headers = [(b"date", b"today")]
    transport = Mock(asyncio.Transport, get_extra_info={}.get, is_closing=lambda: False, write=writes.append)
    transport.writelines = lambda parts: writes.append(b"".join(parts))
    connection = guarded_protocol(1)(config, state, {})
    connection.connection_made(transport)
    connection.data_received(request + b"\r\nX-Request-Id: a\r\n\r\n")
    await asyncio.gather(*state.tasks)
    assert connection.cycle.response_complete
    was_closed = transport.close.called
    connection.connection_lost(None)
    return b"".join(writes), sum(map(bool, writes)), was_closed


@pytest.mark.parametrize(
    "request_head",
    [b"GET / HTTP/1.1", b"GET / HTTP/1.0", b"HEAD / HTTP/1.1", b"GET / HTTP/1.1\r\nConnection: close"],
)
@pytest.mark.parametrize(
    ("length", "pieces"),
    [
        (b"2", [b"ok"]),
        (b"0", [b""]),
        (None, [b"ok"]),
        (None, [b""]),
        (None, [b"", b"a"]),
        (None, [b"a", b""]),
    ],
)
async def test_a_direct_response_has_the_bytes_that_uvicorn_would_write(request_head, length, pieces):
    headers = [(b"content-type", b"text/plain"), *([(b"content-length", length)] if length else [])]
    ours, writes, was_closed = await written(request_head, headers, pieces, direct=True)
    assert (ours, was_closed) == (await written(request_head, headers, pieces, direct=False))[::2]
    assert writes <= len(pieces)


async def test_idle_connections_are_closed_in_order_and_a_busy_one_is_not():
    config = uvicorn.Config(PlainTextResponse("ok"), log_config=None, access_log=False, ws="none")
    state, closed = uvicorn.Server(config).server_state, asyncio.Queue()
    protocol = guarded_protocol(60, keep_alive_s=0.05)
    for name in ("busy", "first", "second"):
        connection = protocol(config, state, {})
        transport = Mock(asyncio.Transport, get_extra_info={}.get, is_closing=lambda: False)
        transport.close = lambda name=name: closed.put_nowait(name)
        connection.connection_made(transport)
        connection.data_received(b"GET / HTTP/1.1\r\n\r\n")
        while not connection.cycle.response_complete:
            await asyncio.sleep(0)
        if name == "busy":
            connection.data_received(b"GET / HT")
        await asyncio.sleep(0.01)
    async with asyncio.timeout(30):
        assert [await closed.get(), await closed.get()] == ["first", "second"]
    assert closed.empty()
