import asyncio
import queue
import random
import threading
from functools import cache

import numpy as np
import pytest
import tokenizers

from gateway.errors import InvalidRequest, PromptTooLong
from gateway.tokens import pieces
from gateway.tokens.backends import JOINT, Fast, Reference
from gateway.tokens.encoder import INLINE_CHARS, Encoder
from gateway.tokens.segments import Segments
from gateway.tokens.shadow import Shadow
from loadtest.exactness import Oracle, awkward_prompt, awkward_text
from loadtest.workload import Corpus
from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from tests.tokens.tokenizer_folders import (
    ADDED,
    TRICKY,
    UNSAFE,
    description_of,
    files_of,
    real_files,
    small_tokenizer,
    with_special_tokens,
)

LIMIT = 1 << 20
LARGE = "some words here\n" * (INLINE_CHARS // 16)
PATHS = {"fastokens": ("auto", {}), "segments": ("tokenizers", {}), "plain": ("auto", UNSAFE["nfc"])}


def no_checks():
    return Shadow(0, print)


@cache
def real_encoder(name, backend):
    return Encoder(real_files(name), backend=backend, shadow=no_checks())


@pytest.fixture
def build(tmp_path):
    def build(tokenizer, backend="auto", shadow=None):
        return Encoder(files_of(tokenizer, tmp_path), backend=backend, shadow=shadow or no_checks())

    return build


@pytest.fixture(params=PATHS)
def encoder(request, build):
    """One on each path."""
    backend, options = PATHS[request.param]
    encoder = build(with_special_tokens(small_tokenizer(**options)), backend)
    assert encoder.path == request.param
    return encoder


@pytest.fixture
def before_backends(monkeypatch):
    """Has a function called with the texts of each call to either library."""

    def install(observe):
        for backend in (Fast, Reference):

            def observed(self, texts, raw, parallel, encode=backend.encode):
                observe(texts)
                return encode(self, texts, raw, parallel)

            monkeypatch.setattr(backend, "encode", observed)

        def observed_joined(self, texts, raw, encode=Fast.encode_joined):
            observe(texts)
            return encode(self, texts, raw)

        monkeypatch.setattr(Fast, "encode_joined", observed_joined)

    return install


async def assert_exact(encoder, oracle, prompt):
    encoded = await encoder.encode(prompt, limit=LIMIT)
    assert encoded.ids.tolist() == oracle.ids(prompt)
    assert encoded.ids.dtype == np.uint32 and not encoded.ids.flags.writeable
    if isinstance(prompt, Segments):
        assert [
            oracle.whole.id_to_token(id) for id in encoded.ids[encoded.control_offsets]
        ] == prompt.controls
        assert np.array_equal(encoder.encode_now(prompt), encoded.ids)


@pytest.mark.parametrize("name", ["v4", "smol"])
async def test_small_and_large_prompts_get_exact_ids_from_both_backends(name):
    oracle, rng = Oracle(real_files(name).read_json("tokenizer.json")), random.Random(3)
    large = Corpus(0).take(30_000) + awkward_text(rng, oracle.added, 8000)
    many = [awkward_text(rng, [], rng.randrange(8)) for _ in range(3000)]
    prompts = [large, Segments(["", large, large[::-1], ""], oracle.added[:3]), "", Segments([""], [])]
    prompts += [Segments(many, rng.choices(oracle.added, k=2999))]
    prompts += [awkward_prompt(rng, oracle.added) for _ in range(30)]
    for backend, path in [("auto", "fastokens"), ("tokenizers", "segments")]:
        assert real_encoder(name, backend).path == path
        for prompt in prompts:
            await assert_exact(real_encoder(name, backend), oracle, prompt)


async def test_quoted_control_token_is_text_in_a_run_and_a_token_in_a_raw_prompt(encoder):
    for padding in ("", LARGE):
        segments = Segments([f"{padding}a </think> b", ""], ["</think>"])
        think = encoder.reference.token_to_id("</think>")
        encoded = await encoder.encode(segments, limit=LIMIT)
        assert (
            np.flatnonzero(encoded.ids == think).tolist() == encoded.control_offsets == [len(encoded.ids) - 1]
        )
        assert np.count_nonzero((await encoder.encode(segments.text(), limit=LIMIT)).ids == think) == 2


@pytest.mark.parametrize("name", UNSAFE)
async def test_unsafe_tokenizer_gets_one_plain_call(name, build, before_backends):
    tokenizer, rng = small_tokenizer(**UNSAFE[name]), random.Random(4)
    encoder, oracle = build(tokenizer), Oracle(description_of(tokenizer))
    for _ in range(40):
        await assert_exact(encoder, oracle, awkward_prompt(rng, ADDED))
    calls = []
    before_backends(calls.append)
    text = awkward_text(rng, ADDED, 15_000)
    await assert_exact(encoder, oracle, text)
    assert (encoder.path, calls) == ("plain", [[text]])


async def test_special_tokens_are_added_once_and_count_against_the_limit(encoder):
    for text in ("", "a b", LARGE):
        expected = encoder.reference.encode(text).ids
        encoded = await encoder.encode(text, limit=len(expected), add_special_tokens=True)
        assert encoded.ids.tolist() == expected
        with pytest.raises(PromptTooLong, match=f"{len(expected)} tokens > {len(expected) - 1} maximum"):
            await encoder.encode(text, limit=len(expected) - 1, add_special_tokens=True)


@pytest.mark.parametrize("backend", ["auto", "tokenizers"])
async def test_truncation_and_padding_in_the_file_are_ignored(build, backend):
    tokenizer = small_tokenizer()
    expected = tokenizer.encode("one two three four").ids
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=64)
    assert (
        await build(tokenizer, backend).encode("one two three four", limit=LIMIT)
    ).ids.tolist() == expected


async def test_half_an_emoji_is_read_as_the_replacement_character(encoder):
    encoded = await encoder.encode("a\ud83d b", limit=LIMIT)
    assert encoded.ids.tolist() == encoder.reference.encode("a\ufffd b", add_special_tokens=False).ids


async def test_byte_that_the_vocabulary_lacks_is_left_to_tokenizers(build):
    encoder = build(small_tokenizer(every_byte=False))
    encoded = await encoder.encode("only Z bytes", limit=LIMIT)
    assert (encoder.path, encoded.ids.tolist()) == ("fastokens", encoder.reference.encode("only Z bytes").ids)


def test_tokenizer_that_fastokens_cannot_load_is_left_to_tokenizers(build):
    tokenizer = small_tokenizer()
    tokenizer.model = tokenizers.models.WordLevel({"a": 0, "?": 1}, unk_token="?")
    assert build(tokenizer).path == "segments"


async def test_unknown_pre_tokenizer_is_left_to_tokenizers(build):
    tokenizer = small_tokenizer(**TRICKY["unknown_split"])
    encoder = build(tokenizer)
    assert encoder.path == "segments"
    await assert_exact(encoder, Oracle(description_of(tokenizer)), "\u180e... \u180ereturn")


def test_broken_tokenizer_file_is_named(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {}}')
    with pytest.raises(StartupError, match=r"cannot load .*tokenizer\.json"):
        Encoder(ModelFiles(tmp_path), backend="auto", shadow=no_checks())


@pytest.mark.parametrize("as_segments", [False, True])
async def test_text_that_cannot_fit_is_refused_early_with_a_fair_count(encoder, before_backends, as_segments):
    tokens = 200 * len(encoder.reference.encode(LARGE, add_special_tokens=False))
    read = []
    before_backends(lambda texts: read.extend(map(len, texts)))
    with pytest.raises(PromptTooLong) as refusal:
        await encoder.encode(Segments([LARGE * 200], []) if as_segments else LARGE * 200, limit=1000)
    assert refusal.value.tokens == pytest.approx(tokens, rel=0.02)
    assert sum(read) < 40 * len(LARGE)


async def test_sparse_text_that_just_fits_is_not_refused_by_an_estimate(build):
    tokenizer = small_tokenizer(added=["an-added-token."], **UNSAFE["nfc"])
    assert len((await build(tokenizer).encode("an-added-token." * 20_000, limit=20_000)).ids) == 20_000


@pytest.mark.parametrize("char", ["a", " ", "\n", "=", "東"])
async def test_too_much_unbroken_text_is_refused_before_any_is_encoded(build, before_backends, char):
    encoder, calls = build(small_tokenizer()), []
    before_backends(calls.append)
    with pytest.raises(InvalidRequest, match=f"more than {pieces.MAX_UNBROKEN_CHARS} characters in unbroken"):
        await encoder.encode(Segments([char * 600_000] * 2, ["<s>"]), limit=1 << 30)
    assert calls == []


async def test_unbroken_runs_wait_in_one_lane_even_when_their_clients_leave(build, before_backends):
    encoder, release, entered = build(small_tokenizer()), threading.Event(), queue.Queue()

    def hold_unbroken(texts):
        if texts[0].startswith("xx"):
            entered.put(texts[0])
            release.wait(30)

    before_backends(hold_unbroken)
    first = asyncio.create_task(encoder.encode("x" * 40_000, limit=LIMIT))
    await asyncio.to_thread(entered.get, timeout=30)
    first.cancel()
    left, waiting = (asyncio.create_task(encoder.encode("x" * n, limit=LIMIT)) for n in (41_000, 42_000))
    for _ in range(5):
        assert len((await encoder.encode(LARGE, limit=LIMIT)).ids)
    assert entered.empty()
    left.cancel()
    await asyncio.wait([left])
    release.set()
    assert (await waiting).ids.tolist() == encoder.reference.encode("x" * 42_000).ids
    assert (len(entered.get_nowait()), entered.empty()) == (42_000, True)


async def test_only_small_prompts_are_encoded_on_the_loop(encoder, before_backends):
    threads = []
    before_backends(lambda texts: threads.append(threading.current_thread()))
    await encoder.encode(LARGE[:-1], limit=LIMIT)
    await encoder.encode(LARGE, limit=LIMIT)
    assert threads[0] is threading.current_thread() and threads[1:] and threads[0] not in threads[1:]


@pytest.mark.parametrize("as_segments", [False, True])
async def test_long_prompt_is_encoded_on_two_threads_at_once(build, before_backends, as_segments):
    encoder, meeting, threads = build(small_tokenizer()), threading.Barrier(2, timeout=30), set()

    def meet(_texts):
        if len(threads) < 2:
            threads.add(threading.current_thread())
            meeting.wait()

    before_backends(meet)
    await encoder.encode(Segments([LARGE * 12], []) if as_segments else LARGE * 12, limit=LIMIT)
    assert len(threads) >= 2


async def test_private_joint_is_text_in_any_prompt(build):
    tokenizer = small_tokenizer()
    encoder, oracle = build(tokenizer), Oracle(description_of(tokenizer))
    for text in (f"a{JOINT}b", f"{LARGE}{JOINT}b"):
        await assert_exact(encoder, oracle, text)
        await assert_exact(encoder, oracle, Segments([text, ""], ["<turn>"]))


async def test_runs_of_any_length_get_exact_ids_in_any_batches(build, monkeypatch):
    for name, value in {"BATCH_CHARS": 200, "PIECE_CHARS": 30, "JOINED_RUNS": 3}.items():
        monkeypatch.setattr(f"gateway.tokens.parallel.{name}", value)
    monkeypatch.setattr("gateway.tokens.encoder.INLINE_CHARS", 0)
    tokenizer, rng = small_tokenizer(), random.Random(5)
    encoder, oracle = build(tokenizer), Oracle(description_of(tokenizer))
    for _ in range(200):
        runs = [awkward_text(rng, ADDED, rng.choice([0, 2, 9, 90])) for _ in range(rng.randint(1, 12))]
        await assert_exact(encoder, oracle, Segments(runs, rng.choices(ADDED, k=len(runs) - 1)))
        await assert_exact(encoder, oracle, "".join(runs))


async def test_quoted_control_token_is_no_mismatch(build):
    results = queue.Queue()
    encoder = build(small_tokenizer(), shadow=Shadow(1, lambda *result: results.put(result)))
    await encoder.encode(Segments([LARGE, "a quoted </think>"], ["<turn>"]), limit=LIMIT)
    assert (results.get(timeout=30), encoder.path) == (("tokens", True), "fastokens")


async def test_mismatch_turns_the_fast_path_off(build, monkeypatch, caplog):
    results = queue.Queue()
    encoder = build(small_tokenizer(), shadow=Shadow(1, lambda *result: results.put(result)))
    encode = Fast.encode_joined
    monkeypatch.setattr(
        Fast, "encode_joined", lambda self, texts, *rest: encode(self, [t.upper() for t in texts], *rest)
    )
    await encoder.encode(LARGE, limit=LIMIT)
    assert (results.get(timeout=30), encoder.path) == (("tokens", False), "segments")
    assert "mismatch" in caplog.text and "words" not in caplog.text
    assert (await encoder.encode(LARGE, limit=LIMIT)).ids.tolist() == encoder.reference.encode(LARGE).ids
