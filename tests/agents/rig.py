"""A gateway with scripted replies, and what its log says of an agent's requests."""

import json
from contextlib import contextmanager

import httpx

from loadtest.servers import serve
from loadtest.v4_folder import v4_folder

CONTEXT = 131_072
# Each kind of settings file has to quote something in these.
KEY = "sk-'a' \"b\" $HOME {env:HOME} \\n#"
MODEL = "team/DeepSeek V4 'Flash' $1"
HEADERS = {"authorization": f"Bearer {KEY}"}
ROUTES = ("/v1/messages", "/v1/responses", "/v1/chat/completions")
DONE = "Nothing is left to do.</think>The work is done."


def calls(agent, *commands, reasoning="I need the shell."):
    """A V4 reply that runs each command with the agent's shell tool."""
    tool, parameter = agent.shell_tool
    invokes = "".join(
        f'<｜DSML｜invoke name="{tool}">\n'
        f'<｜DSML｜parameter name="{parameter}" string="true">{command}</｜DSML｜parameter>\n'
        "</｜DSML｜invoke>\n"
        for command in commands
    )
    return f"{reasoning}</think>Running it.\n\n<｜DSML｜tool_calls>\n{invokes}</｜DSML｜tool_calls>"


def engine_flags(workspace, replies):
    script = workspace.home.parent / "replies.jsonl"
    script.write_text("".join(json.dumps({"text": text}) + "\n" for text in replies))
    return ["--engine", "sim", "--sim-replies", script, "--context-length", CONTEXT]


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
