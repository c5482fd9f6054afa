"""Which of an engine's capabilities a request needs. Gateways route by this, and schedulers refuse by it."""

from scheduler_bridge.protocol import EngineInfo, Submit

_CANNOT = {
    "constraints": "enforce a reply format or a forced call",
    "thinking_budget": "enforce a thinking budget",
    "prompt_logprobs": "give the logprobs of a prompt",
    "zero_tokens": "end a request without a new token",
    "images": "read images",
}


def needed_capabilities(request: Submit) -> list[str]:
    needs = ["constraints"] if request.constraint else []
    if request.reasoning and request.reasoning.budget is not None:
        needs.append("thinking_budget")
    if request.sampling.prompt_logprobs_from is not None:
        needs.append("prompt_logprobs")
    if not request.sampling.max_tokens:
        needs.append("zero_tokens")
    if request.images:
        needs.append("images")
    return needs


def why_incapable(request: Submit, info: EngineInfo) -> str | None:
    for name in needed_capabilities(request):
        if name not in info.capabilities:
            return f"the {info.engine} engine, as it was started, cannot {_CANNOT[name]}"
    return None
