"""One example, as tokens."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

UNSUPERVISED = -100


ModelKind = Literal["decoder", "encoder", "encoder_decoder"]
Unit = Literal["row", "line", "instance"]


class Origin(NamedTuple):
    file: str
    row: int
    unit: Unit = "row"

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.row}"


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    """True for the tokens that the model learns to predict. Never the first: nothing comes before it."""

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> Self:
        return cls.with_answers(prompt + answer, [(len(prompt), len(prompt) + len(answer))])

    @classmethod
    def with_answers(cls, ids: list[int], answers: list[tuple[int, int]]) -> Self:
        """`answers` are where each starts and stops."""
        supervised = np.zeros(len(ids), np.bool_)
        for start, stop in answers:
            supervised[max(1, start) : stop] = True
        return cls(np.array(ids, dtype=np.int32), supervised)

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | NDArray[np.intp]) -> "TokenSequence":
        supervised = self.supervised[index].copy()
        supervised[:1] = False
        return TokenSequence(self.ids[index], supervised)

    @property
    def key(self) -> int:
        """A hash of its tokens, and of which are supervised."""
        return xxh3_64_intdigest(self.ids.tobytes() + self.supervised.tobytes())

    @property
    def labels(self) -> NDArray[np.int32]:
        return np.where(self.supervised, self.ids, np.int32(UNSUPERVISED))

    @property
    def inputs(self) -> NDArray[np.int32]:
        """The tokens that the model has to read: those before the last supervised one."""
        return self.ids[: len(self.ids) - 1 - int(self.supervised[::-1].argmax())]

    @property
    def answer_start(self) -> int:
        return int(self.supervised.argmax())

    @property
    def last_answer(self) -> slice:
        marks = self.supervised.tobytes()
        stop = marks.rfind(1) + 1
        return slice(marks.rfind(0, 0, stop) + 1, stop)


@dataclass(frozen=True, eq=False)
class Example:
    """What `train.batch_size` counts. Its sequences always share a micro-batch."""

    sequences: tuple[TokenSequence, ...]
    origin: Origin
    notes: dict[str, Any] = field(default_factory=dict)
    """For scoring a generated answer: its `references`, and perhaps an `id`, a `task` and a `category`. With no
    such key the reference is the supervised text, and with an empty list no answer is generated."""
    follows: bool = False
    """It is a further turn of the conversation in the example before, so the two are best kept in one step."""
    was_cut: bool = False

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))
