"""What a scheduler can be told. Each field is a flag, a config key and a FOREBAY_* variable."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct


class SchedulerSettings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The model, the engine and the limits of one scheduler."""

    model: Annotated[str, Meta(min_length=1, description="A Hugging Face model id, or a folder.")]
    revision: Annotated[str | None, Meta(description="The model's branch, tag or commit on the hub.")] = None
    engine: Annotated[
        Literal["builtin", "sglang", "vllm", "sim"], Meta(description="What runs the model.")
    ] = "builtin"
    engine_args: Annotated[
        tuple[str, ...],
        Meta(description="SGLang's or vLLM's own arguments; on the command line, after `--`."),
    ] = ()
    engine_url: Annotated[
        str | None, Meta(description="A running SGLang or vLLM server to use, in place of starting one.")
    ] = None
    engine_api_key: Annotated[str | None, Meta(description="The key of the server at --engine-url.")] = None
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"],
        Meta(description="The weights' type in memory; `auto` is float32 on a CPU."),
    ] = "auto"
    context_length: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        Meta(description="Tokens of prompt and reply together. Default: what the engine can hold."),
    ] = None
    cache_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Tokens that `builtin` or `sim` keeps cached. Default: sized from free memory."),
    ] = None

    max_running_requests: Annotated[int, Meta(ge=1, description="Requests in the engine at once.")] = 256
    max_queued_requests: Annotated[int, Meta(ge=0, description="Requests waiting for the engine.")] = 1024
    max_queued_tokens: Annotated[int, Meta(ge=1, description="Prompt tokens waiting for the engine.")] = (
        32 * 2**20
    )
    cache_admission: Annotated[
        bool, Meta(description="When conversations outgrow the cache, have them take turns in it.")
    ] = True
    host_cache_ratio: Annotated[
        Annotated[float, Meta(ge=1, le=1000)] | None,
        Meta(description="The engine's cache in host memory, as a multiple of the GPU's. Default: its word."),
    ] = None

    chunked_prefill_size: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Prompt tokens in one engine step. Default: the engine's."),
    ] = None
    cuda_graph_max_bs_prefill: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        Meta(description="Tokens in the largest prefill graph. Default: the engine's."),
    ] = None
    cuda_graph_prefill_max_context: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="Steps with a longer context run eagerly. Default: the context length."),
    ] = None
    indexer: Annotated[
        Literal["tiled", "padded"], Meta(description="How `builtin` holds DeepSeek V4's indexer scores.")
    ] = "tiled"

    bridge_keys: Annotated[Path | None, Meta(description="A folder of keys from `forebay keygen`.")] = None
    drain_timeout_s: Annotated[
        float, Meta(ge=0, description="How long running requests may go on after SIGTERM.")
    ] = 30.0
    stall_timeout_s: Annotated[
        float, Meta(gt=0, description="A busy engine that completes no step for this long counts as hung.")
    ] = 300.0

    sim_replies: Annotated[
        Path | None, Meta(description='JSON lines of {"text": ...} that `sim` replies with, in turn.')
    ] = None
    sim_token_ms: Annotated[float, Meta(ge=0, description="The time of one `sim` step.")] = 0.0
    sim_prefill_tokens_per_s: Annotated[
        Annotated[float, Meta(gt=0)] | None, Meta(description="`sim`'s prefill speed. Default: no cost.")
    ] = None

    def is_default(self, name: str) -> bool:
        return bool(getattr(self, name) == getattr(SchedulerSettings(model=self.model), name))

    def stall_timeout_beside(self, engine_timeout_s: float | None) -> float:
        """The default gives way to a longer timeout that the user has given the engine's own watchdog."""
        if self.is_default("stall_timeout_s"):
            return max(self.stall_timeout_s, engine_timeout_s or 0)
        return self.stall_timeout_s
