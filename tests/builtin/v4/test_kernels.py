"""The Triton kernels, on a GPU or else in Triton's interpreter."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from scheduler_bridge.engines.builtin.v4 import ops
from tests.builtin.harness import DEVICE
from tests.builtin.v4.rig import Rig, oracle_logits

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
RUNNABLE = INTERPRETED or DEVICE == "cuda"
in_triton = pytest.mark.skipif(not RUNNABLE, reason="runs in the interpreter's own process")


@pytest.fixture
def kernels():
    return pytest.importorskip("scheduler_bridge.engines.builtin.v4.kernels")


@pytest.mark.skipif(RUNNABLE or not find_spec("triton"), reason="needs Triton, and no GPU")
def test_the_kernels_pass_in_the_interpreter():
    # Triton chooses its mode when it is first imported, which torch may have done already.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "gpu", __file__]
    result = subprocess.run(
        command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True
    )
    assert result.returncode == 0 and "2 passed" in result.stdout, result.stdout


@pytest.mark.gpu
@in_triton
def test_top_k_is_exact_and_the_earliest_wins_a_tie(kernels):
    torch.manual_seed(0)
    k, width = 512, 5056 if INTERPRETED else 262144
    counts = [0, 1, k - 1, k, k + 1, 4095, 4096, 4097, width]
    visible = torch.tensor(counts, dtype=torch.int32, device=DEVICE)
    noise = torch.randn(len(counts), width, device=DEVICE)
    for logits in (noise, -noise.abs(), noise.round() + 0.5, torch.ones_like(noise)):
        for pick in (kernels.pick, ops.pick):
            picks = visible.new_full((len(counts), k), -7)
            pick(logits, visible, picks)
            for row, count in enumerate(counts):
                best = sorted(logits[row, :count].sort(descending=True, stable=True).indices[:k].tolist())
                assert picks[row].tolist() == best + [-1] * (k - len(best))


@pytest.mark.gpu
@in_triton
def test_a_padded_mixed_step_after_a_long_prefix_matches_transformers(v4, kernels):
    # The interpreter is slow, so PyTorch computes the prefix.
    backend = SimpleNamespace(**vars(ops))
    rig = Rig(v4, oracle_logits(v4), backend, buckets=(12,), cap=4096)
    rig.feed([0, 252])
    vars(backend).update(score=kernels.score, pick=kernels.pick, attend=kernels.attend)
    rig.check((0, 0, 252, 258), (1, 2, 0, 5))
    assert rig.modes[-1] == "graph"
