"""Putting images into a prompt: a token for each in its text, and then each one's full length in its ids."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from gateway.conversation.images import MARK, Omission
from gateway.images.fates import Fate
from gateway.tokens.encoder import Encoded
from gateway.tokens.segments import Segments
from scheduler_bridge.images.stand_ins import stand_ins
from scheduler_bridge.protocol import Ids, PromptImage


class PlacedImages:
    """A rendered prompt whose marks have become image tokens or placeholders. A mark indexes `fates`."""

    def __init__(self, marked: Segments, fates: Sequence[Fate], image_token: str) -> None:
        self.fates = list(fates)
        self._shown: dict[
            int, tuple[int, PromptImage]
        ] = {}  # by control: the index of the fate, and its image
        runs: list[str] = []
        controls: list[str] = []
        for run, control in zip(marked.runs, [*marked.controls, ""], strict=True):
            first, *rest = run.split(MARK)
            texts = [first]
            for index, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
                if isinstance(result := fates[index].result, Omission):
                    texts += result.placeholder, after
                else:
                    self._shown[len(controls)] = index, result
                    runs.append("".join(texts))
                    controls.append(image_token)
                    texts = [after]
            runs.append("".join(texts))
            controls.append(control)
        self.segments = Segments(runs, controls[:-1])
        self.added_tokens = sum([image.tokens - 1 for _, image in self._shown.values()])

    def expand(self, encoded: Encoded, known_tokens: int = 0) -> Encoded:
        """Give each image its stand-ins, and note in `fates` where they are, `known_tokens` further on.

        The control offsets that come back are those of the marked prompt, to which checkpoints refer.
        """
        parts: list[Ids] = []
        offsets: list[int] = []
        start = added = 0
        for control, offset in enumerate(encoded.control_offsets):
            if control not in self._shown:
                offsets.append(offset + added)
                continue
            index, image = self._shown[control]
            placed = replace(image, offset=known_tokens + offset + added)
            self.fates[index] = replace(self.fates[index], result=placed)
            parts += encoded.ids[start:offset], stand_ins(image.digest, image.tokens)
            start, added = offset + 1, added + image.tokens - 1
        ids = np.concatenate([*parts, encoded.ids[start:]])
        ids.flags.writeable = False
        return replace(encoded, ids=ids, control_offsets=offsets)
