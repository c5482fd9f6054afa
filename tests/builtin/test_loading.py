import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from loadtest.v4_folder import v4_folder as weightless_v4_folder
from scheduler_bridge.errors import StartupError
from tests.builtin.harness import assert_greedy, load, prompt, running, save, start, tiny_model

MLA = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 16,
    "v_head_dim": 8,
}
MIXED = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8, "rope_theta": 1e4}


def refusal(model, **settings):
    with pytest.raises(StartupError) as caught:
        load(str(model), **settings)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def edited(source, folder, **config):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("qwen3", {"head_dim": 16}),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}),
        ("mistral", {"sliding_window": 20}),
        ("gemma3_text", MIXED),
        ("gpt2", {}),
        ("deepseek_v3", MLA),
    ],
)
def test_other_architectures_equal_transformers(model_type, fields, tmp_path):
    model, prompts = tiny_model(model_type, **fields), [prompt(70), prompt(45, 1), prompt(70) + prompt(5)]
    with running(save(model, tmp_path), chunked_prefill_size=32) as client:
        replies = client.run(*(start(ids) for ids in prompts))
    for ids, reply in zip(prompts, replies, strict=True):
        assert_greedy(model, ids, reply.ids)


@pytest.mark.parametrize(
    ("model_type", "fields", "reason"),
    [
        ("mamba", {}, "Mamba|linear_attention"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv"),
        ("bloom", {}, "BloomForCausalLM"),
        ("gemma2", MIXED, "softcap"),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 512}, "512 or less"),
    ],
)
def test_an_architecture_that_would_be_served_wrongly_is_refused(model_type, fields, reason, tmp_path):
    with pytest.raises(StartupError, match=f"({reason}).*--engine sglang$"):
        load(save(tiny_model(model_type, **fields), tmp_path))


def test_the_rehearsal_finds_tokens_that_meet_outside_attention(llama_folder, monkeypatch):
    mlp = "transformers.models.llama.modeling_llama.LlamaMLP.forward"
    monkeypatch.setattr(mlp, lambda self, x: x.cumsum(1))
    assert "packed and chunked" in refusal(llama_folder)


def test_real_v4_weights_are_refused_before_they_are_read(tmp_path):
    message = refusal(weightless_v4_folder())
    assert "GiB are free" in message and message.endswith("use --engine sglang")
    message = refusal(edited(weightless_v4_folder(), tmp_path, quantization_config={"quant_method": "fp8"}))
    assert "quantized (fp8)" in message and message.endswith("use --engine sglang")


def test_an_unknown_architecture_is_refused(llama_folder, tmp_path):
    assert "'novel'" in refusal(edited(llama_folder, tmp_path, model_type="novel"))


def test_missing_cut_off_and_incomplete_weights_are_refused(llama_folder, tmp_path):
    path, whole = (
        edited(llama_folder, tmp_path) / "model.safetensors",
        Path(llama_folder, "model.safetensors"),
    )
    save_file({name: each for name, each in load_file(whole).items() if name != "model.norm.weight"}, path)
    assert "lacks the weight model.norm.weight" in refusal(tmp_path)
    path.write_bytes(whole.read_bytes()[:5000])
    assert "cannot load the weights" in refusal(tmp_path)
    path.unlink()
    assert "cannot load the weights" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"context_length": 2**21}, "more than the model's 1048576"),
        ({"context_length": 8192}, "more than the cache's 4096 tokens"),
        ({"cache_tokens": 2**44}, "tokens fit in the free memory"),
        ({"cuda_graph_prefill_max_context": 2**21}, "is 2097152; give 1 to the context length, 1048576"),
        ({"cuda_graph_prefill_max_context": 4097}, "is 4097; give 1 to the context length, 4096"),
    ],
)
def test_limits_that_cannot_be_kept_are_refused(v4_folder, settings, expected):
    assert expected in refusal(v4_folder, **settings)


def test_start_up_says_how_many_requests_fit(llama_folder, capsys):
    info = load(llama_folder, context_length=1000, cuda_graph_prefill_max_context=512).info
    printed = capsys.readouterr().err
    assert "holds 4,096 tokens; requests that fit at once: 4 of 1,000 tokens" in printed
    assert "--cuda-graph flags have no effect" in printed
    assert (info.context_length, info.graph_max_context) == (1000, None)


def test_without_a_size_the_cache_follows_free_memory(llama_folder, monkeypatch):
    sizes = []
    for free in (2**20, 2**21):
        monkeypatch.setattr("scheduler_bridge.engines.builtin.memory.free_bytes", lambda _, free=free: free)
        sizes.append(load(llama_folder, cache_tokens=None).info.details["cache_tokens"])
        assert sizes[-1] * 512 < free  # 2 layers of 2 heads of 16 float32s, for keys and values
    assert sizes[1] == pytest.approx(2 * sizes[0], abs=16)
