"""What the model can take, and what happens to an example that is too long."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from launcher.data.example import Example, ModelKind, TokenSequence
from launcher.data.rows import RowError
from launcher.spec.objectives import AnyObjective, head_labels

DEFAULT_BLOCK_TOKENS = 2048  # a whole context of 128,000 would fit no device


Layout = Literal["joined", "apart", "class"]
"""The answer follows the prompt, goes to a decoder of its own, or is a class's number."""


def layout_for(kind: ModelKind, objective: AnyObjective) -> Layout:
    return "class" if head_labels(objective) else "joined" if kind == "decoder" else "apart"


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
    layout: Layout = "joined"

    def length(self, sequence: TokenSequence) -> int:
        if self.layout == "apart":
            return max(sequence.answer_start, len(sequence) - sequence.answer_start)
        return len(sequence) - (self.layout == "class")

    @property
    def block_length(self) -> int:
        """For documents."""
        length = self.max_length or DEFAULT_BLOCK_TOKENS
        return length if self.is_stated else min(length, DEFAULT_BLOCK_TOKENS)

    def _check(self, example: Example) -> None:
        for sequence in example.sequences:
            if b"\1" not in sequence.supervised.tobytes():
                raise RowError(example.origin, "there is no token to learn from. Mend or remove the row.")
            if (largest := sequence.ids[: len(sequence) - (self.layout == "class")].max()) >= self.vocabulary:
                raise RowError(example.origin, f"token id {largest} is past the model's {self.vocabulary} tokens.")

    def fitted(self, example: Example) -> Example | TooLong:
        """The example itself, or a shorter one, if `overflow` allows either."""
        self._check(example)
        longest = max(map(self.length, example.sequences))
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
        if self.layout == "apart":
            return replace(
                example, sequences=tuple(_cut_apart(one, self.max_length) for one in example.sequences), was_cut=True
            )
        # The references are those of the last answer, which the cut may remove.
        asked = last[:]
        asked.supervised[: last.last_answer.start] = False
        [asked] = _truncated([asked], self.max_length)
        notes = example.notes | {"prompt_ids": asked.ids[: asked.answer_start].tolist()}
        return replace(example, sequences=_truncated(example.sequences, self.max_length), notes=notes, was_cut=True)


def _truncated(sequences: Sequence[TokenSequence], length: int) -> tuple[TokenSequence, ...]:
    """Cut the answers' ends. If their prompt leaves no room, give them up to half and cut the prompt's start."""
    start = sequences[0].answer_start
    if start < length - (length // 2 if sequences[1:] else 0):  # a pair needs room in which to differ
        return tuple(sequence[:length] for sequence in sequences)
    stop = min(max(map(len, sequences)), start + length // 2)
    # The first token stays: models lean on their BOS.
    return tuple(one[np.r_[0, max(1, stop - length + 1) : min(stop, len(one))]] for one in sequences)


def _cut_apart(sequence: TokenSequence, length: int) -> TokenSequence:
    """Each loses its end. The prompt keeps the token that closes it."""
    start = sequence.answer_start
    return sequence[np.r_[: min(start, length) - 1, start - 1 : min(len(sequence), start + length)]]
