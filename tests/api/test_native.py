import json

import msgspec
import pytest

from gateway.api.native.request import GenerateRequest
from tests.api.sse import data_events


@pytest.fixture
def generate(v4_http):
    def post(sampling=None, **fields):
        body = {"text": "One two", "sampling_params": sampling, **fields}
        return v4_http.post("/generate", json=body).raise_for_status().json()

    return post


def test_reply_has_sglangs_shape(generate, v4_reference):
    reply = generate({"max_new_tokens": 5}, rid="mine")
    assert reply["text"] == v4_reference.decode(reply["output_ids"])
    assert reply["meta_info"].pop("e2e_latency") > 0
    assert reply["meta_info"] == {
        "id": "mine",
        "finish_reason": {"type": "length", "length": 5},
        "prompt_tokens": 2,
        "completion_tokens": 5,
        "cached_tokens": 0,
    }


def test_batch_takes_a_list_of_anything(generate):
    replies = generate(
        [{"max_new_tokens": 2}, {"max_new_tokens": 3}],
        text=None,
        input_ids=[[5, 6], [7]],
        rid=["first", "second"],
        return_logprob=[False, True],
        token_ids_logprob=[None, [9, 8]],
    )
    first, second = (reply["meta_info"] for reply in replies)
    assert [(meta["id"], meta["completion_tokens"]) for meta in (first, second)] == [
        ("first", 2),
        ("second", 3),
    ]
    assert "output_token_logprobs" not in first
    assert [[id for _, id, _ in position] for position in second["output_token_ids_logprobs"]] == [[9, 8]] * 3


def test_logprobs_are_triples_with_text_on_request(generate):
    reply = generate(
        return_logprob=True, top_logprobs_num=2, return_text_in_logprobs=True, logprob_start_len=-1
    )
    meta = reply["meta_info"]
    assert [id for _, id, _ in meta["output_token_logprobs"]] == reply["output_ids"]
    assert "".join(text for _, _, text in meta["output_token_logprobs"]) == reply["text"]
    assert {len(position) for position in meta["output_top_logprobs"]} == {2}


@pytest.mark.parametrize("by_id", [False, True])
def test_stop_is_trimmed_unless_no_stop_trim(generate, v4_reference, by_id):
    ids = generate()["output_ids"]
    at = max(ids.index(id) for id in ids if len(v4_reference.decode([id])) > 4)
    before, word = v4_reference.decode(ids[:at]), v4_reference.decode([ids[at]])
    stop = {"stop_token_ids": [ids[at]]} if by_id else {"stop": word}
    trimmed, kept = generate(stop), generate(stop | {"no_stop_trim": True})
    assert (trimmed["text"], kept["text"]) == (before, before + word)
    assert trimmed["meta_info"]["finish_reason"] == {"type": "stop", "matched": ids[at] if by_id else word}
    assert trimmed["output_ids"] == kept["output_ids"] == ids[: at + 1]


def test_stream_chunks_hold_the_whole_reply_so_far(generate, v4_http):
    whole = generate({"max_new_tokens": 3000})
    body = {"text": "One two", "sampling_params": {"max_new_tokens": 3000}, "stream": True}
    response = v4_http.post("/generate", json=body)
    *early, last = data_events(response.iter_lines())
    assert all(
        whole["text"].startswith(chunk["text"]) and not chunk["meta_info"]["finish_reason"] for chunk in early
    )
    assert (last["text"], last["output_ids"]) == (whole["text"], whole["output_ids"])
    assert response.text.endswith("data: [DONE]\n\n")


def test_each_chunk_has_the_logprobs_of_all_its_tokens(generate, v4_http):
    scored = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7]}
    whole = generate({"max_new_tokens": 500}, **scored)["meta_info"]
    body = {"text": "One two", "sampling_params": {"max_new_tokens": 500}, "stream": True, **scored}
    for chunk in data_events(v4_http.post("/generate", json=body).iter_lines()):
        for name in ("output_token_logprobs", "output_top_logprobs", "output_token_ids_logprobs"):
            assert chunk["meta_info"][name] == whole[name][: len(chunk["output_ids"])]
    assert len(chunk["meta_info"]["output_top_logprobs"]) == 500


def generation_requests(**fields):
    prompts = [("text[0]", [5]), ("text[1]", [6])]
    return msgspec.convert(fields, GenerateRequest).generation_requests(
        prompts, batch=True, default_max_tokens=8
    )


def test_schema_that_a_batch_shares_is_read_once():
    first, second = generation_requests(sampling_params={"json_schema": '{"type":"array"}'})
    assert first.constraint is second.constraint
    assert json.loads(first.constraint.spec) == {"type": "array"}
    assert [bool(ask.constraint) for ask in generation_requests(sampling_params=[{}, {"regex": "a+"}])] == [
        False,
        True,
    ]


def test_require_reasoning_starts_the_reply_in_its_reasoning_with_its_budget():
    ask, _ = generation_requests(require_reasoning=True, max_thinking_tokens=3)
    assert (ask.in_reasoning, ask.fields.thinking_budget) == (True, 3)
    assert not generation_requests()[0].in_reasoning


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_flush_cache_forgets_prefixes(generate, v4_http, method):
    prompt = {"text": "A long enough prompt. " * 20}
    generate(**prompt)
    assert generate(**prompt)["meta_info"]["cached_tokens"] > 0
    assert generate(**prompt, cache_salt=method)["meta_info"]["cached_tokens"] == 0
    assert generate(**prompt, extra_key=method)["meta_info"]["cached_tokens"] == 0
    assert v4_http.request(method, "/flush_cache").status_code == 200
    assert generate(**prompt)["meta_info"]["cached_tokens"] == 0


@pytest.mark.parametrize("prompt", ["héllo 🙂", ["one", "two 東京"]])
def test_tokenize_and_detokenize_round_trip(v4_http, v4_reference, prompt):
    tokens = v4_http.post("/tokenize", json={"prompt": prompt}).json()["tokens"]
    if isinstance(prompt, str):
        assert tokens == v4_reference.encode(prompt).ids
    assert v4_http.post("/detokenize", json={"tokens": tokens}).json() == {"text": prompt}


def test_info_routes_describe_the_deployment_under_both_names(v4_http):
    info = v4_http.get("/get_server_info").json()
    assert (info["engine"], info["dialect"], info["context_length"]) == ("sim", "v4", 1_048_576)
    assert [scheduler["state"] for scheduler in info["schedulers"]] == ["ready"]
    assert v4_http.get("/model_info").json() == v4_http.get("/get_model_info").json()
    assert v4_http.get("/model_info").json()["architectures"] == ["DeepseekV4ForCausalLM"]


def test_body_with_a_byte_order_mark_and_crlf_is_the_same_request(generate, v4_http):
    saved = json.dumps({"text": "One two"}, indent=2).replace("\n", "\r\n").encode("utf-8-sig")
    assert v4_http.post("/generate", content=saved).json()["text"] == generate()["text"]
