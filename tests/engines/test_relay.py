"""The relay that SGLang and vLLM share, against a small fake backend."""

import asyncio
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from loadtest.servers import wait_until
from scheduler_bridge.engines.embedded import relay
from scheduler_bridge.engines.embedded.outputs import Refusal
from scheduler_bridge.engines.embedded.warm_up import own_request, warm_up
from scheduler_bridge.engines.interface import Cancel, Channel, Flush, Stop
from scheduler_bridge.engines.vllm.steps import StepCounter
from scheduler_bridge.errors import EngineDied, StartupError
from scheduler_bridge.protocol import EngineInfo, EngineStats, Output, Sampling

EOS = 2
HANG = object()
PATIENCE_S = 30


class FakeBackend:
    """Answers every request by playing `script`: fields of an output, an exception to raise, or HANG."""

    def __init__(self, *script):
        self.script, self.started, self.closed = script, [], []
        self.death = None
        self.steps = Counter()
        self.statistics = EngineStats(preemptions=3)  # or an exception, or HANG
        self.reports = 0

    async def generate(self, start, stops):
        self.started.append(start)
        try:
            for step in self.script:
                yield Output(start.request.id, **await play(step))
        finally:
            self.closed.append(start.request.id)

    async def flush(self):
        return len(self.started) == len(self.closed)

    async def report(self):
        self.reports += 1
        return await play(self.statistics), self.steps

    async def cause_of_death(self):
        return self.death


async def play(step):
    if step is HANG:
        await asyncio.Event().wait()
    if isinstance(step, Exception):
        raise step
    return step


@contextmanager
def serving(backend, stall_timeout_s=PATIENCE_S):
    outputs = SimpleQueue()
    channel = Channel(lambda step: [outputs.put(output) for output in step])

    def submit(**fields):
        channel.put(start := own_request([5, 6], Sampling(8), **fields))
        return start.request.id

    with ThreadPoolExecutor(1) as pool:
        served = relay.Relay(backend, channel, frozenset({EOS}), stall_timeout_s, poll_s=0.01)
        ended = pool.submit(asyncio.run, served.serve())
        try:
            yield SimpleNamespace(
                channel=channel,
                submit=submit,
                ended=ended,
                outputs=outputs,
                next=lambda: outputs.get(timeout=PATIENCE_S),
            )
        finally:
            channel.put(Stop())


def test_outputs_arrive_in_order_with_cached_tokens_once_and_end_at_a_stop_id():
    backend = FakeBackend({"ids": [7], "cached_tokens": 1}, {"ids": [8, EOS, 9], "cached_tokens": 1}, HANG)
    with serving(backend) as rig:
        name = rig.submit()
        assert [rig.next(), rig.next()] == [
            Output(name, [7], cached_tokens=1),
            Output(name, [8, EOS], "stop"),
        ]
        wait_until(lambda: backend.closed == [name])


def test_cached_tokens_that_an_engine_tells_last_still_arrive():
    with serving(FakeBackend({"ids": [7]}, {"finish": "length", "cached_tokens": 1})) as rig:
        rig.submit()
        assert [rig.next().cached_tokens for _ in range(2)] == [None, 1]


def test_a_cancel_aborts_its_own_request_alone_and_a_stop_the_rest():
    backend = FakeBackend({"ids": [7]}, HANG)
    with serving(backend) as rig:
        first, second = rig.submit(), rig.submit()
        rig.next(), rig.next()
        rig.channel.put(Cancel(first))
        rig.channel.put(Cancel("finished long ago"))
        wait_until(lambda: backend.closed == [first])
        rig.channel.put(flush := Flush())
        assert flush.done.result(PATIENCE_S) is False
    assert (rig.ended.result(), backend.closed, rig.outputs.empty()) == (None, [first, second], True)


@pytest.mark.parametrize(
    ("script", "error", "invalid"),
    [
        ([Refusal("min_p: none here")], "min_p: none here", True),
        ([RuntimeError("out of\nmemory")], "out of memory", False),
        ([], "the engine ended the reply without a reason", False),
    ],
)
def test_a_fault_ends_its_request_and_says_whether_a_retry_can_help(script, error, invalid):
    with serving(FakeBackend(*script)) as rig:
        for _ in range(2):
            name = rig.submit()
            assert rig.next() == Output(name, finish="error", error=error, invalid=invalid)


def test_a_death_ends_the_relay_and_leaves_its_requests_to_be_moved():
    class Dying(FakeBackend):
        async def generate(self, start, stops):
            yield Output(start.request.id, [7])
            self.death = "rank 0 has exited"
            raise RuntimeError("the engine is dead")

    with serving(Dying()) as rig:
        rig.submit()
        with pytest.raises(EngineDied, match="rank 0 has exited"):
            rig.ended.result(PATIENCE_S)
        assert rig.next().finish is None
        assert rig.outputs.empty()


def test_a_hung_rank_ends_the_relay():
    with serving(FakeBackend(HANG), stall_timeout_s=0.05) as rig:
        rig.submit(rank=1)
        with pytest.raises(EngineDied, match="rank 1 has completed no step"):
            rig.ended.result(PATIENCE_S)


@pytest.mark.parametrize("failure", [AttributeError("num_preempted_reqs"), HANG])
def test_failing_statistics_end_no_engine_and_are_read_again(failure, monkeypatch, caplog):
    monkeypatch.setattr(relay, "REPORT_TIMEOUT_S", 0.01)
    backend = FakeBackend({"ids": [7]}, HANG)
    backend.statistics = failure
    with serving(backend, stall_timeout_s=0.001) as rig:
        name = rig.submit(rank=0)
        assert rig.next().ids == [7]
        reports, last_step_at = backend.reports, rig.channel.last_step_at
        wait_until(lambda: backend.reports > reports + 5)
        assert rig.channel.last_step_at > last_step_at  # so the scheduler does not call it hung either
        rig.channel.put(Cancel(name))
        wait_until(lambda: backend.closed)
        backend.statistics = EngineStats(preemptions=4)
        wait_until(lambda: rig.channel.stats.preemptions == 4)
    assert rig.ended.result() is None
    assert caplog.text.count("reading the engine's statistics failed") == 1


INFO = EngineInfo("fake", context_length=8, max_prompt_tokens=7, vocab_size=5, ranks=2)


async def test_the_warm_up_generates_on_every_rank_within_the_limits_and_freezes_the_collector():
    backend = FakeBackend({"ids": [1], "finish": "length"})
    try:
        await warm_up(backend, INFO)
        assert gc.get_freeze_count()
    finally:
        gc.unfreeze()
    ran = {(start.request.rank, start.request.sampling.temperature) for start in backend.started}
    assert ran == {(0, 0), (0, 1), (1, 0), (1, 1)}
    assert all(
        len(each.ids) + each.request.sampling.max_tokens <= 8 and each.ids.max() < 5
        for each in backend.started
    )


async def test_a_failure_or_a_death_in_the_warm_up_ends_the_start():
    with pytest.raises(StartupError, match="failed its first request: no kernel"):
        await warm_up(FakeBackend({"finish": "error", "error": "no kernel"}), INFO)
    hung = FakeBackend(HANG)
    hung.death = "rank 1 has exited"
    with pytest.raises(StartupError, match="rank 1 has exited"):
        await warm_up(hung, INFO)


def step(tokens=1, mode="FULL", prompt_tokens=0, on_scheduler=None, on_iteration=None):
    """vLLM's two objects of statistics, of any version."""
    graph = SimpleNamespace(num_unpadded_tokens=tokens, runtime_mode=f"CUDAGraphMode.{mode}")
    scheduler = SimpleNamespace(
        kv_cache_usage=0.5, num_running_reqs=1, cudagraph_stats=graph, **on_scheduler or {}
    )
    return scheduler, SimpleNamespace(
        prompt_token_stats=SimpleNamespace(computed=prompt_tokens), **on_iteration or {}
    )


@pytest.mark.parametrize("where", ["on_iteration", "on_scheduler"])
def test_vllms_preemptions_are_counted_where_either_version_has_them(where):
    counter = StepCounter()
    counter.record(*step(**{where: {"num_preempted_reqs": 2}}), rank=1)
    stats = counter.stats(ranks=2, rank_cache_tokens=100)
    assert (stats.preemptions, stats.cache_used_tokens, stats.cache_capacity_tokens) == (2, 50, 200)
    assert counter.steps == {1: 1}


def test_vllms_steps_count_as_prefill_only_if_they_hold_part_of_a_prompt():
    counter = StepCounter()
    counter.most_decode_tokens = 16
    for each in (step(16), step(16, "NONE"), step(8192, "NONE"), step(3, "PIECEWISE", prompt_tokens=8195)):
        counter.record(*each, rank=0)
    stats = counter.stats(1, 100)
    assert (stats.graph_prefill_steps, stats.eager_prefill_steps) == (1, 1)


def test_statistics_that_vllm_has_changed_fail_the_report_and_not_its_output_handler():
    counter = StepCounter()
    counter.record(SimpleNamespace(), None, rank=0)
    with pytest.raises(RuntimeError, match="kv_cache_usage"):
        counter.stats(1, 100)
