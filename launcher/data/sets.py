"""Sets of examples from several sources, and the share that is held out of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from launcher.data.cache import CachedSource
from launcher.data.example import Example
from launcher.errors import InputError
from launcher.files import json_digest


@dataclass(frozen=True)
class Part:
    cached: CachedSource
    chosen: NDArray[np.intp] | None = None
    """None for all of its examples."""

    def __len__(self) -> int:
        return len(self.cached if self.chosen is None else self.chosen)


class ExampleSet:
    """Several sources, one after the other."""

    def __init__(self, parts: Sequence[Part], digest: str) -> None:
        self.parts, self.digest = parts, digest
        self._starts = np.cumsum([0, *map(len, parts)])

    @classmethod
    def of(cls, sources: Sequence[CachedSource]) -> Self:
        return cls([Part(source) for source in sources], json_digest([source.summary["digest"] for source in sources]))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        which = int(self._starts.searchsorted(index, side="right")) - 1
        part, own = self.parts[which], int(index - self._starts[which])
        return part.cached[own if part.chosen is None else int(part.chosen[own])]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def each(self, fact: str) -> list[Any]:
        return [part.cached.summary[fact] for part in self.parts]

    def column(self, name: str) -> np.ndarray:
        """One field of `chunks.INDEX`, for every example."""
        columns = ((part.cached.index[name], part.chosen) for part in self.parts)
        return np.concatenate([column if chosen is None else column[chosen] for column, chosen in columns])

    def longest(self) -> Example:
        return self[int(self.column("tokens").argmax())]

    def keys(self, name: str) -> np.ndarray:
        """One for each conversation, row or block."""
        return self.column(name)[~self.column("follows")]

    def split(self, fraction: float) -> tuple["ExampleSet", "ExampleSet"]:
        """What is left, and about `fraction` of the rows. Content decides, so all copies of a row fall on one side."""
        wanted = max(1, round(fraction * len(self.keys("whole_key"))))
        # By prompt, so that other answers to a held-out prompt are not trained on, unless too many rows share one.
        for name, least in (("prompt_key", wanted / 2), ("whole_key", 1)):
            keys, counts = np.unique(self.keys(name), return_counts=True)
            small = counts <= max(wanted, counts.min())
            taken = keys[small][: max(1, int(np.cumsum(counts[small]).searchsorted(wanted, side="right")))]
            held = np.isin(self.column(name), taken)
            total = int(counts[np.isin(keys, taken)].sum())
            if len(taken) < len(keys) and total >= least and (total <= 2 * wanted or name == "whole_key"):
                return self._only(~held, self.digest), self._only(held, json_digest([self.digest, fraction]))
        raise InputError("data.eval_fraction: the data has too few different rows to hold some out. Remove it.")

    def _only(self, kept: NDArray[np.bool_], digest: str) -> "ExampleSet":
        shares = np.split(kept, self._starts[1:-1])
        parts = [Part(part.cached, np.flatnonzero(share)) for part, share in zip(self.parts, shares, strict=True)]
        return ExampleSet([part for part in parts if len(part)], digest)


def overlap(held_out: ExampleSet, train: ExampleSet, key: str) -> int:
    """How many of its rows have the same key as a training row."""
    own, others = held_out.keys(key), train.keys(key)
    known = np.unique(own)
    shared = others[known[known.searchsorted(others).clip(max=len(known) - 1)] == others]
    return int(np.isin(own, shared).sum())
