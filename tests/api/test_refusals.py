"""Every request that could harm an engine is refused with a short message that names the field."""

import json

import pytest

CHAT, COMPLETIONS, GENERATE = "/v1/chat/completions", "/v1/completions", "/generate"
BASE = {
    CHAT: {"messages": [{"role": "user", "content": "Hi"}]},
    COMPLETIONS: {"prompt": "Hi"},
    GENERATE: {"text": "Hi"},
}
VOCAB = 129_280


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


BAD_SAMPLING = [
    ({"max_tokens": -1}, "max_tokens"),
    ({"min_tokens": 9, "max_tokens": 8}, "min_tokens"),
    ({"min_tokens": -1}, "min_tokens"),
    ({"temperature": -0.1}, "temperature"),
    ({"temperature": 2.1}, "temperature"),
    ({"temperature": "hot"}, "temperature"),
    ({"top_p": -0.1}, "top_p"),
    ({"top_p": 1.1}, "top_p"),
    ({"min_p": 1.1}, "min_p"),
    ({"top_k": -2}, "top_k"),
    ({"frequency_penalty": 2.5}, "frequency_penalty"),
    ({"presence_penalty": -2.5}, "presence_penalty"),
    ({"repetition_penalty": 0}, "repetition_penalty"),
    ({"repetition_penalty": 2.1}, "repetition_penalty"),
    ({"n": 0}, "n:"),
    ({"n": 10**6}, "n:"),
    ({"seed": 2**63}, "seed"),
    ({"seed": -(2**63) - 1}, "seed"),
    ({"logit_bias": {str(VOCAB): 1}}, "logit_bias"),
    ({"logit_bias": {"-1": 1}}, "logit_bias"),
    ({"logit_bias": {"²": 1}}, "logit_bias"),
    ({"logit_bias": {"9" * 5000: 1}}, "logit_bias"),
    ({"logit_bias": {"5": 1e39}}, "logit_bias"),
    ({"stop_token_ids": [1, VOCAB]}, f"stop_token_ids[1] is {VOCAB}"),
    ({"stop_token_ids": [-1]}, "stop_token_ids[0] is -1"),
    ({"stop_token_ids": [1] * 129}, "stop_token_ids"),
    ({"stop": ["x"] * 33}, "stop"),
    ({"stop": "x" * 10**6}, "stop[0]"),
    ({"thinking_budget": -2}, "thinking_budget"),
    ({"stop_regex": "a+"}, "stop_regex"),
]
BAD_REQUESTS = [
    *[(path, fields, named) for path in (CHAT, COMPLETIONS) for fields, named in BAD_SAMPLING],
    *[(GENERATE, {"sampling_params": fields}, named) for fields, named in BAD_SAMPLING],
    *[(path, {"priority": 101}, "priority") for path in BASE],
    *[(path, {"rid": ""}, "rid") for path in BASE],
    (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{"role": "x" * 10**6}]}, "messages[0].role"),
    (COMPLETIONS, {"logprobs": 21}, "logprobs"),
    (COMPLETIONS, {"prompt": ""}, "prompt: empty"),
    (COMPLETIONS, {"prompt": []}, "prompt: empty"),
    (COMPLETIONS, {"prompt": [[5], []]}, "prompt[1]: empty"),
    (COMPLETIONS, {"prompt": [5, VOCAB]}, f"prompt[1] is {VOCAB}; ids run from 0 to {VOCAB - 1}"),
    (COMPLETIONS, {"prompt": [[5], [6, 7, -3]]}, "prompt[1][2] is -3"),
    (COMPLETIONS, {"prompt": [5, 2**32 + 5]}, f"prompt[1] is {2**32 + 5}"),
    (COMPLETIONS, {"prompt": [5, "6"]}, "prompt"),
    (COMPLETIONS, {"prompt": ["5", 6]}, "prompt"),
    (COMPLETIONS, {"prompt": [5, True]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": [5, 6.5]}, "prompt[1]"),
    (COMPLETIONS, {"prompt": ["a"] * 9, "n": 128}, "at most 1024"),
    (COMPLETIONS, {"prompt": ["a"] * 1025}, "prompt: a batch of 1025; at most 1024"),
    (COMPLETIONS, {"guided_choice": ["a"]}, "guided_choice"),
    (COMPLETIONS, {"bad_words": ["a"]}, "bad_words"),
    (COMPLETIONS, {"thinking_budget": 0}, "thinking_budget"),
    (COMPLETIONS, {"suffix": "end", "echo": True}, "suffix"),
    (COMPLETIONS, {"prompt_logprobs": 21}, "prompt_logprobs"),
    (GENERATE, {"text": None}, "input_ids"),
    (GENERATE, {"input_ids": [5]}, "input_ids"),
    (GENERATE, {"text": None, "input_ids": [5, 10**30]}, "input_ids[1]"),
    (GENERATE, {"text": None, "input_ids": [5, [6]]}, "input_ids"),
    (GENERATE, {"return_logprob": True, "token_ids_logprob": [VOCAB]}, "token_ids_logprob[0]"),
    (GENERATE, {"return_logprob": True, "token_ids_logprob": [[5]]}, "token_ids_logprob"),
    (GENERATE, {"return_logprob": True, "token_ids_logprob": [5] * 257}, "token_ids_logprob"),
    (GENERATE, {"return_logprob": True, "logprob_start_len": -2}, "logprob_start_len"),
    (GENERATE, {"top_logprobs_num": 21}, "top_logprobs_num"),
    (GENERATE, {"text": ["a", "b"], "rid": ["x"]}, "rid"),
    (GENERATE, {"text": ["a", "b"], "rid": ["x", "x"]}, "rid"),
    (GENERATE, {"image_data": "http://127.0.0.1/a.png"}, "image_data"),
    (GENERATE, {"sampling_params": {"custom_params": {"a": 1}}}, "custom_params"),
    (GENERATE, {"sampling_params": {"json_schema": "{", "max_new_tokens": 1}}, "json_schema"),
    (GENERATE, {"sampling_params": {"json_schema": "{}", "regex": "a"}}, "only one"),
    (GENERATE, {"sampling_params": {"json_schema": nested(65)}}, "64 levels"),
    (GENERATE, {"sampling_params": {"beam_width": 2}}, "beam_width"),
    (GENERATE, {"return_routed_experts": True}, "return_routed_experts"),
    (GENERATE, {"max_thinking_tokens": 5}, "require_reasoning"),
    ("/tokenize", {"prompt": ["a"] * 1025}, "prompt: a batch of 1025"),
    ("/detokenize", {"tokens": [VOCAB]}, "tokens[0]"),
    ("/abort_request", {"rid": ""}, "rid"),
]


@pytest.mark.parametrize(("path", "fields", "named"), BAD_REQUESTS, ids=lambda value: str(value)[:40])
def test_bad_field_is_named_in_a_short_400(v4_http, path, fields, named):
    response = v4_http.post(path, json=BASE.get(path, {}) | fields)
    assert response.status_code == 400
    assert named in response.json()["error"]["message"]
    assert len(response.content) < 400


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 2**63 - 1, "n": 2},
        {"seed": -(2**63)},
        {"seed": -1},
        {"top_k": 2**70},
        {"top_k": -1},
        {"top_k": 0},
        {"temperature": 1e-300, "top_p": 1e-300, "repetition_penalty": 1e-300},
        {"logit_bias": {str(VOCAB - 1): -100}},
        {"stop": ""},
        {"min_tokens": 20},
        {"user": "u", "made_up": {"a": [1]}, "seed": None, "stream": None},
    ],
    ids=str,
)
@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_values_at_the_edge_pass_the_schedulers_own_checks(v4_http, path, fields):
    assert v4_http.post(path, json=BASE[path] | fields).status_code == 200


@pytest.mark.parametrize("path", BASE)
@pytest.mark.parametrize(
    "body",
    [b"", b"[]", b"null", b'{"a": NaN}', b'{"a": ', b"\xff\xfe{\0}\0", b'{"a":' + b"[" * 40_000],
    ids=lambda body: repr(body[:12]),
)
def test_body_that_is_no_json_object_is_a_400(v4_http, path, body):
    response = v4_http.post(path, content=body)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_number_that_overflows_to_infinity_is_refused(v4_http):
    response = v4_http.post(COMPLETIONS, content=b'{"prompt": "Hi", "temperature": 1e999}')
    assert response.status_code == 400 and "temperature" in response.text


def test_half_an_emoji_becomes_a_replacement_character(v4_http):
    body = {"messages": [{"role": "user", "content": "a\ud83e b\udd14 \\ud83e 🤔"}]}
    prompt = v4_http.post(f"{CHAT}/render", content=json.dumps(body)).json()["prompt"]
    assert "a\ufffd b\ufffd \\ud83e 🤔" in prompt


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"messages": [{"role": "user", "content": "7 " * 600_000}]}),
        (COMPLETIONS, {"prompt": "word " * 5_000_000}),
        (GENERATE, {"text": None, "input_ids": [5] * 1_048_576}),
    ],
    ids=["chat", "text", "ids"],
)
def test_prompt_past_the_context_gets_the_wording_that_makes_agents_compact(v4_http, path, fields):
    response = v4_http.post(path, json=BASE[path] | fields | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert error["message"].startswith("prompt is too long: ")
    assert error["message"].endswith(" tokens > 1048575 maximum")


@pytest.mark.parametrize("path", BASE)
def test_flood_of_json_values_is_refused_before_it_is_parsed(v4_http, path):
    response = v4_http.post(path, content=b'{"junk": [' + b"[]," * 3_000_000 + b"0]}")
    assert response.status_code == 413 and "JSON arrays and objects" in response.text


@pytest.mark.parametrize("lists", [300_000, 1_100_000])
def test_flood_inside_a_schema_sent_as_a_string_is_refused_too(v4_http, lists):
    sampling = {"json_schema": json.dumps({"enum": [[]] * lists})}
    assert v4_http.post(GENERATE, json={"text": "Hi", "sampling_params": sampling}).status_code == 413


def test_data_quoted_in_a_message_is_no_flood(v4_http):
    body = {"messages": [{"role": "user", "content": '[{"a":1},{"\\":2}],\n' * 100_000}], "max_tokens": 1}
    assert v4_http.post(f"{CHAT}/render", json=body).status_code == 200


def test_unknown_route_and_wrong_method_are_told_apart(v4_http):
    assert v4_http.get("/nowhere").status_code == 404
    response = v4_http.get(CHAT)
    assert (response.status_code, response.headers["allow"]) == (405, "POST")
