"""What the model can take, and what happens to an example that is too long."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from launcher.data.example import Example, TokenSequence
from launcher.data.rows import RowError

DEFAULT_BLOCK_TOKENS = 2048  # a whole context of 128,000 would fit no device


class TooLong(RowError):
    pass


@dataclass(frozen=True)
class Limits:
    vocabulary: int
    max_length: int | None
    overflow: Literal["error", "drop", "truncate"]
    on_invalid: Literal["error", "drop"] = "error"
    is_stated: bool = True
    """`max_length` is the spec's, and not just the model's context."""

    @property
    def block_length(self) -> int:
        """For documents."""
        length = self.max_length or DEFAULT_BLOCK_TOKENS
        return length if self.is_stated else min(length, DEFAULT_BLOCK_TOKENS)

    def _check(self, example: Example) -> None:
        for sequence in example.sequences:
            if b"\1" not in sequence.supervised.tobytes():
                raise RowError(example.origin, "there is no token to learn from. Mend or remove the row.")
            if (largest := sequence.ids.max()) >= self.vocabulary:
                raise RowError(example.origin, f"token id {largest} is past the model's {self.vocabulary} tokens.")

    def fitted(self, example: Example) -> Example | TooLong:
        """The example itself, or a shorter one, if `overflow` allows either."""
        self._check(example)
        longest = max(map(len, example.sequences))
        if self.max_length is None or longest <= self.max_length:
            return example
        last = example.sequences[-1]
        if self.overflow != "truncate":
            remedy = ' Raise it, or set data.overflow to "drop" or "truncate".' * (self.overflow == "error")
            return TooLong(
                example.origin,
                f"{longest} tokens ({last.answer_start} before the answer), but data.max_length is "
                f"{self.max_length}.{remedy}",
            )
        # The references are those of the last answer, which the cut may remove.
        asked = last[:]
        asked.supervised[: last.last_answer.start] = False
        asked = _truncate(asked, self.max_length)
        notes = example.notes | {"prompt_ids": asked.ids[: asked.answer_start].tolist()}
        sequences = tuple(_truncate(sequence, self.max_length) for sequence in example.sequences)
        return replace(example, sequences=sequences, notes=notes, was_cut=True)


def _truncate(sequence: TokenSequence, length: int) -> TokenSequence:
    """Cut the answer's end. If the prompt leaves no room, give the answer up to half and cut the prompt's start."""
    start = sequence.answer_start
    if start < length:
        return sequence[:length]
    stop = min(len(sequence), start + length // 2)
    return sequence[np.r_[0, stop - length + 1 : stop]]  # the first token stays: models lean on their BOS
