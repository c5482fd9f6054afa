"""Compares the encoder's ids with one `tokenizers` encode, on seeded texts made to break it.

    python -m loadtest.exactness [--model M] [--comparisons 6000] [--seed 0]

Texts are cut about every 40 characters, where a request is cut every 16,384.
"""

import random
import sys
from collections import Counter
from collections.abc import Iterator

import click
import msgspec
import tokenizers

from gateway.json_types import JsonObject
from gateway.tokens.assembly import control_table, encode_pieces, encode_small
from gateway.tokens.backends import Backend, Fast, Reference
from gateway.tokens.cuts import safe_cuts
from gateway.tokens.pieces import cut_prompt
from gateway.tokens.segments import Segments
from loadtest.v4_folder import v4_folder
from scheduler_bridge.model_files import fetch

PIECE_CHARS = 40
FRAGMENTS = [
    *[" ", " ", " ", "\n", "\n", "  ", "\n\n", "\r\n", "\t", " \n ", "\n    ", "\x0b", "\x1c", "\x85"],
    *["\u00a0", "\u180e", "\u200b", "\u2028", "\u3000", "\ufeff", "\0", "\0\0\0", "\x04", "\x7f", "\ufffd"],
    *["the", "Hello", "snake_case", "it's", "'LL", "def f(x):", "return", "a", "</div>", '{"a": [1]}'],
    *["1", "12", "1234567", "3.14", "١٢٣٤", "½", "Ⅷ", "²", "１２"],
    *[".", "...", "->", "==", "<", ">", "|", "｜", "_", "#", "\\", "$", "。", "，", "—"],
    *[
        "東京",
        "你好",
        "龥",
        "龦",
        "ひらがな",
        "カタカナー",
        "한국어",
        "\u1112\u1161\u11ab",
        "Привет",
        "مرحبا",
        "हिन्दी",
    ],
    *["é", "e\u0301", "\u0301", "\u212b", "ﬁ", "İ", "ſ", "😀", "👩‍👩‍👧", "🇳🇴", "❤️"],
    *[
        "\U0001fae8",
        "\U00011f04",
        "\U00010d50",
        "\U00016d70",
        "\U000323b0",
        "\U0010ffff",
    ],  # Unicode 15 and later
]


def _fragment(rng: random.Random, added: list[str]) -> str:
    draw = rng.random()
    if draw < 0.08 and added:
        token = rng.choice(added)
        at = rng.randrange(len(token))
        return rng.choice([token, token[:at], token[at:]])
    if draw < 0.13:
        return chr(rng.choice([rng.randrange(0xD800), rng.randrange(0xE000, 0x20000)]))
    return rng.choice(FRAGMENTS) * (rng.randrange(2, 40) if draw > 0.98 else 1)


def awkward_text(rng: random.Random, added: list[str], fragments: int) -> str:
    return "".join(_fragment(rng, added) for _ in range(fragments))


def awkward_prompt(rng: random.Random, added: list[str]) -> Segments | str:
    """A raw prompt, or segments; the runs of half of those quote added tokens."""
    # Most of V4's added tokens are long placeholders; the short ones are those in use.
    pool = rng.choice([added, added[:64]])
    few = rng.sample(pool, min(4, len(pool)))
    if rng.random() < 0.4:
        return awkward_text(rng, few, rng.randrange(200))
    quoted = few if rng.random() < 0.5 else []
    controls = rng.choices(few, k=rng.randrange(6)) if few else []
    runs = [awkward_text(rng, quoted, rng.choice([0, 1, 20, 80])) for _ in range(len(controls) + 1)]
    return Segments(runs, controls)


class Oracle:
    """The right ids, from `tokenizers` alone."""

    def __init__(self, description: JsonObject) -> None:
        def load(changes: JsonObject) -> tokenizers.Tokenizer:
            changed = description | {"truncation": None, "padding": None} | changes
            return tokenizers.Tokenizer.from_buffer(msgspec.json.encode(changed))

        self.whole, self._bare = load({}), load({"added_tokens": []})
        self._added = {token.content: id for id, token in self.whole.get_added_tokens_decoder().items()}
        self._added_ids = set(self._added.values())
        self.added = sorted(self._added, key=lambda token: (len(token), token))

    def ids(self, prompt: Segments | str) -> list[int]:
        text = prompt if isinstance(prompt, str) else prompt.text()
        ids: list[int] = self.whole.encode(text, add_special_tokens=False).ids
        if isinstance(prompt, str):
            return ids
        controls = [self._added[control] for control in prompt.controls]
        if [id for id in ids if id in self._added_ids] == controls:
            return ids
        # The one exception: an added token that a run spells stays text.
        runs = [self._bare.encode(run, add_special_tokens=False).ids for run in prompt.runs]
        return runs[0] + [
            id for control, run in zip(controls, runs[1:], strict=True) for id in (control, *run)
        ]


def compare(
    description: JsonObject, comparisons: int, seed: int
) -> Iterator[tuple[str, bool, Segments | str]]:
    """For each prompt and each way to encode it: the way, whether its ids are right, and the prompt."""
    cuts = safe_cuts(description)
    if cuts is None:
        raise click.ClickException("this tokenizer is never cut, so there is nothing to compare")
    oracle, reference, rng = Oracle(description), Reference(description), random.Random(seed)
    backends: dict[str, Backend] = {"tokenizers": reference}
    if cuts.known_words:
        backends["fastokens"] = Fast(description, reference)
    controls = control_table(reference.whole)
    for _ in range(comparisons):
        prompt = awkward_prompt(rng, oracle.added)
        expected = oracle.ids(prompt)
        pieces = cut_prompt(prompt, cuts, PIECE_CHARS)
        for name, backend in backends.items():
            in_pieces = encode_pieces(pieces, backend, controls, limit=sys.maxsize, parallel=True)
            yield f"{name}, in pieces", in_pieces.ids.tolist() == expected, prompt
            yield f"{name}, inline", encode_small(prompt, backend, controls).ids.tolist() == expected, prompt


@click.command(help=__doc__)
@click.option("--model", help="A hub id or a folder. Default: the V4 tokenizer.")
@click.option("--comparisons", default=6000)
@click.option("--seed", default=0)
def main(model: str | None, comparisons: int, seed: int) -> None:
    description = fetch(model or str(v4_folder())).read_json("tokenizer.json")
    exact: Counter[str] = Counter()
    for way, matched, prompt in compare(description, comparisons, seed):
        exact[way] += matched
        if not matched:
            click.echo(f"{way} differs on {prompt!a}")
    for way, count in exact.items():
        click.echo(f"{way}: {count} of {comparisons} exact")
    sys.exit(any(count < comparisons for count in exact.values()))


if __name__ == "__main__":
    main()
