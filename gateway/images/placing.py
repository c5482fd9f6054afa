"""Putting images into a prompt: a token for each in its text, and then each one's full length in its ids."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from gateway.conversation.images import MARK, Omission
from gateway.images.fates import Fate
from gateway.tokens.encoder import Encoded
from gateway.tokens.segments import Segments
from scheduler_bridge.images.stand_ins import stand_ins
from scheduler_bridge.images.vision import Vision
from scheduler_bridge.protocol import Ids, PromptImage


class PlacedImages:
    """A rendered prompt whose marks have become image tokens or placeholders. A mark indexes `fates`."""

    def __init__(self, marked: Segments, fates: Sequence[Fate], vision: Vision) -> None:
        self.fates = list(fates)
        self._token_id = vision.token_id
        self._shown: list[tuple[int, PromptImage]] = []  # in the prompt's order, with the index of each fate
        runs: list[str] = []
        controls: list[str] = []
        for run, control in zip(marked.runs, [*marked.controls, ""], strict=True):
            first, *rest = run.split(MARK)
            texts = [first]
            for index, after in zip(map(int, rest[::2]), rest[1::2], strict=True):
                if isinstance(result := fates[index].result, Omission):
                    texts += result.placeholder, after
                else:
                    self._shown.append((index, result))
                    runs.append("".join(texts))
                    controls.append(vision.token)
                    texts = [after]
            runs.append("".join(texts))
            controls.append(control)
        self.segments = Segments(runs, controls[:-1])
        self.added_tokens = sum([image.tokens - 1 for _, image in self._shown])

    def expand(self, encoded: Encoded, known_tokens: int = 0) -> Encoded:
        """Replace each image's one token with all its stand-ins, and note their offset in `fates`.

        That offset is in the whole prompt, which has `known_tokens` before `encoded`. The control offsets
        that come back leave out the image tokens, because checkpoints count only the template's controls.
        """
        positions = np.flatnonzero(encoded.ids == self._token_id)
        parts: list[Ids] = []
        start, added = 0, [0]  # `added[n]` is how many ids the first n images have added
        for position, (index, image) in zip(positions.tolist(), self._shown, strict=True):
            placed = replace(image, offset=known_tokens + position + added[-1])
            self.fates[index] = replace(self.fates[index], result=placed)
            parts += encoded.ids[start:position], stand_ins(image.digest, image.tokens)
            start = position + 1
            added.append(added[-1] + image.tokens - 1)
        ids = np.concatenate([*parts, encoded.ids[start:]])
        ids.flags.writeable = False
        offsets = np.array(encoded.control_offsets, np.intp)
        offsets = offsets[encoded.ids[offsets] != self._token_id]
        offsets += np.take(added, np.searchsorted(positions, offsets))
        return replace(encoded, ids=ids, control_offsets=offsets.tolist())
