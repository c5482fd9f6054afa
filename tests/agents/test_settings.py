"""What `forebay connect` and the gateway do for each agent's ways, shown with the real one."""

import json

import pytest

from gateway.agent_settings import CLAUDE_FAMILIES, CODEX_MAX_CONTEXT
from gateway.api.messages.web_search import ADVICE
from gateway.api.responses.catalog import INSTRUCTIONS
from tests.agents.agents import CLAUDE, CODEX
from tests.agents.rig import (
    CONTEXT,
    DENSE,
    DONE,
    MODEL,
    calls,
    engine_flags,
    gateway,
    invoke,
    only,
    reply_with,
    requests,
)

MILLION = 2**20


@only(CLAUDE)
@pytest.mark.parametrize("family", CLAUDE_FAMILIES)
def test_each_of_claudes_model_aliases_has_the_gateways_context(workspace, family):
    with gateway(workspace, *engine_flags(workspace, [DONE])):
        assert workspace.run("Say it.", f"--model={family}", "--output-format=json") == 0
    result = json.loads(workspace.output().splitlines()[-1])
    assert {name: used["contextWindow"] for name, used in result["modelUsage"].items()} == {MODEL: CONTEXT}


@only(CLAUDE)
def test_web_search_finds_nothing_and_says_so(workspace):
    search = reply_with(invoke("WebSearch", query="herons"))
    replies = [reply_with(invoke("ToolSearch", query="select:WebSearch")), search, DONE]
    with gateway(workspace, *engine_flags(workspace, replies)) as server:
        assert workspace.run("Search for herons.", "--allowedTools=WebSearch") == 0
        *_, searched, last = requests(server)
    assert not searched.get("completion_tokens")
    assert ADVICE in last["prompt"]
    assert "The work is done." in workspace.output()


@only(CODEX)
def test_catalogs_instructions_replace_codexs_own_and_their_way_to_edit_works(agent, workspace):
    (workspace.work / "src").mkdir()
    (workspace.work / "src/old.py").touch()
    greet = workspace.work / "src/greet.py"
    greet.write_text('def greet(name):\n    name = name.strip()\n    return "Hi " + name\n')
    example = INSTRUCTIONS.partition("```sh\n")[2].partition("\n```")[0]
    with gateway(workspace, *engine_flags(workspace, [calls(agent, example), DONE], MILLION)) as server:
        assert workspace.run("Greet better.") == 0
        assert INSTRUCTIONS.strip() in requests(server)[0]["prompt"]
    assert greet.read_text().endswith('return f"Hello, {name}!"\n')
    assert sorted(file.name for file in workspace.work.glob("[ds]*/*")) == ["greet.md", "greet.py"]


@only(CODEX)
def test_codex_keeps_its_own_instructions_where_they_cost_no_context(workspace):
    with gateway(workspace, *engine_flags(workspace, [DONE], CODEX_MAX_CONTEXT)) as server:
        assert workspace.run("Say it.") == 0
        assert INSTRUCTIONS[:80] not in requests(server)[0]["prompt"]


def test_agent_uses_a_context_of_a_million_tokens(agent, workspace):
    (workspace.work / "dense").write_text(DENSE)
    # opencode refuses to repeat a call.
    steps = [calls(agent, *(f"cat dense # {step} {read}" for read in range(10))) for step in range(11)]
    with gateway(workspace, *engine_flags(workspace, [*steps, DONE], MILLION)) as server:
        assert workspace.run("Read it all.") == 0
        turns = requests(server)
    assert len(turns) == len(steps) + 1
    assert turns[-1]["prompt_tokens"] > 900_000
    assert "The work is done." in workspace.output()


@only(CODEX)
def test_codexs_summary_holds_no_call_though_the_model_would_write_one(agent, workspace):
    (workspace.work / "dense").write_text(DENSE)
    summary = calls(agent, "touch wrong.txt").replace("Running it.", "Two files were read.")
    replies = [calls(agent, "cat dense", "cat dense"), summary, DONE]
    with gateway(workspace, *engine_flags(workspace, replies)) as server:
        assert workspace.run("Read them.", "-c", "model_auto_compact_token_limit=12000") == 0
        _, compaction, last = requests(server)
    assert "Running it." in compaction["prompt"] and "Running it." not in last["prompt"]
    kept = last["prompt"].partition("Two files were read.")[2]
    assert "touch wrong.txt" in kept and "DSML" not in kept
    assert not (workspace.work / "wrong.txt").exists()
