import random
import re

import pytest
import tokenizers

from gateway.tokens import cuts
from gateway.tokens.cuts import cut, safe_cuts
from loadtest.exactness import awkward_text, compare
from tests.tokens.tokenizer_folders import TRICKY, UNSAFE, description_of, real_files, small_tokenizer


def mismatches(description, comparisons):
    return [
        (way, prompt) for way, matched, prompt in compare(description, comparisons, seed=1) if not matched
    ]


@pytest.mark.parametrize("name", ["v4", "smol"])
def test_ids_equal_one_encode_however_a_prompt_is_cut(name):
    assert mismatches(real_files(name).read_json("tokenizer.json"), 300) == []


@pytest.mark.parametrize("name", TRICKY)
def test_ids_stay_exact_where_fewer_cuts_are_safe(name):
    assert mismatches(description_of(small_tokenizer(**TRICKY[name])), 200) == []


def test_comparison_notices_a_wrong_cut(monkeypatch):
    monkeypatch.setitem(cuts._WORD_EDGES, ("gpt2",), "(?<= )")
    assert mismatches(description_of(small_tokenizer()), 50)


@pytest.mark.parametrize("name", ["v4", "smol"])
def test_no_word_spans_any_cut(name):
    """Stronger than equal ids, which hide a moved boundary that no merge crosses."""
    files = real_files(name)
    edge = safe_cuts(files.read_json("tokenizer.json")).in_run
    pre_tokenizer = tokenizers.Tokenizer.from_file(str(files.folder / "tokenizer.json")).pre_tokenizer
    text = awkward_text(random.Random(2), [], 40_000)
    pieces = edge.split(text)

    def words(text):
        return [word for word, _ in pre_tokenizer.pre_tokenize_str(text)]

    assert len(pieces) > 400
    assert [word for piece in pieces for word in words(piece)] == words(text)


@pytest.mark.parametrize("name", UNSAFE)
def test_tokenizer_is_never_cut_where_that_could_change_its_ids(name):
    assert safe_cuts(description_of(small_tokenizer(**UNSAFE[name]))) is None


def test_unknown_pre_tokenizer_is_cut_only_before_added_tokens():
    found = safe_cuts(description_of(small_tokenizer(**TRICKY["unknown_split"])))
    assert found.in_run is None
    assert found.in_raw.split("a b\nc<turn>d <tur<s>") == ["a b\nc", "<turn>d <tur", "<s>"]


def test_piece_grows_where_there_is_no_edge():
    assert cut("ab cdefghijk lm n", re.compile("(?= )"), 3) == ["ab cdefghijk", " lm", " n"]
