"""Runs in an engine's environment, and gives config files to as much of its code as needs no GPU.

    python -m tests.conformance.read_launches CONFIG...

The last line that it prints is JSON: for each file and kind of GPU, the engine's objection or null.
"""

import json
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

from msgspec.structs import replace

from gateway.settings.fields import StandaloneSchedulerSettings
from gateway.settings.loading import load_settings
from loadtest.v4_folder import v4_folder
from scheduler_bridge.model_files import fetch

CAPABILITIES = {"hopper": 90, "blackwell": 100}
GPU_MEMORY_MIB = 140 * 1024
# What SGLang reads of config.json before it loads weights. These stand in for the real checkpoints' values.
SHAPES = {
    "sliding_window": 128,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "index_head_dim": 128,
    "index_topk": 512,
    "num_hidden_layers": 4,
    "compress_ratios": [0, 0, 4, 128],
    "dspark_block_size": 5,
    "dspark_target_layer_ids": [1, 2, 3],
    "dspark_markov_rank": 256,
    "dspark_noise_token_id": 2,
}


def resolve_in_sglang(settings, files, capability):
    """Most of SGLang's checks of a launch come after its parser, and depend on the GPU."""
    from sglang.srt.runtime_context import override_platform

    from scheduler_bridge.engines.sglang.engine import server_args

    is_blackwell = capability == 100
    with (
        override_platform(
            is_cuda=True,
            is_sm90=not is_blackwell,
            is_hopper_with_cuda_12_3=not is_blackwell,
            is_sm100=is_blackwell,
            is_sm100_or_sm110=is_blackwell,
            is_blackwell=is_blackwell,
            has_flashinfer=True,
            device_sm=capability,
            device_capability=divmod(capability, 10),
        ),
        patch("sglang.srt.arg_groups.memory_hook.get_device_memory_capacity", return_value=GPU_MEMORY_MIB),
    ):
        args, _ = server_args(
            replace(settings, engine_args=(*settings.engine_args, "--device", "cuda")), files
        )
        args.resolve_once()


def parse_in_vllm(settings, files, _capability):
    from scheduler_bridge.engines.vllm.engine import engine_args

    engine_args(settings, files)


def objection(read):
    try:
        read()
    except Exception as error:
        return repr(error)
    return None


def objections(config):
    settings = load_settings(StandaloneSchedulerSettings, {"config": config})
    read = {"sglang": resolve_in_sglang, "vllm": parse_in_vllm}[settings.engine]
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(v4_folder("v41" if "V4.1" in settings.model else "v4"), folder, dirs_exist_ok=True)
        path = Path(folder, "config.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | SHAPES))
        read = partial(read, replace(settings, model=folder), fetch(folder))
        return {gpu: objection(partial(read, capability)) for gpu, capability in CAPABILITIES.items()}


if __name__ == "__main__":
    print(json.dumps({config: objections(config) for config in sys.argv[1:]}))
