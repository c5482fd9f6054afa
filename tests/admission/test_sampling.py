import numpy as np

from gateway.admission.sampling import SamplingFields, model_defaults, normalize
from scheduler_bridge.protocol import Sampling


def normalized(defaults=None, **fields):
    return normalize(SamplingFields(**fields), defaults or SamplingFields(), room=100, vocab_size=1000)


def test_silent_request_gets_the_models_recommendations_and_a_stated_zero_wins():
    defaults = model_defaults(
        {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "bos_token_id": 0}, max_tokens=30
    )
    assert normalized(defaults) == Sampling(max_tokens=30, temperature=0.6, top_p=0.95, top_k=20)
    assert normalized(defaults, temperature=0, top_p=1, top_k=0, max_tokens=50) == Sampling(50, temperature=0)


def test_stated_values_reach_the_engine_as_they_are():
    same = {"min_tokens": 2, "min_p": 0.1, "frequency_penalty": -1.0, "presence_penalty": 2.0, "seed": 7}
    same |= {"repetition_penalty": 1.2, "ignore_eos": True, "top_logprobs": 0, "top_k": 5, "max_tokens": 9}
    assert normalized(**same, logit_bias={"3": -100}, stop_token_ids=[4]) == Sampling(
        **same, logit_bias={3: -100}, stop_ids=(4,)
    )


def test_values_that_an_engine_could_not_store_are_brought_within_reach():
    sampling = normalized(temperature=1e-30, top_k=2**40, max_tokens=10**20, min_tokens=500, seed=-2)
    assert sampling == Sampling(max_tokens=100, min_tokens=100, temperature=0, seed=2**63 - 2)
    assert normalized(seed=-1).seed is None
    assert np.float32(normalized(repetition_penalty=1e-300).repetition_penalty) > 0
