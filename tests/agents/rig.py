"""A gateway with scripted replies, and what its log says of an agent's requests."""

import json
from contextlib import contextmanager

import httpx
import pytest

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder

CONTEXT = 131_072
# Each kind of settings file has to quote something in these.
KEY = "sk-'a' \"b\" $HOME {env:HOME} \\n#"
MODEL = "team/DeepSeek V4 'Flash' $1"
HEADERS = {"authorization": f"Bearer {KEY}"}
ROUTES = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
DONE = "Nothing is left to do.</think>The work is done."
# 8,190 tokens, which no agent cuts short. Each guesses far fewer, and so does not compact beforehand.
DENSE = ("ꙮ" * 30 + "\n") * 90


def invoke(tool, **arguments):
    """One call in DSML."""
    parameters = "".join(
        f'<｜DSML｜parameter name="{name}" string="{json.dumps(isinstance(value, str))}">'
        f"{value if isinstance(value, str) else json.dumps(value)}</｜DSML｜parameter>\n"
        for name, value in arguments.items()
    )
    return f'<｜DSML｜invoke name="{tool}">\n{parameters}</｜DSML｜invoke>\n'


def reply_with(*invokes, reasoning="I need a tool."):
    return f"{reasoning}</think>Running it.\n\n<｜DSML｜tool_calls>\n{''.join(invokes)}</｜DSML｜tool_calls>"


def calls(agent, *commands, reasoning="I need the shell."):
    """A V4 reply that runs each command with the agent's shell tool."""
    tool, parameter = agent.shell_tool
    return reply_with(*(invoke(tool, **{parameter: each}) for each in commands), reasoning=reasoning)


def engine_flags(workspace, replies, context=CONTEXT):
    script = workspace.home.parent / "replies.jsonl"
    script.write_text("".join(json.dumps({"text": text}) + "\n" for text in replies))
    return ["--engine", "sim", "--sim-replies", script, "--context-length", context]


def only(*agents):
    """Marks a test that is not for all three."""
    return pytest.mark.parametrize("agent", agents, ids=lambda agent: agent.name, indirect=True)


@contextmanager
def gateway(workspace, *flags):
    """A gateway to which the workspace's agent is connected."""
    naming = ["--model", v4_folder(), "--served-model-name", MODEL]
    with serve(*naming, "--api-key", KEY, "--request-log", "prompts", *flags) as server:
        workspace.connect(server.url, KEY)
        yield server


def requests(server):
    """The log lines of the agent's requests that have ended."""
    # Lines are written in order, so once this request's is there, all earlier ones are.
    marker = httpx.get(f"{server.url}/v1/models", headers=HEADERS).headers["x-request-id"]
    server.record(marker)
    lines = server.log().partition(marker)[0].split("\n")[:-1]
    records = [json.loads(line) for line in lines if line.startswith("{")]
    return [record for record in records if record.get("route") in ROUTES]
