"""The layout of a prefix tree in a flat row of slots."""

from dataclasses import dataclass
from functools import cached_property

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


class Tree:
    """One branch for each sequence that adds slots. Keys may have `past` rows before the slots' own."""

    def __init__(self, branches: list[Branch], past: int = 0) -> None:
        self.branches, self.past = branches, past

    @cached_property
    def slots(self) -> int:
        return int(self.branches[-1].slots.stop)
