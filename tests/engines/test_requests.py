import math

import numpy as np
import pytest

from scheduler_bridge.engines.embedded.outputs import (
    LOWEST_LOGPROB,
    Refusal,
    cut_at_stop,
    finite,
    grammar_error,
    stop_ids,
    without_new_ids,
)
from scheduler_bridge.engines.interface import Start
from scheduler_bridge.engines.sglang import requests as sglang
from scheduler_bridge.engines.vllm import requests as vllm
from scheduler_bridge.protocol import (
    MAX_PROMPT_LOGPROBS,
    Constraint,
    Logprobs,
    Output,
    Reasoning,
    Sampling,
    Submit,
)

THINK, END_THINK = 90, 91
STOPS = frozenset({2})


def start(ids=(5, 6), sampling=None, **fields):
    request = Submit(id="a" * 32, sampling=Sampling(**{"max_tokens": 8} | (sampling or {})), **fields)
    return Start(request, np.array(ids, dtype="<u4"))


def test_every_sampling_field_reaches_both_engines():
    changes = {
        "min_tokens": 2,
        "temperature": 0.5,
        "top_p": 0.5,
        "top_k": 3,
        "min_p": 0.1,
        "frequency_penalty": 1.0,
        "presence_penalty": 1.0,
        "repetition_penalty": 1.5,
        "seed": 0,
        "logit_bias": {7: 1.0},
        "stop_ids": (9,),
        "ignore_eos": True,
        "top_logprobs": 0,
        "logprob_ids": (4,),
    }
    assert {"max_tokens", "prompt_logprobs_from", *changes} == set(Sampling.__struct_fields__)

    def mapped(sampling):
        request = start(sampling=sampling)
        stops = stop_ids(request.request.sampling, STOPS)
        return sglang.generate_arguments(request.request, stops, 1), vllm.sampling_arguments(
            request, stops, None
        )

    for name, value in changes.items():
        assert all(
            changed != plain for changed, plain in zip(mapped({name: value}), mapped({}), strict=True)
        ), name


def test_a_higher_priority_goes_first_in_both_engines():
    urgent = start(priority=5)
    # SGLang may be launched with priorities, with lower ones first, or without any.
    assert [sglang.generate_arguments(urgent.request, STOPS, sign)["priority"] for sign in (1, -1, 0)] == [
        5,
        -5,
        None,
    ]
    assert vllm.generate_arguments(urgent.request)["priority"] == -5


def test_a_constraint_waits_for_the_reasoning_only_if_there_is_any():
    constraint = Constraint("structural_tag", "{}")
    for reasoning in (None, Reasoning(END_THINK)):
        request = start(constraint=constraint, reasoning=reasoning)
        assert sglang.generate_arguments(request.request, STOPS, 1)["require_reasoning"] == bool(reasoning)
        assert vllm.generate_arguments(request.request)["reasoning_ended"] != bool(reasoning)


@pytest.mark.parametrize(("ids", "in_vllm"), [([5, THINK], 0), ([THINK, END_THINK, THINK, 7, 8], 2)])
def test_a_budget_counts_from_the_replys_first_id(ids, in_vllm):
    request = start(ids, reasoning=Reasoning(END_THINK, budget=0))
    params = sglang.generate_arguments(request.request, STOPS, 1)["sampling_params"]
    assert params["custom_params"] == {"thinking_budget": 0}
    assert vllm.sampling_arguments(request, STOPS, THINK)["thinking_token_budget"] == in_vllm


def test_nothing_that_would_end_vllm_reaches_it():
    assert len(vllm.sampling_arguments(start(), frozenset(range(130)), None)["stop_token_ids"]) < 128


@pytest.mark.parametrize(
    ("fields", "speculates", "named"),
    [
        ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, False, "logit_bias"),
        ({"top_logprobs": 2, "logprob_ids": (4,)}, False, "token_ids_logprob"),
        ({"top_logprobs": 0, "logprob_ids": tuple(range(129))}, False, "token_ids_logprob"),
        ({"min_p": 0.1}, True, "min_p"),
        ({"min_p": 0.1, "top_logprobs": 0, "logprob_ids": tuple(range(128))}, False, ""),
    ],
)
def test_what_vllm_can_never_serve_is_refused_by_name(fields, speculates, named):
    assert (vllm.why_unable(Sampling(8, **fields), plain_speculation=speculates) or "").partition(":")[
        0
    ] == named


def test_sglang_refuses_min_tokens_only_under_a_constraint_and_min_p_only_under_speculation():
    def named(speculates=False, **fields):
        return (sglang.why_unable(start(**fields).request, speculates=speculates) or "").partition(":")[0]

    constraint, at_least_two = Constraint("json_schema", "{}"), {"min_tokens": 2}
    assert named(sampling=at_least_two, constraint=constraint) == "min_tokens"
    assert named(sampling={"min_p": 0.1}, speculates=True) == "min_p"
    assert (
        named(sampling=at_least_two | {"min_p": 0.1}) == named(constraint=constraint, speculates=True) == ""
    )


def test_named_ids_never_share_vllm_with_another_requests_top_logprobs():
    top, named = Sampling(8, top_logprobs=2), Sampling(8, top_logprobs=0, logprob_ids=(4,))
    kinds = vllm.LogprobKinds()
    for running, later in ((top, named), (named, top)):
        with (
            kinds.admit(running),
            kinds.admit(running),
            kinds.admit(Sampling(8, top_logprobs=0)),
            pytest.raises(ValueError, match="at the same time"),
            kinds.admit(later),
        ):
            pass


def test_ignore_eos_keeps_the_requests_own_stop_ids():
    assert stop_ids(Sampling(8, stop_ids=(9,)), frozenset({1, 2})) == {1, 2, 9}
    assert stop_ids(Sampling(8, stop_ids=(9,), ignore_eos=True), frozenset({1, 2})) == {9}


def test_a_stop_id_among_speculated_ids_ends_the_reply_there():
    logprobs = [Logprobs(-1.0), Logprobs(-2.0), Logprobs(-3.0)]
    output = Output("a", [7, 2, 8], "length", logprobs=logprobs)
    assert cut_at_stop(output, STOPS) == Output("a", [7, 2], "stop", logprobs=logprobs[:2])
    assert cut_at_stop(output, frozenset({1})) == output


@pytest.mark.parametrize(("status", "invalid"), [(400, True), (503, False), (None, False)])
def test_sglangs_refusal_is_an_error_without_its_junk_id(status, invalid):
    finish = {"type": "abort", "message": "no", "status_code": status}
    output = sglang.ChunkReader(start().request).read(
        {"output_ids": [0], "meta_info": {"finish_reason": finish}}
    )
    assert output == Output("a" * 32, finish="error", error="no", invalid=invalid)


def test_sglangs_cumulative_chunks_give_each_id_and_logprob_once():
    reader = sglang.ChunkReader(start(sampling={"top_logprobs": 1}).request, cumulative=True)
    rows = [[-1.0, 7, None], [-2.0, 8, None], [None, 9, None]]
    meta = {"finish_reason": None, "cached_tokens": 0}
    outputs = [
        reader.read(
            {
                "output_ids": [7, 8, 9][:end],
                "meta_info": meta
                | {"output_token_logprobs": rows[:end], "output_top_logprobs": [[row] for row in rows[:end]]},
            }
        )
        for end in (1, 3)
    ]
    assert [output.ids for output in outputs] == [[7], [8, 9]]
    assert outputs[1].logprobs == [
        Logprobs(-2.0, [(8, -2.0)]),
        Logprobs(LOWEST_LOGPROB, [(9, LOWEST_LOGPROB)]),
    ]


def test_sglangs_prompt_logprobs_cross_once_and_start_at_the_position_asked_for():
    request = start([4, 5, 6], {"top_logprobs": 0, "prompt_logprobs_from": 2}).request
    assert sglang.generate_arguments(request, STOPS, 0)["logprob_start_len"] == 1
    meta = {"finish_reason": None, "cached_tokens": 0, "output_token_logprobs": [[-1.0, 7, None]]}
    meta["input_token_logprobs"] = [[None, 5, None], [-3.0, 6, None]]
    reader = sglang.ChunkReader(request)
    outputs = [reader.read({"output_ids": [7], "meta_info": meta}) for _ in range(2)]
    assert [output.prompt_logprobs for output in outputs] == [[Logprobs(-3.0)], []]


def test_vllms_prompt_logprobs_are_cut_to_the_positions_asked_for():
    asked = start([4, 5, 6], {"top_logprobs": 1, "prompt_logprobs_from": 2})
    assert vllm.sampling_arguments(asked, STOPS, None)["prompt_logprobs"] == 1
    rows = [None, {5: -1.0}, {6: -3.0, 9: -0.5}]
    assert vllm.prompt_logprobs(asked, rows.__getitem__) == [Logprobs(-3.0, [(9, -0.5)])]


def test_the_limit_on_prompt_logprobs_counts_all_that_vllm_would_score():
    length = MAX_PROMPT_LOGPROBS // 2 + 2
    asked = start([5] * length, {"top_logprobs": 1, "prompt_logprobs_from": length - 1})
    with pytest.raises(Refusal, match=f"at most {MAX_PROMPT_LOGPROBS}"):
        vllm.sampling_arguments(asked, STOPS, None)


def test_the_id_that_vllm_samples_for_zero_new_tokens_is_dropped_even_if_it_stops():
    assert vllm.sampling_arguments(start(sampling={"max_tokens": 0}), STOPS, None)["max_tokens"] == 1
    sampled = Output("a", [2], "stop", 3, [Logprobs(-1.0)], prompt_logprobs=[Logprobs(-2.0)])
    assert without_new_ids(sampled) == Output("a", [], "length", 3, prompt_logprobs=[Logprobs(-2.0)])


def test_logprobs_are_finite():
    assert [finite(value) for value in (-1.5, -math.inf, math.nan)] == [-1.5, LOWEST_LOGPROB, LOWEST_LOGPROB]


def test_a_grammar_error_is_short_and_names_no_source_file():
    error = RuntimeError('[17:03:56] /project/cpp/json_schema_converter.cc:3212: Unsupported type "x"\n')
    assert str(grammar_error(error)) == 'Unsupported type "x"'
