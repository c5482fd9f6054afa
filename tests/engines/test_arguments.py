import json
from argparse import ArgumentParser

import pytest

from scheduler_bridge.engines.embedded.arguments import Argument, additions, starting, stated_options
from scheduler_bridge.engines.sglang import launch as sglang
from scheduler_bridge.engines.vllm import launch as vllm
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.settings import SchedulerSettings

THINKING = ["<think>", "</think>"]
DSML = [*THINKING, "｜DSML｜"]


@pytest.fixture
def files(tmp_path):
    def write(markers=(), model_type="llama"):
        added = [{"content": marker, "id": at} for at, marker in enumerate(markers)]
        (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return ModelFiles(tmp_path)

    return write


def settings(engine="sglang", **fields):
    return SchedulerSettings(model="org/model", engine=engine, **fields)


def sglang_line(files, stated=None, **fields):
    stated = stated or {}
    return " ".join(additions(sglang.arguments(settings(**fields), files, stated), stated))


def vllm_line(files, stated=None, on_cpu=False, **fields):
    wanted = vllm.arguments(settings("vllm", **fields), files, on_cpu=on_cpu)
    return " ".join(additions(wanted, stated or {}))


def parser():
    parser = ArgumentParser(prog="Engine")
    parser.add_argument("--model-path", required=True)
    parser.add_argument("--max-context", "--context-bucket", type=int)
    parser.add_argument("--policy", default="fcfs")
    return parser


@pytest.mark.parametrize("words", ["--max-context 8", "--max-context=8", "--context-bucket 8", "--max-c 8"])
def test_an_option_is_seen_under_any_spelling(words):
    assert stated_options(parser(), words.split()) == {"max_context": 8}


def test_stating_the_engines_default_still_conflicts():
    stated = stated_options(parser(), ["--policy", "fcfs"])
    with pytest.raises(
        StartupError, match="--policy fcfs after `--` conflicts with --policy priority; drop it"
    ):
        additions([Argument("--policy", "priority", "needed", "drop it")], stated)


def test_an_unknown_argument_is_one_line_that_names_it():
    with pytest.raises(StartupError, match=r"^Engine refuses .*--nonsense$"):
        stated_options(parser(), ["--nonsense"])


def test_a_launch_that_the_engine_refuses_is_one_short_line():
    with pytest.raises(StartupError, match="vLLM did not start: too many") as raised, starting("vLLM"):
        raise AssertionError("too\nmany" + "!" * 10_000)
    assert len(str(raised.value)) < 400


def test_forebays_flags_reach_both_engines(files):
    fields = {
        "revision": "r2",
        "dtype": "bfloat16",
        "context_length": 4096,
        "max_running_requests": 7,
        "chunked_prefill_size": 512,
    }
    assert sglang_line(files(), **fields).startswith(
        "--model-path org/model --revision r2 --dtype bfloat16 --context-length 4096 "
        "--max-running-requests 7 --chunked-prefill-size 512 "
    )
    assert vllm_line(files(), **fields) == (
        "--model org/model --revision r2 --dtype bfloat16 --max-model-len 4096 "
        "--max-num-seqs 7 --max-num-batched-tokens 512 --scheduling-policy priority"
    )


def test_a_flag_given_twice_must_agree(files):
    assert "--max-model-len" not in vllm_line(files(), {"max_model_len": 64}, context_length=64)
    with pytest.raises(StartupError, match=r"--max-model-len 32 .* 64; set Forebay's --context-length"):
        vllm_line(files(), {"max_model_len": 32}, context_length=64)


@pytest.mark.parametrize("line", [sglang_line, vllm_line])
def test_the_engines_tokenizer_cannot_be_skipped(files, line):
    assert "--skip-tokenizer-init" not in line(files())
    with pytest.raises(StartupError, match="--skip-tokenizer-init after `--` conflicts with Forebay"):
        line(files(), {"skip_tokenizer_init": True})


def test_auto_dtype_is_float32_on_a_cpu_only(files):
    assert "--dtype float32" in sglang_line(files(), {"device": "cpu"})
    assert "--dtype float32" in vllm_line(files(), on_cpu=True)
    assert "--dtype" not in sglang_line(files()) + vllm_line(files())
    assert "--dtype" not in vllm_line(files(), {"dtype": "bfloat16"}, on_cpu=True)


def test_the_graph_cap_comes_with_a_backend_that_honours_it(files):
    line = sglang_line(files(), cuda_graph_prefill_max_context=2048)
    assert "--cuda-graph-prefill-max-context 2048" in line
    assert "--cuda-graph-backend-prefill breakable" in line
    assert "--cuda-graph-backend-prefill disabled" in sglang_line(files(), cuda_graph_max_bs_prefill=0)


@pytest.mark.parametrize(
    "stated", [{"cuda_graph_backend_prefill": "full"}, {"disable_cuda_graph": True}, {"device": "cpu"}]
)
def test_the_users_choice_of_graphs_is_not_overruled(files, stated):
    assert "backend-prefill" not in sglang_line(files(), stated, cuda_graph_prefill_max_context=2048)


@pytest.mark.parametrize(
    ("prefill", "cap"),
    [
        ({"backend": "breakable", "max_context_size": 2048}, 2048),
        ({"backend": "breakable", "max_context_size": 2048, "max_seq_len": 1024}, 1024),
        ({"backend": "full", "max_context_size": None}, 8192),
        ({"backend": "disabled", "max_context_size": 2048}, None),
    ],
)
def test_the_cap_in_effect_is_the_running_engines(prefill, cap):
    state = {"device": "cuda", "cuda_graph_config": {"prefill": prefill}}
    assert sglang.graph_max_context(state, 8192) == cap


def test_an_ignored_flag_is_announced():
    capped = {"cuda_graph_prefill_max_context": 2048}
    for notices in (sglang.notices(settings(**capped), None), vllm.notices(settings("vllm", **capped))):
        assert len(notices) == 1
        assert "ignores --cuda-graph-prefill-max-context" in notices[0]
    assert sglang.notices(settings(**capped), 2304) == [
        "SGLang prefills through graphs up to a context of 2,304"
    ]
    assert sglang.notices(settings(), None) == vllm.notices(settings("vllm")) == []


@pytest.mark.parametrize(
    ("markers", "model_type", "family"),
    [
        (DSML, "deepseek_v4", "v4"),
        (DSML, "deepseek_v32", "v4"),
        (DSML, "deepseek_v41", "v41"),
        (THINKING, "qwen3", "r1"),
    ],
)
def test_the_reasoning_parser_follows_the_models_files(files, markers, model_type, family):
    model = files(markers, model_type)
    assert f"--reasoning-parser deepseek-{family}" in sglang_line(model)
    assert ("--enable-strict-thinking" in sglang_line(model)) == (markers == DSML)
    assert vllm_line(model).endswith(f"--reasoning-parser deepseek_{family}")
    assert "--reasoning-parser" not in vllm_line(model, {"reasoning_parser": "qwen3"})


def test_a_model_that_does_not_reason_gets_no_parser(files):
    assert "reasoning" not in sglang_line(files()) + vllm_line(files())
