"""What `sim` says: scripted replies, or filler words."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import msgspec
from tokenizers import Tokenizer
from xxhash import xxh3_64_intdigest

from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import Ids

FILLER = " the water flows from a still pool through gates and down long pipes to turn great wheels below"


class _Line(msgspec.Struct):
    text: str


def _read_script(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise StartupError(f"--sim-replies {path} must be a UTF-8 file: {error}") from error
    texts = []
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                texts.append(msgspec.json.decode(line, type=_Line).text)
        except msgspec.DecodeError as error:
            raise StartupError(f'{path}, line {number}: expected {{"text": "..."}}; {error}') from error
    if not texts:
        raise StartupError(f'--sim-replies {path} is empty; write one {{"text": "..."}} on each line')
    return texts


class Replies:
    def __init__(self, files: ModelFiles, script: Path | None) -> None:
        texts = _read_script(script) if script else []
        tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        self.filler = tokenizer.encode(FILLER, add_special_tokens=False).ids
        end = sorted(files.eos_ids)[:1]
        self._script = [tokenizer.encode(text, add_special_tokens=False).ids + end for text in texts]
        self._turns = itertools.cycle(self._script)

    def reply_to(self, ids: Ids, resumed: int) -> Iterator[int]:
        """An endless reply, less the `resumed` ids that another scheduler has given already."""
        prompt, said = ids[: len(ids) - resumed], ids[len(ids) - resumed :].tolist()
        scripted: list[int] = []
        if self._script:
            begun = [reply for reply in self._script if said and reply[:resumed] == said[: len(reply)]]
            scripted = begun[0] if begun else next(self._turns)
        return itertools.islice(itertools.chain(scripted, self._filler_for(prompt)), resumed, None)

    def _filler_for(self, prompt: Ids) -> Iterator[int]:
        seed = xxh3_64_intdigest(prompt.data)
        for position in itertools.count():
            yield self.filler[hash((seed, position)) % len(self.filler)]
