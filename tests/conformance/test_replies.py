"""What a reply holds, with the real small model."""

import json
import math

import jsonschema
import openai
import pytest

from tests.conformance.deployment import ENGINES, deploy, prompt, wait_until_gone
from tests.conformance.models import small_model
from tests.conformance.schemas import WEATHER, reply_format, tools, valid_calls

EOS = 2
COUNTING = [33, 28, 216, 34, 28, 216, 35, 28]  # "1, 2, 3,"
# From transformers' own forward pass in float32.
COUNTING_GOES_ON = [216, 36, 28, 216, 37, 28, 216, 38]
FIRST_LOGPROB = -0.0469
# Of each id of COUNTING after the first.
COUNTING_LOGPROBS = [-3.0524, -0.8886, -1.5484, -1.1372, -0.0542, -0.3629, -0.191]


@pytest.fixture(scope="module", params=ENGINES)
def small(request):
    with deploy(request.param, small_model()) as deployment:
        yield deployment


def test_greedy_ids_are_the_models_own(small):
    small.only_with_a_model()
    assert small.generate(COUNTING)["output_ids"] == COUNTING_GOES_ON


def test_a_priority_is_served_even_by_a_launch_that_ignores_it(small):
    assert len(small.generate(COUNTING, {"max_new_tokens": 1}, priority=3)["output_ids"]) == 1


def test_a_stream_arrives_in_pieces_that_make_the_unstreamed_reply(small):
    question = "Tell me a long story."
    whole = small.chat(question, max_tokens=10)
    choices = [
        chunk.choices[0] for chunk in small.chat(question, max_tokens=10, stream=True) if chunk.choices
    ]
    pieces = [choice.delta.content for choice in choices if choice.delta.content]
    assert len(pieces) > 1
    assert "".join(pieces) == whole.choices[0].message.content
    assert choices[-1].finish_reason == whole.choices[0].finish_reason == "length"
    assert whole.usage.completion_tokens == 10


def test_the_model_ends_its_own_reply(small):
    small.only_with_a_model()
    choice = small.chat("What is the capital of France? Answer briefly.").choices[0]
    assert choice.finish_reason == "stop"
    assert "Paris" in choice.message.content


@pytest.mark.parametrize("ignore_eos", [False, True])
def test_a_stop_id_ends_the_reply_and_is_its_last_id(small, ignore_eos):
    ids = small.generate(COUNTING, {"max_new_tokens": 4})["output_ids"]
    reply = small.generate(COUNTING, {"stop_token_ids": [ids[2]], "ignore_eos": ignore_eos})
    assert reply["output_ids"] == ids[: ids.index(ids[2]) + 1]
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": ids[2]}


def test_min_tokens_and_ignore_eos_hold_off_the_end(small):
    small.only_with_a_model()
    eager = {"logit_bias": {EOS: 100}, "max_new_tokens": 4}
    assert small.generate(COUNTING, eager)["output_ids"] == [EOS]
    assert small.generate(COUNTING, eager | {"min_new_tokens": 2})["output_ids"] == [
        *COUNTING_GOES_ON[:2],
        EOS,
    ]
    assert small.generate(COUNTING, eager | {"ignore_eos": True})["output_ids"] == [EOS] * 4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0.0001}, {"min_p": 1.0}])
def test_sampling_narrowed_to_one_id_is_greedy(small, narrowing):
    small.only_with_a_model()
    reply = small.generate(COUNTING, {"temperature": 2, "max_new_tokens": 4} | narrowing)
    assert reply["output_ids"] == COUNTING_GOES_ON[:4]


def test_each_id_has_its_logprob_and_the_likeliest_others(small):
    reply = small.generate(COUNTING, {"max_new_tokens": 3}, return_logprob=True, top_logprobs_num=3)
    chosen, tops = (reply["meta_info"][key] for key in ("output_token_logprobs", "output_top_logprobs"))
    assert [token for _, token, _ in chosen] == reply["output_ids"]
    assert [top[0] for top in tops] == chosen
    assert all(len(top) == 3 and 0 >= top[0][0] >= top[1][0] >= top[2][0] for top in tops)


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_logprobs_of_named_ids_are_the_models_own_at_any_temperature(small, temperature):
    small.only_with_a_model()
    if small.server and small.engine == "sglang" and temperature:
        assert "launch it with SGLANG_RETURN_ORIGINAL_LOGPROB=1" in small.scheduler.log()
        pytest.skip("under its default launch, SGLang's server applies the temperature first")
    named = [7, COUNTING_GOES_ON[0]]
    sampling = {"max_new_tokens": 1, "temperature": temperature}
    reply = small.generate(COUNTING, sampling, return_logprob=True, token_ids_logprob=named)
    [scores] = reply["meta_info"]["output_token_ids_logprobs"]
    assert [token for _, token, _ in scores] == named
    assert scores[1][0] == pytest.approx(FIRST_LOGPROB, abs=1e-3)


def test_logprobs_stay_finite_under_a_constraint(small):
    reply = small.chat(
        "Hi", response_format=reply_format(WEATHER), logprobs=True, top_logprobs=20, max_tokens=2
    )
    values = [other.logprob for token in reply.choices[0].logprobs.content for other in token.top_logprobs]
    assert len(values) == 40
    assert all(map(math.isfinite, values))


def scored(small, ids, start, sampling=None, **fields):
    if "prompt_logprobs" not in small.report()["capabilities"]:
        pytest.skip(f"{small.engine} does not announce prompt logprobs")
    sampling = {"max_new_tokens": 1} | (sampling or {})
    return small.generate(ids, sampling, return_logprob=True, logprob_start_len=start, **fields)["meta_info"]


def only_with_zero_tokens(small):
    if "zero_tokens" not in small.report()["capabilities"]:
        pytest.skip(f"{small.engine} does not announce zero new tokens")


@pytest.mark.parametrize("start", [0, 3, 6, 7])
def test_prompt_logprobs_are_the_models_own_at_any_temperature(small, start):
    small.only_with_a_model()
    meta = scored(small, COUNTING, start, {"temperature": 0.5, "max_new_tokens": 2})
    values, ids, _ = zip(*meta["input_token_logprobs"], strict=True)
    assert list(ids) == COUNTING[start:]
    assert values[0] is None
    assert list(values[1:]) == pytest.approx(COUNTING_LOGPROBS[start:], abs=2e-3)
    assert len(meta["output_token_logprobs"]) == 2


def test_each_prompt_id_has_the_likeliest_others(small):
    meta = scored(small, COUNTING, 2, top_logprobs_num=3)
    _, *rest = zip(meta["input_token_logprobs"], meta["input_top_logprobs"], strict=True)
    assert len(rest) == len(COUNTING) - 3
    for chosen, top in rest:
        assert len(top) == 3 and 0 >= top[0][0] >= top[1][0] >= top[2][0]
        assert top[0][0] >= chosen[0] - 1e-6


def test_each_prompt_id_has_the_named_ones_too(small):
    if small.engine == "vllm":
        with pytest.raises(AssertionError, match="token_ids_logprob: on vLLM these are for the reply only"):
            scored(small, COUNTING, 2, token_ids_logprob=[28, 7])
        return
    meta = scored(small, COUNTING, 2, top_logprobs_num=3, token_ids_logprob=[28, 7])
    keys = ("input_token_logprobs", "input_top_logprobs", "input_token_ids_logprobs")
    first, *rest = zip(*(meta[key] for key in keys), strict=True)
    assert first == ([None, COUNTING[2], None], None, None)
    for chosen, top, named in rest:
        assert len(top) == 3 and 0 >= top[0][0] >= top[1][0] >= top[2][0]
        assert top[0][0] >= chosen[0] - 1e-6
        assert [token for _, token, _ in named] == [28, 7]
    chosen, _, named = rest[-1]
    assert named[0][0] == pytest.approx(chosen[0], abs=1e-5)


def test_prompt_logprobs_are_the_same_when_the_prefix_is_cached(small):
    ids = prompt(300, seed=14)  # more than one chunk
    cold, again, tail = (
        [each[0] for each in scored(small, ids, start)["input_token_logprobs"]] for start in (0, 0, 270)
    )
    assert len(cold) == len(ids)
    assert again[1:] == pytest.approx(cold[1:], abs=5e-3)
    assert tail[1:] == pytest.approx(cold[271:], abs=5e-3)


def test_zero_new_tokens_fill_the_prefix_cache(small):
    only_with_zero_tokens(small)
    ids = prompt(160, seed=15)
    reply = small.generate(ids, {"max_new_tokens": 0})
    assert (reply["text"], reply["output_ids"], reply["meta_info"]["completion_tokens"]) == ("", [], 0)
    assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": 0}
    if "lacks counts of cached tokens" not in small.scheduler.log():  # as vLLM's own server does by default
        assert small.generate(ids, {"max_new_tokens": 0})["meta_info"]["cached_tokens"] >= 128
    small.wait_for_load(running=0)


def test_a_prompt_is_scored_without_a_new_token(small):
    only_with_zero_tokens(small)
    meta = scored(small, COUNTING, 0, {"max_new_tokens": 0})
    assert (len(meta["input_token_logprobs"]), meta["output_token_logprobs"]) == (len(COUNTING), [])


def test_a_json_object_is_json(small):
    small.only_with_a_model()
    reply = small.chat('Repeat this: {"city": "Paris"}', response_format={"type": "json_object"})
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_reply_validates_against_its_schema(small):
    small.only_with_a_model()
    choice = small.chat("Write a poem.", response_format=reply_format(WEATHER)).choices[0]
    jsonschema.validate(json.loads(choice.message.content), WEATHER)
    assert choice.finish_reason == "stop"


def test_a_named_call_is_made_with_valid_arguments(small):
    small.only_with_a_model()
    choice = {"type": "function", "function": {"name": "clock"}}
    reply = small.chat(
        "Write a poem.",
        tools=tools(strict=True),
        tool_choice=choice,
        parallel_tool_calls=False,
        max_tokens=200,
    )
    assert valid_calls(reply) == ["clock"]


@pytest.mark.parametrize("schema", [{"type": "colour"}, {"type": "string", "pattern": "(("}])
def test_a_bad_schema_is_a_400_before_the_stream_starts(small, schema):
    small.only_with_a_model()
    with pytest.raises(openai.BadRequestError, match=r"colour|parenthesis|unclosed group"):
        small.chat("Hi", response_format=reply_format(schema), stream=True)
    assert small.generate(COUNTING, {"max_new_tokens": 1})["output_ids"] == COUNTING_GOES_ON[:1]


# Last, because it ends the deployment.
def test_no_process_outlives_a_killed_scheduler(small):
    small.only_embedded()
    processes = small.processes()
    assert small.rank_processes()
    small.scheduler.process.kill()
    wait_until_gone(processes)
