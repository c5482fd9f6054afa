"""A prompt as the encoder takes it."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Segments:
    """`runs[0]`, `controls[0]`, `runs[1]` and so on, ending with a run. A run may be empty.

    A control is one added token. A run is plain text, even where it spells an added token.
    """

    runs: list[str]
    controls: list[str]

    @staticmethod
    def join(parts: Iterable["Segments"]) -> "Segments":
        """Extends the first part."""
        whole, *others = parts
        for part in others:
            whole.runs[-1] += part.runs[0]
            whole.runs.extend(part.runs[1:])
            whole.controls.extend(part.controls)
        return whole

    def text(self) -> str:
        return "".join(run + control for run, control in zip(self.runs, [*self.controls, ""], strict=True))
