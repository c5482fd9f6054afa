"""Measure V4's prefill graphs on a GPU, at V4-Flash's widths with seeded weights.

    python -m loadtest.prefill

It needs 50 GiB of GPU memory and 8 GiB of temporary disk, and fails if a target is missed.
"""

import gc
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch

from loadtest.prefill.first_token import PREFIX_TOKENS, first_token_ms
from loadtest.prefill.seeded import FLASH, save_checkpoint, seeded_v4
from loadtest.prefill.steps import CONTEXT, LONG_STEP_TOKENS, MODEL_CONTEXT, STEP_TOKENS, StepBench
from scheduler_bridge.engines.builtin.v4 import MAX_SLOTS


def show(label: str, figures: Mapping[str, float]) -> None:
    print(
        f"{label:<46}" + "".join(f"{name:>10} {value:>8,.1f}" for name, value in figures.items()), flush=True
    )


@torch.inference_mode()
def main() -> int:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA device")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    source = seeded_v4(FLASH, "cuda", torch.bfloat16)
    bench = StepBench(source, MAX_SLOTS)
    show("capture MiB", memory := bench.capture_mib())
    steps = {}
    for tokens in sorted(STEP_TOKENS, reverse=True):
        steps[tokens] = bench.step_ms(tokens, CONTEXT)
        show(f"ms for {tokens:,} tokens, context {CONTEXT:,}", steps[tokens])
    show(
        f"ms for {LONG_STEP_TOKENS:,} tokens, context {MODEL_CONTEXT:,}",
        bench.step_ms(LONG_STEP_TOKENS, MODEL_CONTEXT),
    )
    print(f"logits differ from the eager step's by at most {max(bench.errors):.2%}")

    with tempfile.TemporaryDirectory() as scratch:
        folder, vocab_size = save_checkpoint(source, Path(scratch)), source.config.vocab_size
        del bench, source
        gc.collect()
        torch.cuda.empty_cache()
        first = first_token_ms(folder, vocab_size)
    for new, figures in first.items():
        show(f"ms to first token, {PREFIX_TOKENS:,} + {new:,} tokens", figures)

    saved = {mode: 1 - memory[mode] / memory["uncapped"] for mode in ("capped", "tiled")}
    slower = max(each["tiled"] / each["capped"] for each in steps.values()) - 1
    faster = steps[128]["eager"] / steps[128]["tiled"]
    sooner = 1 - first[512]["graph"] / first[512]["eager"]
    targets = {
        f"the cap saves {saved['capped']:.1%} of capture memory (at least 55%)": saved["capped"] >= 0.55,
        f"tiling saves {saved['tiled']:.1%} of capture memory (at least 68%)": saved["tiled"] >= 0.68,
        f"tiled takes {slower:.1%} longer than capped, at worst (at most 3%)": slower <= 0.03,
        f"a 128-token graph is {faster:.2f} times as fast as eager (at least 5)": faster >= 5,
        f"with 512 new tokens the first comes {sooner:.1%} sooner (at least 23%)": sooner >= 0.23,
    }
    for claim, met in targets.items():
        print(f"{'met' if met else 'MISSED':<7}{claim}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
