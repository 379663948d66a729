"""What the model can take, and what happens to an example that is too long."""

from dataclasses import dataclass
from typing import Literal, assert_never

import numpy as np

from launcher.data.example import Example, TokenSequence
from launcher.data.rows import RowError


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    max_length: int | None
    overflow: Literal["error", "drop", "truncate"]

    def apply(self, example: Example) -> Example | None:
        """The example itself, a shorter one, or None if it is dropped."""
        for sequence in example.sequences:
            if not sequence.supervised.any():
                raise RowError(example.origin, "there is no token to learn from. Mend or remove the row.")
            if (largest := sequence.ids.max()) >= self.vocabulary:
                raise RowError(example.origin, f"token id {largest} is past the model's {self.vocabulary} tokens.")
        longest = max(map(len, example.sequences))
        if self.max_length is None or longest <= self.max_length:
            return example
        match self.overflow:
            case "error":
                raise RowError(
                    example.origin,
                    f"{longest} tokens ({example.sequences[-1].answer_start} before the answer), but data.max_length "
                    f'is {self.max_length}. Raise it, or set data.overflow to "drop" or "truncate".',
                )
            case "drop":
                return None
            case "truncate":
                return Example(tuple(_truncate(s, self.max_length) for s in example.sequences), example.origin)
        assert_never(self.overflow)


def _truncate(sequence: TokenSequence, length: int) -> TokenSequence:
    """Cut the answer's end. If the prompt leaves no room, give the answer up to half and cut the prompt's start."""
    start = sequence.answer_start
    if start < length:
        return sequence[:length]
    stop = min(len(sequence), start + length // 2)
    return sequence[np.r_[0, stop - length + 1 : stop]]  # the first token stays: models lean on their BOS
