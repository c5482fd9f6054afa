"""The messages between a gateway and a scheduler.

A message is one msgpack frame; `Submit` is followed by a frame of little-endian uint32 ids.

    gateway                                scheduler
    Hello              ─────────────────▶
                       ◀─────────────────  Welcome | Rejected
    Submit, ids        ─────────────────▶
                       ◀─────────────────  Accepted | Refused    without waiting for the engine
                       ◀─────────────────  Outputs ...           one per step, until a `finish`
    Abort              ─────────────────▶                        never answered
    Rpc                ─────────────────▶
                       ◀─────────────────  RpcResult
    Ping               ────────────────▶◀  Load                  every HEARTBEAT_S
    Goodbye            ────────────────▶◀  Goodbye               the scheduler's comes first

Unknown keys and messages are ignored and new features are capabilities, so that two ends one
release apart work together. `VERSIONS` changes only when that is not enough. A key on the wire never
changes, so a field that is renamed here keeps its key with `msgspec.field(name=...)`.
"""

from typing import Annotated, Any, Final, Literal, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

VERSIONS = (1,)
HEARTBEAT_S = 1.0
SILENCE_LIMIT_S = 6.0
MAX_REPORTED_ENDS = 64
MAX_PROMPT_LOGPROBS = 2**19  # values in one request's `Output.prompt_logprobs`, alternatives included
MAX_IMAGES = 600  # in one prompt, as DeepSeek's API has it
# The method and the argument of a cache query, as version 1 spells them.
CACHE_QUERY: Final = "survey"
CACHE_QUERY_ARGUMENT: Final = "trail"

ID_DTYPE = np.dtype("<u4")
Ids: TypeAlias = NDArray[np.uint32]
Count: TypeAlias = Annotated[int, msgspec.Meta(ge=0)]
Shape: TypeAlias = dict[str, int | str]  # a model's architecture and sizes, by their keys in config.json
PromptEnd: TypeAlias = tuple[int, int]  # a prompt's length, and a hash of its ids past its last prefix hash

# `constraints`      enforces `Submit.constraint`
# `thinking_budget`  enforces `Reasoning.budget`
# `exact_resume`     carries constraints, budgets and penalties across `Submit.resumed` ids
# `engine_metrics`   answers the call of that name
# `prompt_logprobs`  answers `Sampling.prompt_logprobs_from`
# `zero_tokens`      takes a `max_tokens` of 0: it prefills, and ends for "length" without an id
# `images`           takes `Submit.images`, as `EngineInfo.images` describes
Capability = Literal[
    "engine_metrics",
    "constraints",
    "thinking_budget",
    "exact_resume",
    "prompt_logprobs",
    "zero_tokens",
    "images",
]
Finish = Literal["stop", "length", "abort", "error"]


class Data(msgspec.Struct, frozen=True, omit_defaults=True):
    """A part of a message."""


class Sampling(Data, frozen=True):
    """Normalized: engines read these values as they are."""

    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int | None = None
    min_p: float = 0.0
    frequency_penalty: float = 0.0  # these two count generated ids only
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0  # counts the prompt too
    seed: int | None = None  # 0 to 2**63 - 1
    logit_bias: dict[int, float] = {}
    stop_ids: tuple[int, ...] = ()  # beside the model's end-of-sequence ids
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None: no logprobs. 0: only the chosen token's
    logprob_ids: tuple[int, ...] = ()  # also report these at each position; needs `top_logprobs`
    # Also score the prompt's ids from this position on, which is 1 at least. It needs `top_logprobs`.
    prompt_logprobs_from: int | None = None


class Constraint(Data, frozen=True):
    """What the reply must match once its reasoning has ended."""

    kind: Literal["json_schema", "structural_tag"]
    spec: str  # a JSON Schema or an xgrammar structural tag, as JSON text
    field: str = ""  # where the client's request has it, for messages; empty if the gateway wrote it


class Reasoning(Data, frozen=True):
    """Present when the reply starts inside its reasoning. SGLang then keeps it from ending there."""

    end_id: int
    budget: int | None = None  # after this many ids, the engine writes `end_id` itself


class PromptImage(Data, frozen=True):
    """One image of a prompt. The ids at its positions spell its digest: see `images/stand_ins.py`."""

    digest: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]  # of the file and the detail
    offset: Count  # of its first id
    tokens: Annotated[int, msgspec.Meta(ge=1)]
    low_detail: bool = False
    file: bytes = b""  # as the client sent it. It crosses the bridge only once a scheduler has asked for it


class ImageInput(Data, frozen=True):
    token_id: int
    max_images: int  # in one prompt


class EngineInfo(Data, frozen=True):
    engine: str
    context_length: int  # prompt and output together
    max_prompt_tokens: int
    vocab_size: int
    # Data-parallel replicas, each with a prefix cache of its own.
    ranks: Annotated[int, msgspec.Meta(ge=1, le=4096)] = 1
    graph_max_context: int | None = None  # longer contexts prefill eagerly; None without graphs
    capabilities: frozenset[str] = frozenset()
    details: dict[str, Any] = {}  # shown as they are in /server_info
    step_timeout_s: float | None = None  # how long the engine's own watchdog lets a step take
    host_cache_ratio: float = 0.0  # the size of a cache tier in host memory, where the GPU's cache is 1
    images: ImageInput | None = None  # with the capability of that name


class Limits(Data, frozen=True):
    max_running_requests: int
    max_queued_requests: int
    max_queued_tokens: int


class EngineStats(Data, frozen=True):
    """Counts are totals since the engine started."""

    cache_used_tokens: int = 0
    cache_capacity_tokens: int = 0
    preemptions: int = 0
    graph_prefill_steps: int = 0
    eager_prefill_steps: int = 0


class Logprobs(Data, frozen=True):
    """For one id, given those before it, and before the temperature. Values are finite."""

    chosen: float
    top: list[tuple[int, float]] = []  # most likely first
    requested: list[tuple[int, float]] = []  # in the order of `Sampling.logprob_ids`


class Output(Data, frozen=True):
    """What one step added to one request."""

    id: str
    # New ids only; the id that stopped the reply is included.
    ids: list[Annotated[int, msgspec.Meta(ge=0, lt=2**32)]] = []
    finish: Finish | None = None
    cached_tokens: Count | None = None  # in one output: the first, unless the engine tells it later
    logprobs: list[Logprobs] = []  # one for each of `ids`, if asked for
    error: str = ""  # with the finish "error"
    # One for each prompt id from `prompt_logprobs_from` on, all beside the first new id or else the finish.
    prompt_logprobs: list[Logprobs] = []
    engine_lives: bool = False  # the error is this request's own, so no other scheduler should try it
    invalid: bool = False  # the error is the engine's refusal of this request, which no retry would mend
    # With the first ids, or with a finish before any: the time in the scheduler's queue, and in its engine.
    waits_us: tuple[Count, Count] | None = None
    held_ms: Count = 0  # in the first output: how long the request waited for cache room


class PrefixHashes(Data, frozen=True):
    """What a prompt is recognised by. See `prefix_hashes.py`."""

    hashes: list[int] = msgspec.field(name="rungs")  # shortest prefix first
    conversation: int | None = None  # a digest of the owner and of the agent's conversation header


class RankReport(Data, frozen=True):
    """One rank's part of the answer to a cache query."""

    matched_tokens: Count = 0  # the length of the longest hashed prefix that it has seen
    forks: Count = 0  # conversations that branched off after that prefix
    # Earlier prompts that ended after that prefix and before the next hashed position.
    ends: Annotated[list[PromptEnd], msgspec.Meta(max_length=MAX_REPORTED_ENDS)] = []
    named: bool = False  # it has seen `PrefixHashes.conversation`
    conversations: Count = 0
    requests: Count = 0
    backlog_tokens: Count = 0


class Message(Data, frozen=True, tag=str.lower):
    """One frame. Its key `type` is the class's name in lower case, unless the class sets a tag."""


class Hello(Message, frozen=True):
    versions: tuple[int, ...]
    vocabulary: str  # `ModelFiles.vocabulary_hash`


class Submit(Message, frozen=True, kw_only=True):
    id: str  # 32 hex digits, made by the gateway and never used twice
    sampling: Sampling
    constraint: Constraint | None = None
    reasoning: Reasoning | None = None
    owner: str = ""  # the API key's name: owners share the queue fairly
    label: str | None = None  # the client's `rid`
    group: str = ""  # submits of one HTTP request may share a label
    priority: int = 0  # -100 to 100, higher first
    cache_salt: str | None = None  # prefixes are shared only under the same salt
    rank: int | None = None
    # How many of the last ids another scheduler generated. `max_tokens`, `min_tokens` and
    # `reasoning` already describe what is left.
    resumed: int = 0
    # Absent when the gateway has only one scheduler, of one rank.
    prefix_hashes: PrefixHashes | None = msgspec.field(default=None, name="trail")
    # The gateway's `PromptBuffer` that holds this prompt. The scheduler keeps a copy of each buffer, so the
    # gateway may leave out the first `omitted` ids. If the answer is "forgotten", it sends the whole prompt.
    buffer_number: int | None = msgspec.field(default=None, name="lineage")
    omitted: Count = 0
    streamed: bool = False  # its client gets keep-alives, so it may wait longer for cache room
    # In the prompt's order. If the answer is "forgotten" and names some, the gateway sends their files too.
    images: Annotated[tuple[PromptImage, ...], msgspec.Meta(max_length=MAX_IMAGES)] = ()


class Abort(Message, frozen=True):
    id: str


class Rpc(Message, frozen=True, tag="call"):
    """The methods, and the value of their result:

    flush_cache            whether it was possible
    label_in_use(owner, label, group)    whether a request of another group has the owner's label
    abort(owner, label)    how many requests ended; without `label`, all of the owner's do
    states                 by wire id, what each request waits for before its first token:
                           "cache", "queued" or "prefill"
    engine_metrics         the engine's own Prometheus metrics, each a `Family` of `engine_metrics.py`
    CACHE_QUERY(hashes)    a `RankReport` for each rank, given a prompt's `PrefixHashes`
    """

    id: str
    method: str
    arguments: dict[str, Any] = {}


class Ping(Message, frozen=True):
    pass


class Welcome(Message, frozen=True):
    instance: str  # changes when the scheduler restarts
    version: int
    vocabulary: str
    info: EngineInfo
    limits: Limits
    shape: Shape = {}  # `ModelFiles.shape`; empty from an older scheduler


class Rejected(Message, frozen=True):
    """The handshake failed, or this scheduler has not heard the gateway's `Hello`."""

    reason: Literal["incompatible", "stranger"]
    message: str


class Accepted(Message, frozen=True):
    id: str


class Refused(Message, frozen=True):
    id: str
    reason: Literal["full", "draining", "invalid", "forgotten"]
    message: str
    missing_images: list[bytes] = []  # the digests that are "forgotten"; without any, the omitted ids are


class Outputs(Message, frozen=True):
    outputs: list[Output]


class Load(Message, frozen=True):
    """The scheduler's heartbeat, also sent whenever its queue changes. It counts every gateway's requests."""

    running_requests: int = 0
    queued: dict[str, tuple[int, int]] = {}  # by owner: requests, and their prompt tokens
    stats: EngineStats = EngineStats()
    backlog_tokens: Count | None = None  # yet to be prefilled, on all ranks; None from an older scheduler
    # Those that wait for cache room, which `queued` leaves out. None unless cache admission is holding.
    held_requests: Count | None = None

    @property
    def queued_requests(self) -> int:
        return sum(requests for requests, _ in self.queued.values())

    @property
    def queued_tokens(self) -> int:
        return sum(tokens for _, tokens in self.queued.values())


class Draining(Message, frozen=True):
    """The scheduler finishes what it has accepted, and then exits."""


class Goodbye(Message, frozen=True):
    """A scheduler's last message, which gateways echo: ZeroMQ drops what is unread when a peer hangs up."""


class RpcResult(Message, frozen=True, tag="result"):
    id: str
    value: Any = None
    error: str | None = None


ToScheduler: TypeAlias = Hello | Submit | Abort | Rpc | Ping | Goodbye
ToGateway: TypeAlias = (
    Welcome | Rejected | Accepted | Refused | Outputs | Load | Draining | Goodbye | RpcResult
)

encode = msgspec.msgpack.Encoder().encode
decode_at_scheduler = msgspec.msgpack.Decoder(ToScheduler).decode
decode_at_gateway = msgspec.msgpack.Decoder(ToGateway).decode
