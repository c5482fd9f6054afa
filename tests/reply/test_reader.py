import random
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from gateway.reply.events import Text, Thought
from gateway.reply.reader import Reader
from gateway.reply.stops import StopMatcher
from gateway.reply.vocabulary import Vocabulary
from loadtest.exactness import awkward_text
from tests.reply.outcome import block, call, collect, new_parser, parameter
from tests.tokens.tokenizer_folders import real_files, small_tokenizer


def sentencepiece():
    """Shaped like Llama 2's: the text's first space is trimmed, and unknown characters become bytes."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), *"▁the\ufffd", "▁t", "he", "▁the"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he")]
    model = models.BPE({token: id for id, token in enumerate(tokens)}, merges, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["</s>"])
    return tokenizer


@cache
def load(name):
    if name == "sentencepiece":
        tokenizer = sentencepiece()
    elif name == "special_markers":
        tokenizer = small_tokenizer(added=[])
        tokenizer.add_special_tokens(["</think>", "｜DSML｜", "<pad>"])
    else:
        tokenizer = tokenizers.Tokenizer.from_file(str(real_files(name).folder / "tokenizer.json"))
    return tokenizer, Vocabulary(tokenizer)


def encode(name, text):
    return load(name)[0].encode(text, add_special_tokens=False).ids


def read(name, ids, make_parser=lambda: None, **options):
    """The outcome and the counts, which are the same id by id, in threes and at once."""
    readings = []
    for size in (1, 3, len(ids) + 1):
        reader = Reader(load(name)[1], make_parser(), **options)
        results = [reader.feed(ids[at : at + size]) for at in range(0, len(ids), size)]
        outcome = collect([*results, reader.finish()])
        readings.append((outcome, reader.stop, reader.token_count, reader.reasoning_tokens))
    assert readings[0] == readings[1] == readings[2]
    return outcome, reader


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["v4", "smol"])
def test_any_ids_read_as_tokenizers_decodes_them(name, skip):
    tokenizer, vocabulary = load(name)
    size, rng = tokenizer.get_vocab_size(), random.Random(0)
    pools = [range(300), range(size), range(size - 30, size + 30)]
    for _ in range(200):
        ids = [rng.choice(rng.choice(pools)) for _ in range(rng.randrange(30))]
        expected = tokenizer.decode(ids, skip_special_tokens=skip)
        assert (
            read(name, ids, skip_special_tokens=skip)[0].content == vocabulary.decode(ids, skip) == expected
        )


@pytest.mark.parametrize("skip", [True, False])
def test_decoder_that_needs_context_reads_as_tokenizers_does(skip):
    tokenizer, vocabulary = load("sentencepiece")
    rng = random.Random(1)
    for _ in range(200):
        ids = encode("sentencepiece", awkward_text(rng, ["</s>", " the"], rng.randrange(12)))
        ids = ids[rng.randrange(2) :]  # with or without the leading space
        ids.insert(rng.randrange(len(ids) + 1), 9999)
        expected = tokenizer.decode(ids, skip_special_tokens=skip)
        outcome, _ = read("sentencepiece", ids, skip_special_tokens=skip)
        assert outcome.content == vocabulary.decode(ids, skip) == expected


@pytest.mark.parametrize(("prompt", "expected"), [("", "the"), ("the", " the"), ("東", " the")])
def test_first_space_depends_on_the_prompt(prompt, expected):
    tail = encode("sentencepiece", prompt)[-2:]
    assert read("sentencepiece", encode("sentencepiece", "the"), prompt_tail=tail)[0].content == expected


@pytest.mark.parametrize("name", ["v4", "sentencepiece"])
def test_characters_arrive_whole_and_a_real_replacement_character_does_not_stall(name):
    vocabulary = load(name)[1]
    reader, spelled, text = Reader(vocabulary, None), b"", ""
    ids = encode(name, "the \ufffd\ufffd𠀀🧿")
    for id in ids:
        text += "".join(event.text for event in reader.feed([id]))
        spelled += vocabulary.token_bytes(id)
        assert text == spelled.decode(errors="ignore").lstrip()
    assert text == "the \ufffd\ufffd𠀀🧿"
    assert read(name, ids[:-1])[0].content == "the \ufffd\ufffd𠀀\ufffd"
    assert vocabulary.token_bytes(1 << 20) == b""


@pytest.mark.parametrize("name", ["v4", "special_markers"])
def test_markers_reach_the_parser_and_reasoning_is_counted(name):
    ids = encode(name, "Let me think.</think>Done." + block(call(parameter("a", "東京"))))
    outcome, reader = read(name, ids, lambda: new_parser(in_reasoning=True))
    assert (outcome.reasoning, outcome.content) == ("Let me think.", "Done.")
    assert outcome.calls == [("write", {"a": "東京"})]
    assert (reader.token_count, reader.reasoning_tokens) == (
        len(ids),
        len(encode(name, "Let me think.</think>")),
    )


def test_other_special_tokens_are_skipped():
    ids = encode("special_markers", "a<pad></think>b")
    assert read("special_markers", ids, lambda: new_parser(in_reasoning=True))[0].reasoning == "a"
    assert read("special_markers", ids, new_parser)[0].content == "ab"
    assert read("special_markers", ids)[0].content == "ab"


@pytest.mark.parametrize(("keep", "expected"), [(False, "one tw"), (True, "one two thr")])
def test_nothing_is_read_past_a_stop_string(keep, expected):
    ids = encode("v4", "one two three four")
    outcome, reader = read("v4", ids, stops=["four", "o thr"], keep_stop=keep)
    assert (outcome.content, reader.stop, reader.token_count) == (expected, "o thr", 3)


@pytest.mark.parametrize("ending", ["", block(call(""))])
def test_text_held_for_a_stop_string_is_released_before_a_call_and_at_the_end(ending):
    ids = encode("v4", f"a</think>b{ending}")
    outcome, reader = read("v4", ids, lambda: new_parser(in_reasoning=True), stops=["a", "bc", "\n"])
    assert (outcome.events[:2], reader.stop) == ([Thought("a"), Text("b")], None)


def spelt(text):
    """In ordinary tokens, as a model copies a quoted mark."""
    return [id for character in text for id in encode("v4", character)]


def test_quoted_marks_are_text():
    quoted = "</think>" + block(call(parameter("a", "x")))
    before, after = block(call(parameter("a", "|"))).split("|")
    ids = spelt(quoted) + encode("v4", "</think>") + spelt(quoted)
    ids += encode("v4", before) + spelt(quoted) + encode("v4", after)
    outcome, _ = read("v4", ids, lambda: new_parser(in_reasoning=True))
    assert (outcome.reasoning, outcome.content, outcome.calls) == (quoted, quoted, [("write", {"a": quoted})])


def test_spelling_counts_under_a_grammar_which_starts_after_the_reasoning():
    calls = block(call(parameter("a", "x")))
    ids = spelt(f"</think>{calls}") + encode("v4", "</think>") + spelt(calls)
    outcome, _ = read("v4", ids, lambda: new_parser(in_reasoning=True, under_grammar=True))
    assert (outcome.reasoning, outcome.calls) == (f"</think>{calls}", [("write", {"a": "x"})])


def test_spelling_counts_for_a_tokenizer_that_lacks_the_marks():
    ids = encode("smol", "<think>a</think>b</think>" + block(call(parameter("a", "x"))) + "｜")
    outcome, _ = read("smol", ids, lambda: new_parser(may_open_reasoning=True))
    assert (outcome.reasoning, outcome.content, outcome.calls) == (
        "a",
        "b</think>｜",
        [("write", {"a": "x"})],
    )


def test_stop_matcher_holds_exactly_the_longest_start_of_a_stop_string():
    rng = random.Random(2)
    for _ in range(1000):
        stops = ["".join(rng.choices("ab.", k=rng.randrange(1, 6))) for _ in range(rng.randrange(1, 4))]
        matcher, seen, sent = StopMatcher(["", *stops]), "", ""
        while matcher.matched is None and len(seen) < 30:
            chunk = "".join(rng.choices("ab.c", k=rng.randrange(4)))
            seen, sent = seen + chunk, sent + matcher.feed(chunk)
            spans = [(start, end) for end in range(len(seen) + 1) for start in range(end)]
            if first := next(((a, b) for a, b in spans if seen[a:b] in stops), None):
                assert (sent, matcher.matched) == (seen[: first[0]], seen[slice(*first)])
            else:
                at = next(at for at in range(len(seen) + 1) if any(s.startswith(seen[at:]) for s in stops))
                assert (sent, matcher.matched) == (seen[:at], None)
