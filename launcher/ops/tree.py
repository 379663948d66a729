"""The layout of a prefix tree in a flat row of slots."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Branch:
    """The slots that one sequence adds. They attend to its whole path, which ends with them."""

    slots: slice
    keys: slice  # of `Tree.key_slots`

    @property
    def length(self) -> int:
        return int(self.slots.stop - self.slots.start)

    @property
    def depth(self) -> int:
        """How many tokens it takes over from earlier sequences."""
        return int(self.keys.stop - self.keys.start) - self.length


@dataclass(frozen=True)
class Tree:
    branches: tuple[Branch, ...]
    key_slots: Tensor  # [keys] each branch's path, one after the other

    @classmethod
    def of(cls, paths: list[tuple[NDArray[np.int64], int]]) -> Self:
        """Each path comes with the number of slots at its end that it adds."""
        branches, slots, keys = [], 0, 0
        for path, new in paths:
            branches.append(Branch(slice(slots, slots + new), slice(keys, keys + len(path))))
            slots, keys = slots + new, keys + len(path)
        return cls(tuple(branches), torch.from_numpy(np.concatenate([path for path, _ in paths])))

    def to(self, device: torch.device, *, non_blocking: bool = False) -> Self:
        return replace(self, key_slots=self.key_slots.to(device, non_blocking=non_blocking))

    def path(self, values: Tensor, branch: Branch) -> Tensor:
        """The rows of `values: [slots, ...]` that a branch attends to."""
        return values[self.key_slots[branch.keys]] if branch.depth else values[branch.slots]
