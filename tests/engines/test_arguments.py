import json
from argparse import ArgumentParser

import pytest

from scheduler_bridge.engines.embedded.arguments import (
    Argument,
    additions,
    engine_words,
    slots,
    starting,
    stated_options,
)
from scheduler_bridge.engines.embedded.versions import version_warnings
from scheduler_bridge.engines.sglang import launch as sglang
from scheduler_bridge.engines.sglang.state import graph_max_context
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
    wanted = vllm.arguments(settings("vllm", **fields), files, stated or {}, on_cpu=on_cpu)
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
        "--chunked-prefill-size 512 "
    )
    assert "--max-running-requests 7" in sglang_line(files(), **fields)
    assert vllm_line(files(), **fields) == (
        "--model org/model --revision r2 --dtype bfloat16 --max-model-len 4096 "
        "--max-num-batched-tokens 512 --max-num-seqs 7 --scheduling-policy priority"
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


def test_v4s_graph_cap_comes_with_a_backend_that_honours_it(files):
    line = sglang_line(files(DSML, "deepseek_v4"), cuda_graph_prefill_max_context=2048)
    assert "--cuda-graph-prefill-max-context 2048" in line
    assert "--cuda-graph-backend-prefill breakable" in line
    assert "--cuda-graph-backend-prefill disabled" in sglang_line(files(), cuda_graph_max_bs_prefill=0)


def test_sglangs_own_rules_decide_about_graphs_without_a_cap_and_for_other_models(files):
    assert "breakable" not in sglang_line(files(DSML, "deepseek_v4"), cuda_graph_max_bs_prefill=4096)
    assert "breakable" not in sglang_line(files(), cuda_graph_prefill_max_context=2048)


@pytest.mark.parametrize(
    "stated",
    [
        {"cuda_graph_backend_prefill": "full"},
        {"disable_prefill_cuda_graph": True},
        {"device": "cpu"},
        {"enable_two_batch_overlap": True},
        {"pp_size": 2},
        {"moe_a2a_backend": "mori"},
    ],
)
def test_a_cap_does_not_force_graphs_on_a_launch_that_cannot_have_them(files, stated):
    v4 = files(DSML, "deepseek_v4")
    assert "backend-prefill" not in sglang_line(v4, stated, cuda_graph_prefill_max_context=2048)


def test_the_users_own_uncapped_graphs_for_v4_get_a_warning(files):
    v4, stated = files(DSML, "deepseek_v4"), {"cuda_graph_backend_prefill": "breakable"}
    [warning] = sglang.launch_notices(settings(), v4, stated)
    assert "out of memory" in warning
    assert not sglang.launch_notices(settings(), v4, stated | {"cuda_graph_prefill_max_context": 2048})


@pytest.mark.parametrize(
    "line",
    [
        "--model org/model --tp 2",
        "org/model --tp 2",
        "serve org/model --tp 2",
        "vllm serve org/model --tp 2",
        "/opt/bin/sglang serve --model org/model --tp 2",
        "python3 -m sglang.launch_server --model org/model --tp 2",
        "/usr/bin/python3.12 -m vllm.entrypoints.openai.api_server --model org/model --tp 2",
    ],
)
def test_a_whole_launch_line_can_be_pasted(line):
    words = engine_words(settings(engine_args=tuple(line.split())), "--model")
    assert words == ["--model", "org/model", "--tp", "2"]


def test_a_pasted_variable_is_named_without_its_value():
    with pytest.raises(StartupError, match=r"^HF_TOKEN=\.\.\. after `--` is a variable"):
        engine_words(settings(engine_args=("HF_TOKEN=secret", "vllm", "serve")), "--model")


def test_a_pasted_model_folder_may_be_spelled_another_way(files, tmp_path):
    ours = SchedulerSettings(model=str(tmp_path), engine="vllm")
    stated = {"model": f"{tmp_path}/../{tmp_path.name}/"}
    assert "--model" not in additions(vllm.arguments(ours, files(), stated, on_cpu=False), stated)


def test_the_users_own_limit_on_requests_outranks_the_default(files):
    assert "--max-running-requests" not in sglang_line(files(), {"max_running_requests": 16})
    assert "--max-num-seqs" not in vllm_line(files(), {"max_num_seqs": 16})
    assert [slots(settings(), total, is_stated=True) for total in (16, 1024)] == [16, 1024]
    assert slots(settings(max_running_requests=64), 1024, is_stated=True) == 64
    assert slots(settings(), 258, is_stated=False) == 256


def test_the_limit_on_requests_is_shared_out_among_ranks(files):
    assert "--max-num-seqs 86 " in vllm_line(files(), {"data_parallel_size": 3})
    assert "--max-running-requests 128 " in sglang_line(files(), {"dp_size": 2})
    assert "--max-running-requests 256 " in sglang_line(files(), {"attn_dp_size": 2})  # it divides by itself


def test_priorities_give_way_to_the_users_policy_and_to_v41s_shortcut(files):
    assert "--enable-priority-scheduling" in sglang_line(files())
    assert "priority" not in sglang_line(files(), {"schedule_policy": "dfs-weight"})
    assert "priority" not in vllm_line(files(), {"scheduling_policy": "fcfs"})
    assert "priority" not in vllm_line(files(DSML, "deepseek_v41"))


def test_pasted_tokenizer_workers_are_replaced_with_a_notice(files, capsys):
    assert "--tokenizer-worker-num 1" in sglang_line(files(), {"tokenizer_worker_num": 8})
    assert "--tokenizer-worker-num 8 after `--` is replaced by 1" in capsys.readouterr().err


def test_flags_of_the_engines_http_server_get_a_notice_that_shows_no_key(files):
    stated = {"host": "0.0.0.0", "port": 1, "api_key": "secret", "tool_call_parser": "x", "tp_size": 2}
    notices = sglang.launch_notices(settings(), files(), stated)
    assert [notice.split()[0] for notice in notices] == [
        "--host",
        "--port",
        "--api-key",
        "--tool-call-parser",
    ]
    assert "give Forebay's --api-key" in notices[2]
    assert "secret" not in "".join(notices)


def test_the_default_stall_timeout_gives_way_to_the_engines_own():
    assert [settings().stall_timeout_beside(theirs) for theirs in (None, 60, 1800)] == [300, 300, 1800]
    assert settings(stall_timeout_s=20).stall_timeout_beside(1800) == 20


def test_only_an_untested_version_gets_a_warning():
    assert version_warnings("vLLM", "0.32.0+cpu") == version_warnings("SGLang", "1.0.1") == []
    assert "vLLM 0.35.0 is untested" in version_warnings("vLLM", "0.35.0")[0]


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
    assert graph_max_context(state, 8192) == cap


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
