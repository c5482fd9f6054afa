"""What each command can be told. Each field is a flag, a config key and a FOREBAY_* variable."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import fields, replace

from scheduler_bridge.settings import SchedulerSettings

# The scheduler's settings that a gateway reads too.
READ_BY_BOTH = ("model", "revision", "context_length", "bridge_keys", "drain_timeout_s")
# The keys of a `[models.NAME]`, beside `aliases`. One that it leaves out has its default, whatever the
# default model is given.
OF_ONE_MODEL = (
    "model",
    "revision",
    "scheduler",
    "context_length",
    "dialect",
    "chat_template",
    "tool_call_parser",
    "default_thinking",
    "default_reasoning_effort",
    "default_thinking_budget",
    "thinking_sampling",
    "close_reasoning_loops",
    "strict_tools",
    "max_output_tokens",
    "tokenizer_backend",
)


class ModelTable(Struct, frozen=True):
    """A `[models.NAME]` of the config file."""

    name: str
    aliases: tuple[str, ...]
    values: dict[str, Any]  # checked and converted


class ConfigFile(Struct, frozen=True):
    """What a gateway knows of its config file, beyond the keys that are also flags."""

    path: Path
    models: tuple[ModelTable, ...]
    default_model: str | None  # its top-level `model`
    lists_schedulers: bool  # the default model's come from it, and not from a flag or a variable


class StandaloneSchedulerSettings(SchedulerSettings, frozen=True, kw_only=True):
    """`forebay scheduler`."""

    bind: Annotated[str, Meta(description="Where gateways connect: ipc:///path or tcp://host:port.")]


class GatewaySettings(SchedulerSettings, frozen=True, kw_only=True):
    """`forebay serve`, which hands the inherited ones to the scheduler that it starts."""

    scheduler: Annotated[
        tuple[str, ...],
        Meta(description="A running scheduler's address; repeat it for more. Default: start one."),
    ] = ()
    host: Annotated[str, Meta(min_length=1, description="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The port to listen on; 0 picks a free one.")] = (
        8000
    )
    reuse_port: Annotated[
        bool, Meta(description="Let a successor listen on the same port, to change without an outage.")
    ] = False
    workers: Annotated[int, Meta(ge=1, le=256, description="Gateway processes.")] = 1
    ssl_certfile: Annotated[Path | None, Meta(description="A PEM certificate chain, to serve HTTPS.")] = None
    ssl_keyfile: Annotated[Path | None, Meta(description="The certificate's private key.")] = None
    state_dir: Annotated[
        Path | None, Meta(description="A folder in which usage and stored responses outlive a restart.")
    ] = None

    api_key: Annotated[
        Annotated[str, Meta(pattern=r"\S")] | None,
        Meta(description="One key for everybody, with admin rights."),
    ] = None
    api_keys_file: Annotated[
        Path | None, Meta(description="A TOML file of named keys, reloaded when it changes.")
    ] = None
    allow_open_access: Annotated[bool, Meta(description="Serve beyond loopback without a key.")] = False
    allow_origin: Annotated[
        tuple[str, ...], Meta(description="A web origin whose pages may call with a key; repeat it for more.")
    ] = ()

    served_model_name: Annotated[str | None, Meta(description="The name listed. Default: --model.")] = None
    dialect: Annotated[
        Literal["auto", "v32", "v4", "v41", "jinja"], Meta(description="The prompt format.")
    ] = "auto"
    chat_template: Annotated[
        Path | None, Meta(description="A file with a Jinja template, in place of the model's.")
    ] = None
    tool_call_parser: Annotated[
        Literal["auto", "dsml", "hermes", "qwen3-xml", "glm"],
        Meta(description="How the model writes tool calls. `auto` reads it from the template."),
    ] = "auto"
    default_thinking: Annotated[
        bool | None, Meta(description="Thinking, for requests that do not say. Default: the dialect's.")
    ] = None
    default_reasoning_effort: Annotated[
        Literal["minimal", "low", "medium", "high", "xhigh", "max"],
        Meta(description="Effort, for requests that do not say."),
    ] = "high"
    default_thinking_budget: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="The most tokens of reasoning, for requests that do not say. Default: no limit."),
    ] = None
    thinking_sampling: Annotated[
        tuple[str, ...],
        Meta(description="Values that replace a client's while thinking, as in temperature=1,top_p=0.95."),
    ] = ()
    close_reasoning_loops: Annotated[
        bool, Meta(description="Close reasoning that only repeats itself, so that the answer follows.")
    ] = True
    strict_tools: Annotated[
        bool, Meta(description="Hold every tool call to its grammar, also on `tool_choice: auto`.")
    ] = False
    max_output_tokens: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        Meta(description="A reply's length, for requests that do not say. Default: the room left."),
    ] = None

    tokenizer_backend: Annotated[
        Literal["auto", "tokenizers"], Meta(description="`tokenizers` leaves the fast encoder out.")
    ] = "auto"
    shadow_check_rate: Annotated[
        float, Meta(ge=0, le=1, description="The share of large requests that is checked the slow way.")
    ] = 0.1
    max_history_bytes: Annotated[
        int, Meta(ge=0, description="Memory for resuming conversations, in each worker; 0 turns it off.")
    ] = 256 * 2**20
    max_stored_bytes: Annotated[
        int, Meta(ge=0, description="Room for stored responses, for all workers; 0 turns storing off.")
    ] = 256 * 2**20
    max_stored_age_s: Annotated[
        float, Meta(ge=0, description="How long a response is stored; 0 turns storing off.")
    ] = 7 * 86400.0
    max_body_bytes: Annotated[int, Meta(ge=1, description="A request body's size, once expanded.")] = (
        48 * 2**20
    )
    client_timeout_s: Annotated[
        float,
        Meta(
            gt=0, le=86400, description="How long a client may take to send headers or a body, or to read on."
        ),
    ] = 60.0
    stream_keep_alive_s: Annotated[
        float, Meta(gt=0, le=86400, description="How often a silent stream shows that it is alive.")
    ] = 4.0
    request_log: Annotated[
        Literal["off", "summary", "prompts"], Meta(description="What each request's log line holds.")
    ] = "summary"

    config_file: ConfigFile | None = None  # not a flag

    def of_model(self, table: ModelTable) -> "GatewaySettings":
        defaults = {field.name: field.default for field in fields(self) if field.name in OF_ONE_MODEL}
        return replace(self, **defaults | table.values, served_model_name=table.name)
