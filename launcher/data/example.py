"""One example, as tokens."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

UNSUPERVISED = -100


@dataclass(frozen=True)
class Origin:
    file: str
    row: int
    unit: str = "row"
    """`line` where the number is a line of the file."""

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.row}"


@dataclass(frozen=True, eq=False)
class TokenSequence:
    ids: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    """True for the tokens that the model learns to predict. Never the first: nothing comes before it."""

    @classmethod
    def of(cls, prompt: list[int], answer: list[int]) -> Self:
        ids = np.array(prompt + answer, dtype=np.int32)
        return cls(ids, np.arange(len(ids)) >= max(1, len(prompt)))

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: slice | NDArray[np.intp]) -> "TokenSequence":
        supervised = self.supervised[index].copy()
        supervised[:1] = False
        return TokenSequence(self.ids[index], supervised)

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


@dataclass(frozen=True, eq=False)
class Example:
    """What `train.batch_size` counts. Its sequences always share a micro-batch."""

    sequences: tuple[TokenSequence, ...]
    origin: Origin

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))
