"""lm-eval runs unchanged, and its loglikelihoods through the gateway are transformers' own."""

import json
import os
import subprocess
from pathlib import Path

import httpx
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.conformance.models import SMALL_MODEL, small_model

LM_EVAL = Path(os.environ["LM_EVAL"])
NEW_TOKENS = 24
# In each, the second choice is right. They share a prefix that is long enough to be cached.
PREFIX = "These are a few plain facts about the world, which every child learns at school sooner or later. "
FACTS = [
    {"text": PREFIX + "The capital of France is", "choices": ["a fish", "Paris"]},
    {"text": PREFIX + "Water freezes into", "choices": ["warm blue smoke", "ice"]},
]


def tasks(questions, facts):
    def data(path):
        return {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": str(path)}}

    [gsm8k] = LM_EVAL.parent.parent.glob("lib/*/site-packages/lm_eval/tasks/gsm8k/gsm8k.yaml")
    return {
        "own_gsm8k": {"include": str(gsm8k), "tag": [], "num_fewshot": 2, **data(questions)},
        "own_choices": {
            "output_type": "multiple_choice",
            "doc_to_text": "text",
            "doc_to_choice": "choices",
            "doc_to_target": 1,
            **data(facts),
        },
        "own_perplexity": {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "{{text}}",
            **data(facts),
        },
    }


@pytest.fixture(scope="module")
def output(small, questions, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lm-eval")
    (facts := folder / "facts.jsonl").write_text("\n".join(map(json.dumps, FACTS)))
    configs = tasks(questions, facts)
    for name, config in configs.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, "test_split": "train", **config}))
    model = f"model={SMALL_MODEL},tokenizer={small_model()},base_url={small.url}/v1/completions"
    command = [LM_EVAL, "--model", "local-completions", "--model_args", model, "--batch_size", "2"]
    command += ["--include_path", folder, "--tasks", ",".join(configs), "--limit", "2"]
    command += [
        "--gen_kwargs",
        f"max_gen_toks={NEW_TOKENS}",
        "--log_samples",
        "--output_path",
        folder / "out",
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache")}
    subprocess.run(command, cwd=folder, env=os.environ | offline, check=True)
    return folder / "out"


def samples(output, task):
    [path] = output.rglob(f"samples_{task}_*.jsonl")
    rows = [json.loads(line) for line in path.read_text().splitlines()]
    # A sample is listed once for each of the task's filters.
    by_question = {row["doc_id"]: row for row in rows}
    assert len(by_question) == 2
    return by_question.values()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(small_model())


@pytest.fixture(scope="module")
def loglikelihood():
    model = AutoModelForCausalLM.from_pretrained(small_model(), dtype=torch.float32)

    @torch.no_grad()
    def of(ids, first):
        logprobs = model(torch.tensor([ids])).logits[0, first - 1 : -1].log_softmax(1)
        return float(logprobs[range(len(logprobs)), ids[first:]].sum())

    return of


def test_a_generation_task_gets_the_models_replies(small, output):
    for row in samples(output, "own_gsm8k"):
        prompt, options = row["arguments"]["gen_args_0"].values()
        body = {"prompt": prompt, "stop": options["until"], "max_tokens": NEW_TOKENS, "temperature": 0}
        [choice] = httpx.post(f"{small.url}/v1/completions", json=body, timeout=300).json()["choices"]
        assert row["resps"] == [[choice["text"]]] and choice["text"].strip()


def test_the_loglikelihood_of_each_choice_is_transformers_own(output, tokenizer, loglikelihood):
    for row in samples(output, "own_choices"):
        text, choices = row["doc"]["text"], row["doc"]["choices"]
        first = len(tokenizer.encode(text))
        expected = [loglikelihood(tokenizer.encode(f"{text} {choice}"), first) for choice in choices]
        assert [float(value) for value, _ in row["filtered_resps"]] == pytest.approx(expected, abs=1e-3)
        assert row["acc"] == 1


def test_the_loglikelihood_of_a_whole_text_is_transformers_own(output, tokenizer, loglikelihood):
    for row in samples(output, "own_perplexity"):
        ids = [tokenizer.bos_token_id, *tokenizer.encode(row["doc"]["text"])]
        assert float(row["filtered_resps"][0]) == pytest.approx(loglikelihood(ids, 1), abs=1e-2)
