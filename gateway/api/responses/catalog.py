"""`GET /codex/models`: the model catalog, from which Codex learns of a context above its own limit.

An entry has to bring instructions, and they replace Codex's own.
"""

from importlib.resources import files

from gateway.http.exchange import Exchange, JsonResponse, Response
from gateway.json_types import JsonObject
from gateway.model import Model
from gateway.services import Services

INSTRUCTIONS = files("gateway.api.responses").joinpath("codex_instructions.md").read_text(encoding="utf-8")
EFFORTS = {"low": "Thinks briefly", "high": "Thinks thoroughly", "max": "Thinks as long as it can"}
MAX_OUTPUT_TOKENS = 10_000  # of a tool, past which Codex cuts it


async def catalog(services: Services, model: Model, exchange: Exchange) -> Response:
    return JsonResponse({"models": [_entry(*each) for each in enumerate(services.models, 1)]})


def _entry(rank: int, model: Model) -> JsonObject:
    return {
        "slug": model.name,
        "display_name": model.name,
        "priority": rank,
        "visibility": "list",
        "supported_in_api": True,
        "context_window": model.limits.context_length,
        "max_context_window": model.limits.context_length,
        "input_modalities": model.input_modalities,
        "supported_reasoning_levels": [
            {"effort": name, "description": text} for name, text in EFFORTS.items()
        ],
        "support_verbosity": False,
        "shell_type": "default",
        "experimental_supported_tools": [],
        "truncation_policy": {"mode": "tokens", "limit": MAX_OUTPUT_TOKENS},
        "base_instructions": INSTRUCTIONS,
    }
