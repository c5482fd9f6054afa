"""The shapes of prompt logprobs and of replies without a token. The conformance suite checks the values."""

import anthropic
import pytest

PROMPT = "Say 東京 twice"
HI = [{"role": "user", "content": "hi"}]


@pytest.fixture
def post(v4_http):
    return lambda path, **body: v4_http.post(path, json=body)


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_an_echo_has_logprobs_for_all_but_its_first_token(v4_openai, v4_reference, max_tokens):
    asked = {"model": "m", "prompt": PROMPT, "echo": True, "logprobs": 2, "max_tokens": max_tokens}
    whole = v4_openai.completions.create(**asked).choices[0]
    scores, encoded = whole.logprobs, v4_reference.encode(PROMPT)
    assert ("".join(scores.tokens), whole.finish_reason) == (whole.text, "length")
    assert scores.text_offset[: len(encoded)] == [start for start, _ in encoded.offsets]
    assert all(whole.text.startswith(*each) for each in zip(scores.tokens, scores.text_offset, strict=True))
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert [len(top) for top in scores.top_logprobs[1:]] == [2] * (len(encoded) - 1 + max_tokens)

    chunks = [chunk.choices[0].logprobs for chunk in v4_openai.completions.create(**asked, stream=True)]
    assert [each for chunk in chunks for each in chunk.token_logprobs] == scores.token_logprobs
    assert [each for chunk in chunks for each in chunk.text_offset] == scores.text_offset


def test_a_token_that_the_echo_hides_has_no_width(v4_openai, v4_reference):
    ids = [0, *v4_reference.encode("Say it").ids]
    reply = v4_openai.completions.create(model="m", prompt=ids, echo=True, logprobs=0, max_tokens=0)
    [choice] = reply.choices
    assert (choice.text, choice.logprobs.text_offset) == ("Say it", [0, 0, 3])


def test_the_id_that_ends_an_echoed_reply_has_the_last_entry(post):
    """`lm-eval` drops the last entry, which must not be the prompt's."""
    plain = post("/generate", input_ids=[5, 6, 7], sampling_params={"max_new_tokens": 1})
    [first] = plain.json()["output_ids"]
    body = {"prompt": [5, 6, 7], "echo": True, "logprobs": 1, "max_tokens": 1, "stop_token_ids": [first]}
    [choice] = post("/v1/completions", **body).json()["choices"]
    assert (choice["finish_reason"], len(choice["logprobs"]["token_logprobs"])) == ("stop", 4)


def test_prompt_logprobs_come_by_id_for_each_choice(post):
    body = {"prompt": [[500, 600], [700]], "prompt_logprobs": 2, "logprobs": 1, "max_tokens": 1, "n": 2}
    choices = post("/v1/completions", **body).json()["choices"]
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [2, 2, 1, 1]
    first, second = choices[1]["prompt_logprobs"]
    assert first is None
    assert {token: each["rank"] for token, each in second.items()} == {"600": 1, "601": 2}
    assert [len(top) for top in choices[1]["logprobs"]["top_logprobs"]] == [1]
    [alone] = post("/v1/completions", prompt=[500, 600], prompt_logprobs=0).json()["choices"]
    assert (alone["logprobs"], list(alone["prompt_logprobs"][1])) == (None, ["600"])


def test_generate_lists_each_prompt_from_its_own_start(post):
    body = {"input_ids": [[5, 6, 7]] * 5, "return_logprob": True, "logprob_start_len": [0, 1, 2, 3, -1]}
    replies = post("/generate", **body, sampling_params={"max_new_tokens": 0}).json()
    listed = [reply["meta_info"]["input_token_logprobs"] for reply in replies]
    assert [[token for _, token, _ in each] for each in listed] == [[5, 6, 7], [6, 7], [7], [], []]
    assert [logprob is None for logprob, _, _ in listed[0]] == [True, False, False]


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("/v1/completions", {"prompt": [5] * 300, "prompt_logprobs": 20, "n": 128}, "at most 524288"),
        (
            "/v1/completions",
            {"prompt": [5] * 900, "echo": True, "logprobs": 20, "stream": True},
            "in a stream",
        ),
        ("/v1/completions", {"prompt": [5], "max_tokens": 0, "min_tokens": 1}, "more than max_tokens, 0"),
        (
            "/generate",
            {"input_ids": [5], "return_logprob": True, "logprob_start_len": -2},
            "logprob_start_len",
        ),
    ],
)
def test_too_much_is_refused(post, path, body, message):
    response = post(path, **body)
    assert (response.status_code, message in response.text) == (400, True), response.text


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_chat_completions_takes_zero_tokens(v4_openai, field):
    reply = v4_openai.chat.completions.create(model="m", messages=HI, **{field: 0})
    assert (reply.choices[0].finish_reason, reply.usage.completion_tokens) == ("length", 0)


def test_responses_takes_zero_tokens(v4_openai):
    reply = v4_openai.responses.create(model="m", input="hi", max_output_tokens=0)
    assert (reply.status, reply.output, reply.usage.output_tokens) == ("incomplete", [], 0)


def test_messages_fills_the_cache_with_zero_tokens(v4_gateway):
    asked = {"model": "m", "max_tokens": 0, "messages": [{"role": "user", "content": "Warm up. " * 50}]}
    with anthropic.Anthropic(base_url=v4_gateway.url, api_key="none") as client:
        first = client.messages.create(**asked)
        with client.messages.stream(**asked) as stream:
            second = stream.get_final_message()
    for reply in (first, second):
        assert (reply.content, reply.stop_reason, reply.usage.output_tokens) == ([], "max_tokens", 0)
    assert second.usage.cache_read_input_tokens > 100
