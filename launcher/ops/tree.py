"""The layout of a prefix tree in a flat row of slots."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

Ranges = tuple[slice, ...]


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """From pinned memory, as any other copy waits for all that the GPU has queued."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def size_of(ranges: Ranges) -> int:
    return sum(part.stop - part.start for part in ranges)


def cut(ranges: Ranges, start: int, stop: int) -> Ranges:
    """Items `start` to `stop` of the ranges laid end to end."""
    kept, offset = [], 0
    for part in ranges:
        low, high = max(part.start, part.start + start - offset), min(part.stop, part.start + stop - offset)
        if low < high:
            kept.append(slice(low, high))
        offset += part.stop - part.start
    return tuple(kept)


def extended(ranges: Ranges, part: slice) -> Ranges:
    if ranges and ranges[-1].stop == part.start:
        return (*ranges[:-1], slice(ranges[-1].start, part.stop))
    return (*ranges, part) if part.stop > part.start else ranges


def indices(ranges: Ranges) -> np.ndarray:
    return np.concatenate([np.arange(part.start, part.stop) for part in ranges])


@dataclass(frozen=True)
class Branch:
    """Slots in a row, and the keys that they attend to, which end with their own."""

    slots: slice
    path: Ranges

    @property
    def length(self) -> int:
        return int(self.slots.stop - self.slots.start)

    @property
    def depth(self) -> int:
        """How many tokens come before its first."""
        return size_of(self.path) - self.length


@dataclass(frozen=True)
class VariableLengths:
    """A tree as flash attention takes it: each branch with its own copy of its path."""

    key_rows: Tensor | None  # [keys]; None if the keys are in place already
    query_starts: Tensor  # [branches + 1] int32
    key_starts: Tensor  # [branches + 1] int32
    longest_query: int
    longest_key: int


class Tree:
    """One branch for each sequence that adds slots. Keys may have `past` rows before the slots' own."""

    def __init__(self, branches: list[Branch], past: int = 0) -> None:
        self.branches, self.past = branches, past
        self._lengths: dict[torch.device, VariableLengths] = {}

    @cached_property
    def slots(self) -> int:
        return int(self.branches[-1].slots.stop)

    def variable_lengths(self, device: torch.device) -> VariableLengths:
        if device not in self._lengths:
            queries, keys = [b.length for b in self.branches], [size_of(b.path) for b in self.branches]

            rows = torch.from_numpy(indices(tuple(part for branch in self.branches for part in branch.path)))
            starts = [
                moved(torch.tensor([0, *accumulate(sizes)], dtype=torch.int32), device) for sizes in (queries, keys)
            ]
            self._lengths[device] = VariableLengths(
                None if all(b.path == (b.slots,) for b in self.branches) else moved(rows, device),
                starts[0],
                starts[1],
                max(queries),
                max(keys),
            )
        return self._lengths[device]
