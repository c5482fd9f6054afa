"""Command lines, read by the engines' own parsers."""

import json
import os
import subprocess
import tomllib

import pytest

from gateway.settings.fields import GatewaySettings, StandaloneSchedulerSettings
from gateway.settings.loading import load_settings
from loadtest.servers import ROOT, scheduler
from loadtest.v4_folder import v4_folder
from tests.conformance.deployment import EMBEDDED, interpreter

V4_FLASH = ROOT / "config" / "v4-flash"
LAUNCHES = sorted(ROOT.glob("config/v4*-flash/*-*.toml"))
# The launch as its operators give it to SGLang alone.
REPORTED_LAUNCH = """
    --model-path deepseek-ai/DeepSeek-V4-Flash-0731 --trust-remote-code --tp 2
    --moe-runner-backend flashinfer_mxfp4 --speculative-algorithm DSPARK --chunked-prefill-size 16384
    --max-prefill-tokens 16384 --cuda-graph-backend-prefill breakable --cuda-graph-max-bs-prefill 16384
    --cuda-graph-prefill-max-context 262144 --enable-deepseek-v4-fp4-indexer --max-running-requests 256
    --swa-full-tokens-ratio 0.1 --mem-fraction-static 0.75 --reasoning-parser deepseek-v4
    --enable-strict-thinking --enable-hierarchical-cache --hicache-ratio 2
"""
PRINT_DIFFERENCES = """
import json, sys
from sglang.srt.server_args import prepare_server_args
from gateway.settings.loading import load_settings
from gateway.settings.fields import StandaloneSchedulerSettings
from scheduler_bridge.engines.sglang.engine import server_args
from scheduler_bridge.model_files import fetch

config, folder, *reported = sys.argv[1:]
ours, _ = server_args(load_settings(StandaloneSchedulerSettings, {"config": config}), fetch(folder))
theirs = prepare_server_args(reported)
names = [name for name in ours.__struct_fields__ if not name.startswith("_")]
print(json.dumps([name for name in names if getattr(ours, name) != getattr(theirs, name)]))
"""


def printed_json(engine, *arguments):
    """What Python prints last, in the engine's environment."""
    runs_in = interpreter(engine)
    env = os.environ | runs_in["env"] | {"SGLANG_USE_CPU_ENGINE": "0"}
    printed = subprocess.check_output([runs_in["python"], *arguments], env=env, cwd=ROOT, text=True)
    return json.loads(printed.splitlines()[-1])


@pytest.mark.parametrize("launch", [*LAUNCHES, V4_FLASH / "scheduler.toml"], ids=lambda path: path.stem)
def test_a_shipped_gateway_finds_each_scheduler_beside_it_and_runs_no_engine(launch):
    behind = load_settings(StandaloneSchedulerSettings, {"config": launch})
    front = load_settings(GatewaySettings, {"config": launch.with_name("gateway.toml")})
    assert (front.model, front.scheduler) == (behind.model, (behind.bind,))


def test_the_first_releases_file_is_the_blackwell_launch():
    released, named = (
        tomllib.loads((V4_FLASH / name).read_text()) for name in ("scheduler.toml", "sglang-blackwell.toml")
    )
    assert released == named


@pytest.mark.parametrize("engine", EMBEDDED)
def test_the_engine_accepts_each_shipped_launch_on_its_own_gpus(engine):
    launches = [str(path) for path in LAUNCHES if path.name.startswith(engine)]
    objections = printed_json(engine, "-m", "tests.conformance.read_launches", *launches)
    assert len(objections) == 4
    for launch, by_gpu in objections.items():
        assert by_gpu[launch.removesuffix(".toml").rpartition("-")[2]] is None, launch
    if engine == "sglang":  # which shows that its checks of the GPU did run
        assert "requires SM100" in objections[str(V4_FLASH / "sglang-blackwell.toml")]["hopper"]


@pytest.mark.skipif("sglang" not in EMBEDDED, reason="needs SGLang: run scripts/test-engines")
def test_the_production_config_is_the_reported_launch_plus_what_the_bridge_needs():
    arguments = [V4_FLASH / "sglang-blackwell.toml", v4_folder(), *REPORTED_LAUNCH.split()]
    assert set(printed_json("sglang", "-c", PRINT_DIFFERENCES, *arguments)) == {
        "enable_metrics",
        "incremental_streaming_output",
        "enable_priority_scheduling",
        "default_priority_value",
        "batch_notify_size",
    }


@pytest.mark.parametrize("engine", EMBEDDED)
def test_a_conflicting_argument_ends_the_start_with_one_line(engine):
    theirs = {"sglang": "--context-len=32", "vllm": "--max_model_len=32"}[engine]
    flags = ["--model", v4_folder(), "--engine", engine, "--context-length", 64, "--", theirs]
    with scheduler(*flags, wait=False, **interpreter(engine)) as refused:
        assert refused.process.wait(300) == 1
        assert refused.log().splitlines()[-1].endswith("64; set Forebay's --context-length instead")
        assert "Traceback" not in refused.log()
