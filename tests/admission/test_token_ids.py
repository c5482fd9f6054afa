"""Ids read straight into an array equal those read as Python's integers, and so do the errors."""

import json
import random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.admission.decoding import decode_body
from gateway.admission.digits import read_integers
from gateway.admission.token_ids import check_token_ids, decoder_with_arrays
from gateway.admission.values import PART_LIMIT
from gateway.api.completions import CompletionRequest
from gateway.api.native.request import GenerateRequest
from gateway.api.native.tokenize import DetokenizeRequest
from gateway.api.token_lists import ids_json, is_batch, rows_of, to_ids
from gateway.errors import InvalidRequest

VOCAB_SIZE = 1000
ROUTES = [(GenerateRequest, "input_ids"), (CompletionRequest, "prompt"), (DetokenizeRequest, "tokens")]
ODD = [1000, 2**31, 2**32 - 1, 2**32, 2**32 + 5, 2**63, 2**64 + 5, 10**30, -1, "-0", "1.0", "1e2", "01", ""]
ODD += ["1 2", "true", "null", '"7"', '"[7]"', "{}", "[]", "[ ]", "[[1]]", "+1", "0x1"]

spaces = st.sampled_from(["", "", " ", "\n\t", "\r\n"])
valid = st.integers(0, VOCAB_SIZE - 1)


def lists_of(values):
    padded = st.tuples(spaces, values.map(str), spaces).map("".join)
    return st.lists(padded, max_size=4).map(lambda each: f"[{','.join(each)}]")


rows = lists_of(valid) | lists_of(valid | st.sampled_from(ODD))
values = rows | lists_of(lists_of(valid)) | lists_of(rows | valid) | st.sampled_from(ODD)
others = st.sampled_from([""] * 6 + ['"stream":1,', '"skip_special_tokens":0,', '"x":"\\ud800",', '"x":,'])


async def outcome(decoder, field, body):
    try:
        prompts = getattr(decode_body(decoder, body)[0], field)
        model, found = SimpleNamespace(limits=SimpleNamespace(vocab_size=VOCAB_SIZE)), []
        for where, row in [] if prompts is None else rows_of(prompts, field):
            is_text = isinstance(row, str)
            found.append((where, row if is_text else (await to_ids(model, (where, row), limit=9)).tolist()))
        return is_batch(prompts), found
    except InvalidRequest as error:
        return str(error)


@pytest.mark.parametrize(("kind", "field"), ROUTES)
@settings(max_examples=400, derandomize=True, deadline=None)
@given(value=values, before=others, after=others)
async def test_arrays_and_lists_agree_in_ids_and_errors(kind, field, value, before, after):
    body = f'{{{before}"{field}": {value} ,{after}"model":"m"}}'.encode()
    as_lists = await outcome(msgspec.json.Decoder(kind).decode, field, body)
    assert await outcome(decoder_with_arrays(kind, field), field, body) == as_lists


@pytest.mark.parametrize(("kind", "field"), ROUTES)
@settings(max_examples=150, derandomize=True, deadline=None)
@given(value=values, before=others)
async def test_a_large_body_is_read_as_a_small_one_is(kind, field, value, before):
    body = f'{{{before}"{field}": {value} ,"model":"m"}}'.encode()
    small, large = [
        await outcome(decoder_with_arrays(kind, field), field, each)
        for each in (body, body.ljust(PART_LIMIT.harmless_bytes + 1))
    ]
    assert large == small or (isinstance(large, str) and isinstance(small, str))


@pytest.mark.parametrize(("kind", "field"), ROUTES)
def test_plain_ids_never_become_python_integers(kind, field):
    decode = decoder_with_arrays(kind, field)
    assert getattr(decode(b'{"%b": [0,\n 999 ]}' % field.encode()), field).tobytes() == b"\0\0\0\0\xe7\3\0\0"
    batch = getattr(decode(b'{"%b": [ [1], [2, 3]]}' % field.encode()), field)
    assert [bytes(ids_json(row)) for row in batch] == [b"[1]", b"[2,3]"]


@pytest.mark.parametrize("separator", [",", ", ", " , "])
@pytest.mark.parametrize("count", [1, 2, 60_000])
def test_integers_of_every_length_are_read_across_slices(separator, count):
    rng = random.Random(count)
    ids = [
        rng.choice([0, 10**size - 1, rng.randrange(10**size)]) for size in rng.choices(range(1, 9), k=count)
    ]
    assert read_integers(json.dumps(ids, separators=(separator, ":")).encode()).tolist() == ids


@pytest.mark.parametrize("odd", [*ODD, 10**8, "\n7"])
async def test_one_odd_value_in_a_long_list_is_read_as_in_a_short_one(odd):
    for before, after in ((0, 25_000), (20_000, 5000), (25_000, 0)):
        body = f'{{"prompt":[{"123," * before}{odd}{",45" * after}]}}'.encode()
        as_lists = await outcome(msgspec.json.Decoder(CompletionRequest).decode, "prompt", body)
        assert await outcome(decoder_with_arrays(CompletionRequest, "prompt"), "prompt", body) == as_lists


@pytest.mark.parametrize("ids", [[3, 10, -1], [3, -1, 10], [3, 2**32], np.array([3, 10, 11], np.uint32)])
def test_the_first_id_outside_the_vocabulary_is_named(ids):
    with pytest.raises(InvalidRequest, match=rf"^ids\[1\] is {ids[1]}; ids run from 0 to 9$"):
        check_token_ids(ids, 10, "ids")
