"""Running the checks in order."""

import time
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Literal

import click

from gateway.agent_settings import MIN_USEFUL_CONTEXT
from gateway.commands.check import gsm8k, replies, tool_loops
from gateway.commands.check.aborts import abort
from gateway.commands.check.deployment import Deployment
from gateway.commands.check.prefill import ROOM_TOKENS, Prefill
from gateway.commands.check.results import Failed, Finding, Report, Result, Skipped
from gateway.commands.check.tool_loops import tool_loop
from gateway.errors import excerpt


def run(
    url: str, api_key: str, model: str | None, gsm8k_path: Path | None, long_prompt_tokens: int | None
) -> Report:
    problems = gsm8k.read_problems(gsm8k_path) if gsm8k_path else []
    with closing(Deployment(url, api_key, model)) as deployment:
        return _run_all(deployment, problems, long_prompt_tokens)


def _run_all(
    deployment: Deployment, problems: Sequence[gsm8k.Problem], long_prompt_tokens: int | None
) -> Report:
    info = deployment.info
    if (long_prompt_tokens or 0) > (most := info.max_req_input_len - ROOM_TOKENS):
        raise click.ClickException(f"--long-prompt-tokens: at most {most} fit in this deployment's context")
    prefill = Prefill(deployment, long_prompt_tokens)
    # Reasoning is first, because the later checks give a model that reasons more tokens.
    checks: dict[str, Callable[[], Finding]] = {
        "Reasoning": partial(replies.reasoning, deployment),
        "Tool loop, Chat Completions": partial(tool_loop, tool_loops.chat_turn, deployment),
        "Tool loop, Responses": partial(tool_loop, tool_loops.responses_turn, deployment),
        "Tool loop, Messages": partial(tool_loop, tool_loops.messages_turn, deployment),
        "Schema": partial(replies.schema, deployment),
        "Prefix cache": prefill.prefix_cache,
        "Abort": partial(abort, deployment),
        "Recall": prefill.recall,
        "First token, short prompt": prefill.short_first_token,
        "First token, long prompt": prefill.long_first_token,
        "First token, under the cap": prefill.under_the_cap,
        "First token, past the cap": prefill.past_the_cap,
    }
    if problems:
        checks["GSM8K"] = partial(gsm8k.accuracy, problems, deployment)

    click.echo(f"Checking {excerpt(info.served_model_name, 100)} at {deployment.url}", err=True)
    results = []
    for number, (name, check) in enumerate(checks.items(), 1):
        click.echo(f"[{number}/{len(checks)}] {name}", err=True)
        results.append(_run_one(name, check))
    warnings = []
    if info.context_length < MIN_USEFUL_CONTEXT:
        warnings.append(
            f"the context is {info.context_length:,} tokens; coding agents need {MIN_USEFUL_CONTEXT:,}."
        )
    passed = all(each.status != "failed" for each in results)
    return Report(
        deployment.url, info.served_model_name, info.engine, info.context_length, passed, warnings, results
    )


def _run_one(name: str, check: Callable[[], Finding]) -> Result:
    started = time.monotonic()

    def seconds() -> float:
        return round(time.monotonic() - started, 2)

    try:
        finding = check()
    except Skipped as reason:
        return Result(name, "skipped", str(reason), seconds())
    except Failed as failure:
        return Result(name, "failed", str(failure), seconds(), failure.advice)
    except click.ClickException as error:
        return Result(name, "failed", error.message, seconds(), "see the gateway's log")
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        found = f"the answer is not in the API's form: {excerpt(error, 80)}"
        return Result(name, "failed", found, seconds(), "see that no proxy cuts or rewrites answers")
    status: Literal["passed", "measured"] = "passed" if finding.has_target else "measured"
    return Result(name, status, finding.text, seconds(), figures=finding.figures)
