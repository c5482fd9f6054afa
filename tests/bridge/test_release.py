"""The released gateway works beside today's scheduler, and the released scheduler beside today's gateway.

The fixtures `released_tree` and `trees` are in tests/conftest.py, for any test of the release.
"""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import msgpack
import openai
import pytest
import zmq

from loadtest.servers import scheduler, serve
from loadtest.v4_folder import v4_folder

CALL = (
    'Look first.</think>\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="read">\n'
    '<｜DSML｜parameter name="path" string="true">a.py</｜DSML｜parameter>\n'
    "</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
)
PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": PARAMETERS}}]


@contextmanager
def tap(target, address):
    """Pass one gateway's messages to the scheduler at `target` and back, and list their headers."""
    headers, stop = [], threading.Event()

    def relay():
        with zmq.Context() as context, context.socket(zmq.DEALER) as near, context.socket(zmq.DEALER) as far:
            near.linger = far.linger = near.sndtimeo = far.sndtimeo = 0
            near.bind(address)
            far.connect(target)
            while not stop.is_set():
                for source in zmq.select([near, far], [], [], 0.05)[0]:
                    frames = source.recv_multipart()
                    headers.append(msgpack.unpackb(frames[0], strict_map_key=False))
                    with suppress(zmq.Again):  # the other end has left
                        (far if source is near else near).send_multipart(frames)

    thread = threading.Thread(target=relay)
    thread.start()
    try:
        yield headers
    finally:
        stop.set()
        thread.join()


@pytest.fixture(scope="module")
def mixed(trees, tmp_path_factory):
    """A client of a gateway whose scheduler is of the other version, and the headers between the two."""
    folder = tmp_path_factory.mktemp("r")  # a short name, for ipc paths
    replies, address = folder / "replies.jsonl", f"ipc://{folder}/tap"
    replies.write_text(json.dumps({"text": CALL}))
    model = ["--model", v4_folder()]
    # A second scheduler, though it never comes up, makes the gateway send prefix hashes.
    schedulers = ["--scheduler", address, "--scheduler", f"ipc://{folder}/absent"]
    with (
        scheduler(*model, "--engine", "sim", "--sim-replies", replies, root=trees.scheduler) as engine,
        tap(engine.address, address) as headers,
        serve(*model, *schedulers, "--served-model-name", "v4", root=trees.gateway) as server,
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client,
    ):
        yield client, headers


def take_turn(client, messages):
    """Stream one reply, check that it is the scripted call, and return it with its usage."""
    with client.chat.completions.stream(
        model="v4",
        messages=messages,
        tools=TOOLS,
        reasoning_effort="high",
        stream_options={"include_usage": True},
    ) as stream:
        completion = stream.get_final_completion()
    [choice] = completion.choices
    [call] = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (call.function.name, json.loads(call.function.arguments)) == ("read", {"path": "a.py"})
    return call, completion.usage


def test_a_process_started_in_the_released_tree_runs_the_released_code(released_tree):
    code = "import gateway, scheduler_bridge; print(gateway.__file__); print(scheduler_bridge.__file__)"
    files = subprocess.check_output([sys.executable, "-c", code], cwd=released_tree, text=True).splitlines()
    assert [Path(file).parent.parent for file in files] == [released_tree] * 2


def test_a_tool_call_streams_across_versions(mixed):
    client, _ = mixed
    take_turn(client, [{"role": "user", "content": "Read a.py."}])


def test_either_scheduler_takes_an_ordinary_request_that_says_it_starts_in_reasoning(
    mixed, trees, released_tree
):
    client, headers = mixed
    headers.clear()
    take_turn(client, [{"role": "user", "content": "Read a.py."}])
    [submit] = [header for header in headers if header["type"] == "submit"]
    assert ("reasoning" in submit) == (trees.gateway != released_tree)


def test_a_growing_conversation_sends_only_its_new_ids_across_versions(mixed):
    client, headers = mixed
    headers.clear()
    messages, usages = [{"role": "user", "content": "Read a.py. " + "Take great care. " * 8000}], []
    for turn in range(5):
        call, usage = take_turn(client, messages)
        usages.append(usage)
        function = {"name": call.function.name, "arguments": call.function.arguments}
        calls = [{"id": call.id, "type": "function", "function": function}]
        messages += [
            {"role": "assistant", "reasoning_content": "Look first.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": call.id, "content": f"line {turn}\n" * 50},
        ]

    submits = [header for header in headers if header["type"] == "submit"]
    assert len(submits) == 5  # none was refused and sent again
    assert all(submit["trail"]["rungs"] for submit in submits)
    # The first turn that is sent under a buffer number goes whole. Here that is the third at the latest.
    for submit, before, usage in zip(submits[3:], usages[2:-1], usages[3:], strict=True):
        assert submit["omitted"] > 0.9 * before.prompt_tokens
        # `sim` finds the earlier turn in its cache only if the omitted ids were put back rightly.
        assert usage.prompt_tokens_details.cached_tokens > 0.9 * before.prompt_tokens


@pytest.mark.parametrize("fields", [{"echo": True, "logprobs": 1}, {"max_tokens": 0}])
def test_what_a_released_scheduler_cannot_do_is_refused_and_never_sent(mixed, fields):
    client, headers = mixed
    headers.clear()
    with pytest.raises(openai.BadRequestError):
        client.completions.create(model="v4", prompt="One two three", **fields)
    assert not any(header["type"] == "submit" for header in headers)
