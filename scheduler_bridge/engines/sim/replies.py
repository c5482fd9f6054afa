"""What `sim` says: scripted replies, or filler words."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
from tokenizers import Tokenizer
from xxhash import xxh3_64_intdigest

from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Count, Ids

FILLER = " the water flows from a still pool through gates and down long pipes to turn great wheels below"
THINK_CLOSE = "</think>"
_SHAPE = '{"text": "..."} or {"ids": [...]}'


class _Line(msgspec.Struct):
    text: str | None = None
    ids: list[Count] | None = None


def _read_script(path: Path, tokenizer: Tokenizer, vocab_size: int) -> list[list[int]]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"--sim-replies {path} must be a UTF-8 file: {error}") from error
    replies = []
    for number, text in enumerate(lines, 1):
        if not text.strip():
            continue
        try:
            line = msgspec.json.decode(text, type=_Line)
        except msgspec.DecodeError as error:
            raise StartupError(f"{path}, line {number}: expected {_SHAPE}; {error}") from error
        if (line.text is None) == (line.ids is None):
            raise StartupError(f"{path}, line {number}: expected either {_SHAPE}")
        ids = line.ids or tokenizer.encode(line.text or "", add_special_tokens=False).ids
        if ids and max(ids) >= vocab_size:
            raise StartupError(f"{path}, line {number}: ids run from 0 to {vocab_size - 1}, not {max(ids)}")
        replies.append(ids)
    if not replies:
        raise StartupError(f"--sim-replies {path} is empty; write one {_SHAPE} on each line")
    return replies


class Replies:
    """A new request gets the script's next reply. A resumed one gets the reply that it had begun."""

    def __init__(self, files: ModelFiles, script: Path | None) -> None:
        tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        self.filler = tokenizer.encode(FILLER, add_special_tokens=False).ids
        self._end = sorted(files.eos_ids)[:1]
        self._think_close = files.added_tokens.get(THINK_CLOSE)
        self._script = _read_script(script, tokenizer, files.vocab_size) if script else []
        self._turns = itertools.cycle(self._script)

    def reply_to(self, ids: Ids, resumed: int) -> Iterator[int]:
        """An endless reply, less the `resumed` ids that have been generated already."""
        prompt, said = ids[: len(ids) - resumed], ids[len(ids) - resumed :].tolist()
        scripted = self._scripted(said) + self._end if self._script else []
        return itertools.islice(itertools.chain(scripted, self._filler_for(prompt)), resumed, None)

    def without_forbidden(self, reply: Iterator[int], logit_bias: dict[int, float]) -> Iterator[int]:
        """A word stands in for each id that has the lowest bias."""
        return (self.filler[0] if logit_bias.get(each) == -100 else each for each in reply)

    def _scripted(self, said: list[int]) -> list[int]:
        if not said:
            return next(self._turns)
        for reply in self._script:
            if len(reply) > len(said) and reply[: len(said)] == said:
                return reply
        for reply in self._script:
            if (reply + self._end)[: len(said)] == said[: len(reply) + 1]:
                return reply
        if self._think_close not in said:
            return next(self._turns)
        # The gateway closed the reasoning early. Answer from the reply whose reasoning began so.
        thought = said[: said.index(self._think_close)]
        begun = [
            each for each in self._script if each[: len(thought)] == thought and self._think_close in each
        ]
        reply = begun[0] if begun else next(self._turns)
        answer = reply[reply.index(self._think_close) + 1 :] if self._think_close in reply else reply
        return [*thought, self._think_close, *answer]

    def _filler_for(self, prompt: Ids) -> Iterator[int]:
        seed = xxh3_64_intdigest(prompt.data)
        for position in itertools.count():
            yield self.filler[hash((seed, position)) % len(self.filler)]
