"""Logits against transformers' `DeepseekV4ForCausalLM`, in float32. A GPU also runs them in Triton."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map

from scheduler_bridge.engines.builtin.model import Graphs
from scheduler_bridge.engines.builtin.v4 import choose_backend, ops
from scheduler_bridge.engines.builtin.v4.runner import bucket_sizes, pick_bucket
from tests.builtin.harness import needs_gpu
from tests.builtin.v4.rig import LENGTH, Rig, oracle_logits

SYNCING = ("_local_scalar_dense", "nonzero", "masked_select", "unique", "bincount")


@pytest.fixture(scope="module")
def expected(v4):
    return oracle_logits(v4)


@pytest.fixture(
    params=[
        pytest.param((triton, tiled), id=f"{backend}-{indexer}", marks=[pytest.mark.gpu, needs_gpu] * triton)
        for triton, backend in enumerate(["torch", "triton"])
        for tiled, indexer in enumerate(["padded", "tiled"])
    ]
)
def new_rig(request, v4, expected):
    triton, tiled = request.param
    backend = choose_backend(v4.config, v4.device) if triton else ops
    assert (backend is not ops) == triton
    return partial(Rig, v4, expected, backend, tiled)


@pytest.mark.parametrize("cuts", [[0, LENGTH], [0, 3, 4, 9, 127, 129, 390, LENGTH]])
def test_eager_chunks_match(new_rig, cuts):
    rig = new_rig(buckets=())
    rig.feed(cuts)
    assert set(rig.modes) == {"eager"}


def test_chunks_padded_to_buckets_match(new_rig):
    rig = new_rig()
    rig.feed([0, 3, 4, 9, 127, 383, 390, LENGTH])
    assert rig.modes == ["graph"] * 7


@pytest.mark.parametrize("buckets", [(), (8, 256)])
def test_decode_steps_match_across_every_group_boundary(new_rig, buckets):
    new_rig(buckets=buckets).feed([*range(10), *range(126, 133), *range(254, 259)])


def test_mixed_batches_match_and_a_slot_needs_no_clearing(new_rig):
    rig = new_rig()
    rig.check((0, 2, 0, 127), (1, 0, 0, 3), (2, 1, 0, 126))
    rig.check((2, 1, 126, 129), (0, 2, 127, 128), (1, 0, 3, 4))
    rig.check((1, 0, 4, 200), (0, 2, 128, 129), (1, 1, 0, 50))


def test_every_slot_may_complete_a_group_in_one_small_step(new_rig):
    rig = new_rig()
    rig.check(*((n, n, 0, 127) for n in range(3)))
    rig.check(*((n, n, 127, 128) for n in range(3)))
    rig.check(*((n, n, 128, 130) for n in range(3)))


def test_a_step_past_the_cap_or_the_largest_bucket_runs_eagerly_and_matches(new_rig):
    rig = new_rig(cap=256)
    rig.feed([0, 200, 256, 257, LENGTH])
    assert rig.modes == ["graph", "graph", "eager", "eager"]
    rig = new_rig()
    rig.feed([0, 257, LENGTH])
    assert rig.modes == ["eager", "graph"]


@pytest.mark.parametrize(("cuts", "position"), [([0, 129], 128), ([0, 384], 256), ([0, 250, 300], 256)])
def test_a_reused_prefix_matches_and_leaves_its_source_intact(new_rig, cuts, position):
    rig = new_rig()
    rig.feed(cuts)
    rig.fork(position)
    rig.check((0, 1, position, LENGTH), (0, 0, cuts[-1], cuts[-1] + 5))


class Trace(TorchDispatchMode):
    """Records what a graph would freeze: every operation, its shapes and its host arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def record(self, name, *arguments):
        self.calls.append(
            f"{name}{tree_map(lambda a: tuple(a.shape) if torch.is_tensor(a) else a, arguments)}"
        )

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.record(func, args, kwargs)
        return func(*args, **(kwargs or {}))

    def kernel(self, function):
        """On a GPU each of `ops` is one launch, which reads its lengths on the device."""

        def launch(*arguments):
            self.record(function.__name__, arguments)
            with _disable_current_modes():
                return function(*arguments)

        return launch


@pytest.mark.parametrize("tiled", [False, True])
def test_a_static_step_is_one_program_for_any_batch_and_never_waits_for_the_device(v4, expected, tiled):
    trace = Trace()
    backend = SimpleNamespace(
        **{each.__name__: trace.kernel(each) for each in (ops.score, ops.pick, ops.attend)}
    )
    rig, programs = Rig(v4, expected, backend, tiled), []
    for spans in ([(0, 0, 0, 64)], [(0, 0, 64, 73), (1, 2, 0, 5)]):
        trace.calls = []
        with trace:
            rig.logits(*spans)
        last = max(at for at, call in enumerate(trace.calls) if "copy_" in call)  # then padding is trimmed
        programs.append(trace.calls[: last + 1])
    assert len(programs[0]) > 1000 and programs[0] == programs[1]
    assert not [call for call in programs[0] if any(name in call for name in SYNCING)]


@pytest.mark.parametrize(
    ("tiled", "cap", "shape"), [(False, 512, (64, 128)), (False, 1024, (64, 256)), (True, 1024, (24, 256))]
)
def test_indexer_logits_are_sized_by_the_cap_or_by_the_scratch(v4, expected, tiled, cap, shape):
    shapes = []

    def score(q, weights, past, logits):
        shapes.append(logits.shape)
        ops.score(q, weights, past, logits)

    Rig(v4, expected, SimpleNamespace(score=score, pick=ops.pick, attend=ops.attend), tiled, cap=cap).feed(
        [0, 20]
    )
    assert max(shapes) == shape


def test_the_smallest_bucket_that_fits_is_chosen_up_to_the_cap():
    graphs = Graphs(bucket_sizes(1000), max_context=4096, memory_bytes=0)
    assert graphs.buckets == (16, 32, 64, 128, 256, 384, 512, 768, 1000)
    steps = [(1, 1), (16, 4096), (17, 4096), (1000, 1000), (1001, 1001), (1, 4097)]
    assert [pick_bucket(*step, graphs) for step in steps] == [16, 16, 32, 1000, None, None]
    assert (bucket_sizes(0), bucket_sizes(5)) == ((), (5,))
