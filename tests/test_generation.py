"""A generation needs a fleet, limits and a vocabulary, and no app."""

import numpy as np
import pytest

from gateway.admission.keys import Key
from gateway.admission.sampling import SamplingFields
from gateway.errors import PromptTooLong
from gateway.generation.generation import Generation, GenerationRequest
from gateway.generation.limits import TokenLimits
from scheduler_bridge.client.fleet import Fleet
from tests.reply.test_reader import load
from tests.tokens.tokenizer_folders import real_files


def generation(tokens, **fields):
    files = real_files("v4")
    fleet = Fleet([], files.vocabulary_hash)
    request = GenerationRequest(ids=np.ones(tokens, np.uint32), fields=SamplingFields(**fields), priority=9)
    key, defaults = Key("team", priority=3), SamplingFields(temperature=0.5)
    return Generation(fleet, TokenLimits(files, fleet, 100), load("v4")[1], defaults, key, [request])


async def test_each_sample_gets_its_own_seed_the_room_left_and_the_keys_priority():
    submits = [choice.request for choice in generation(90, n=2, seed=7, max_tokens=50).choices]
    assert [each.sampling.seed for each in submits] == [7, 8]
    assert {(each.sampling.max_tokens, each.sampling.temperature, each.priority) for each in submits} == {
        (10, 0.5, 3)
    }


async def test_prompt_that_leaves_no_room_is_refused_before_anything_is_sent():
    with pytest.raises(PromptTooLong, match="100 tokens > 99 maximum"):
        generation(100)
