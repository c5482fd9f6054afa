import pytest


def test_text_and_its_ids_are_the_same_prompt(v4_openai, v4_reference):
    text = "One <｜User｜> two"
    ids = v4_reference.encode(text).ids
    by_text, by_ids = (v4_openai.completions.create(model="m", prompt=prompt) for prompt in (text, ids))
    assert by_text.choices[0].text == by_ids.choices[0].text
    assert by_text.usage.prompt_tokens == len(ids)


def test_batch_answers_each_prompt_n_times_in_order(v4_openai):
    alone = [v4_openai.completions.create(model="m", prompt=prompt).choices[0].text for prompt in "ab"]
    batch = v4_openai.completions.create(model="m", prompt=["a", "b"], n=2)
    assert [choice.text for choice in batch.choices] == [alone[0], alone[0], alone[1], alone[1]]
    assert alone[0] != alone[1]
    assert batch.usage.prompt_tokens == 2


def test_stream_has_the_text_and_logprobs_of_the_whole(v4_openai):
    asked = {"model": "m", "prompt": "Count", "logprobs": 2}
    whole = v4_openai.completions.create(**asked).choices[0]
    chunks = [chunk.choices[0] for chunk in v4_openai.completions.create(**asked, stream=True)]
    assert "".join(chunk.text for chunk in chunks) == whole.text == "".join(whole.logprobs.tokens)
    assert [offset for chunk in chunks for offset in chunk.logprobs.text_offset] == whole.logprobs.text_offset
    assert [len(top) for top in whole.logprobs.top_logprobs] == [2] * 12
    assert chunks[-1].finish_reason == "length"


def test_text_held_as_a_possible_stop_is_released_at_the_end(v4_openai):
    text = v4_openai.completions.create(model="m", prompt="Count").choices[0].text
    chunks = v4_openai.completions.create(model="m", prompt="Count", stop=[text[-9:] + " never"], stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


@pytest.mark.parametrize("as_ids", [False, True])
def test_echo_puts_the_prompt_first(v4_openai, v4_reference, as_ids):
    prompt = v4_reference.encode("Say 東京").ids if as_ids else "Say 東京"
    plain = v4_openai.completions.create(model="m", prompt=prompt).choices[0].text
    assert (
        v4_openai.completions.create(model="m", prompt=prompt, echo=True).choices[0].text
        == "Say 東京" + plain
    )
