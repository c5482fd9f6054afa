"""An engine that is a running server: waiting for it, learning what it can do, and noticing its death."""

import asyncio
import hashlib
import threading
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing, suppress
from typing import ClassVar, NamedTuple

import uvloop
from msgspec.structs import replace

from scheduler_bridge.engines.attached.client import EngineClient, ErrorAnswer, Unreachable
from scheduler_bridge.engines.attached.url import base_url
from scheduler_bridge.engines.embedded.arguments import announce, ignored, one_line, reasoning_family
from scheduler_bridge.engines.embedded.outputs import Refusal, stop_ids
from scheduler_bridge.engines.embedded.relay import Relay
from scheduler_bridge.engines.embedded.versions import version_warnings
from scheduler_bridge.engines.embedded.warm_up import own_request
from scheduler_bridge.engines.interface import Channel, Start
from scheduler_bridge.errors import EngineDied, StartupError
from scheduler_bridge.grammars.client import grammars_for
from scheduler_bridge.model_files import fetch
from scheduler_bridge.protocol import Constraint, EngineInfo, EngineStats, Output, Reasoning, Sampling, Submit
from scheduler_bridge.settings import SchedulerSettings

POLL_S = 1.0  # each poll is a line in the server's access log
CHECK_TIMEOUT_S = 10.0
MAX_KNOWN_CONSTRAINTS = 4096
COMPARED_TOKENS = 64
ONE_TOKEN = Sampling(max_tokens=1, temperature=0)
LAUNCH_SETTINGS = (
    "dtype",
    "cache_tokens",
    "chunked_prefill_size",
    "cuda_graph_max_bs_prefill",
    "cuda_graph_prefill_max_context",
    "indexer",
)


class Lack(NamedTuple):
    """Something that the server cannot do as it was launched."""

    what: str
    remedy: str  # what to add to its launch


class AttachedEngine(ABC):
    """Serves the scheduler's requests through the HTTP routes of a server that Forebay did not start."""

    name: ClassVar[str]
    health_path: ClassVar[str]
    parser_prefix: ClassVar[str]  # of its reasoning parsers' names
    info: EngineInfo

    def __init__(self, settings: SchedulerSettings) -> None:
        """Returns once the server is ready, however long that takes."""
        assert settings.engine_url
        self.max_batch_requests: int | None = None
        self._settings = settings
        self._url = base_url(settings.engine_url)
        self._files = fetch(settings.model, settings.revision)
        self.grammars = grammars_for(self._files)
        self._follows_reasoning = False  # whether it starts a constraint only after `</think>`
        self._cause_of_death: str | None = None
        self._known_constraints: dict[bytes, str | None] = {}  # by digest: why the server refuses it
        self._known_lock = threading.Lock()
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self._loop = self._runner.get_loop()
        self._client = self._runner.run(self._new_client())
        try:
            self._runner.run(self._attach())
        except BaseException:
            self._close()
            raise

    @abstractmethod
    async def describe(self) -> tuple[EngineInfo, list[Lack]]: ...

    @abstractmethod
    def request(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        """New ids as they come. Closing the generator aborts the request."""

    @abstractmethod
    async def flush(self) -> bool: ...

    @abstractmethod
    async def report(self) -> tuple[EngineStats, Mapping[int, int] | None]: ...

    def why_unable(self, request: Submit) -> str | None:
        if request.constraint and request.reasoning and not self._follows_reasoning:
            return (
                f"thinking: this {self.name} server cannot start a reply format or a forced call after the "
                f"reasoning; turn thinking off, or launch the server with {self.parser_flag}"
            )
        return None

    def check(self, constraint: Constraint) -> None:
        """Only the server knows what it compiles, so a new constraint is tried there, for one token."""
        digest = hashlib.sha256(f"{constraint.kind} {constraint.spec}".encode()).digest()
        problem = self._known_constraints.get(digest, "")
        if problem == "":
            trial = asyncio.run_coroutine_threadsafe(self.why_refused(constraint), self._loop)
            try:
                problem = trial.result(CHECK_TIMEOUT_S)
            except TimeoutError:  # the server is busy; if it must, it will refuse the request itself
                trial.cancel()
                problem = None
            except (Unreachable, ErrorAnswer):  # no fault of the constraint
                return
            with self._known_lock:
                if len(self._known_constraints) >= MAX_KNOWN_CONSTRAINTS:
                    del self._known_constraints[next(iter(self._known_constraints))]
                self._known_constraints[digest] = problem
        if problem:
            raise ValueError(problem)

    def run(self, channel: Channel) -> None:
        stall_timeout_s = self._settings.stall_timeout_beside(self.info.step_timeout_s)
        try:
            self._runner.run(Relay(self, channel, self._files.eos_ids, stall_timeout_s, POLL_S).serve())
        except EngineDied as death:
            self._cause_of_death = str(death)
            raise
        finally:
            self._close()

    async def generate(self, start: Start, stops: frozenset[int]) -> AsyncGenerator[Output, None]:
        try:
            async with aclosing(self.request(start, stops)) as outputs:
                async for output in outputs:
                    yield output
        except ErrorAnswer as error:
            if error.status in (400, 413, 422):
                raise Refusal(str(error)) from error
            raise

    async def cause_of_death(self) -> str | None:
        if self._cause_of_death is None and (problem := await self._why_unready()):
            self._cause_of_death = f"{self.name} at {self._url} is gone: {problem}"
        return self._cause_of_death

    @property
    def parser_flag(self) -> str:
        return f"--reasoning-parser {self.parser_prefix}{reasoning_family(self._files)}"

    async def trial(self, start: Start) -> list[Output]:
        """Run a request of our own. Raises Refusal."""
        stops = stop_ids(start.request.sampling, self._files.eos_ids)
        outputs = [output async for output in self.generate(start, stops)]
        if outputs and outputs[-1].invalid:
            raise Refusal(outputs[-1].error)
        if not outputs or outputs[-1].error:
            raise ErrorAnswer(500, outputs[-1].error if outputs else "")
        return outputs

    async def why_refused(self, constraint: Constraint) -> str | None:
        # After `</think>`, every reasoning parser lets the constraint bind at once.
        ids = [self._files.added_tokens.get("</think>", 0)]
        try:
            await self.trial(own_request(ids, ONE_TOKEN, constraint=constraint))
        except Refusal as refusal:
            return str(refusal)
        return None

    async def enforces_budgets(self) -> bool:
        """Whether a budget of nothing makes it close the reasoning at once."""
        think_id, end_id = (self._files.added_tokens[mark] for mark in ("<think>", "</think>"))
        with suppress(Refusal):
            outputs = await self.trial(own_request([think_id], ONE_TOKEN, reasoning=Reasoning(end_id, 0)))
            return [token for output in outputs for token in output.ids] == [end_id]
        return False

    async def _new_client(self) -> EngineClient:
        return EngineClient(self._url, self._settings.engine_api_key)

    def _close(self) -> None:
        async def end_requests() -> None:
            tasks = asyncio.all_tasks() - {asyncio.current_task()}
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            await self._client.close()

        self._runner.run(end_requests())
        self._runner.close()

    async def _attach(self) -> None:
        announced = None
        while problem := await self._try_attaching():
            if problem != announced:
                announce(f"waiting for {self.name} at {self._url}: {problem}")
                announced = problem
            await asyncio.sleep(POLL_S)

    async def _try_attaching(self) -> str | None:
        """Return what waiting may mend, and raise what it cannot."""
        where = f"--engine-url {self._url}"
        wrong_server = f"check that it is {self.name}'s own port, and not a router's or another engine's"
        try:
            await self._client.read(self.health_path)
            await self._check_vocabulary()
            info, lacks = await self.describe()
        except Unreachable as error:
            return str(error)
        except ErrorAnswer as error:
            if error.status >= 500:
                return f"it answers with status {error.status}"
            if error.status in (401, 403):
                raise StartupError(
                    f"{where} wants its key; give the right one with --engine-api-key"
                ) from error
            raise StartupError(f"{where} answers with status {error.status}; {wrong_server}") from error
        except Refusal as error:
            raise StartupError(f"{where} refuses a plain request: {error}") from error
        except (ValueError, LookupError, TypeError) as error:
            problem = one_line(repr(error))
            raise StartupError(f"{where} does not answer as expected ({problem}); {wrong_server}") from error

        length = self._settings.context_length or info.context_length
        if length > info.context_length:
            raise StartupError(f"--context-length {length} is more than the {info.context_length} of {where}")
        self.info = replace(
            info, context_length=length, max_prompt_tokens=min(info.max_prompt_tokens, length - 1)
        )
        announce(
            f"attached to {self.name} {info.details['version']} at {self._url}",
            *version_warnings(self.name, info.details["version"]),
            *(f"this {self.name} server lacks {what}; launch it with {remedy}" for what, remedy in lacks),
            *ignored(self._settings, dict.fromkeys(LAUNCH_SETTINGS, "the server's own launch decides")),
        )
        return None

    async def _check_vocabulary(self) -> None:
        """Only ids cross, so another model would answer with nonsense, or crash on an id that it lacks."""
        tokens = [(text, token) for text, token in self._files.added_tokens.items() if text.startswith("<")]
        sample = dict(tokens[:: len(tokens) // COMPARED_TOKENS + 1] + tokens[-1:])
        if not sample:
            return
        answer = await self._client.json(
            "/tokenize", {"prompt": "".join(sample), "add_special_tokens": False}
        )
        if not set(sample.values()) <= set(answer["tokens"]):
            raise StartupError(
                f"{self.name} at {self._url} has another vocabulary than --model {self._settings.model}; "
                "name the model that it serves"
            )

    async def _why_unready(self) -> str | None:
        try:
            await self._client.read(self.health_path)
        except Unreachable as error:
            return str(error)
        except ErrorAnswer as error:
            return f"{self.health_path} answers with status {error.status}"
        return None
