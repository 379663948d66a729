"""Cutting a prefix tree into blocks of queries, each with the keys that it can see."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from launcher.ops.tree import Branch, Ranges, Tree, cut, extended, indices, moved, size_of

BLOCK_QUERIES = {"cpu": 128, "cuda": 1024}
KEY_MULTIPLE = 32  # a CPU's softmax handles what is left over one value at a time


@dataclass(frozen=True)
class Block:
    slots: slice
    keys: Ranges
    filler: int
    """Masked columns after the keys."""
    masks: tuple[tuple[slice, Tensor], ...]
    """For the columns that some query must not see: `[queries, 1, columns]` to add to the scores."""

    @property
    def length(self) -> int:
        return int(self.slots.stop - self.slots.start)


@lru_cache(maxsize=8)  # every layer of a pass asks for the same
def blocks_of(
    tree: Tree, window: int | None, dtype: torch.dtype, device: torch.device, causal: bool = True
) -> list[Block]:
    size = BLOCK_QUERIES[device.type]
    groups: list[list[Branch]] = []
    for run in (run for branch in tree.branches for run in _runs(branch, size, causal)):
        # Short branches share a block: one larger product beats several small ones, though it masks more.
        if groups and run.slots.stop - groups[-1][0].slots.start <= size * (2 if run.depth > 2 * size else 1):
            groups[-1].append(run)
        else:
            groups.append([run])
    return [_block(group, window, dtype, device, causal) for group in groups]


def _runs(branch: Branch, size: int, causal: bool) -> Iterator[Branch]:
    starts = range(0, max(1, branch.length - size // 4), size)  # a short rest joins the run before it
    for start, stop in zip(starts, [*starts[1:], branch.length], strict=True):
        slots = slice(branch.slots.start + start, branch.slots.start + stop)
        yield Branch(slots, cut(branch.path, 0, branch.depth + stop) if causal else branch.path)


def _block(runs: list[Branch], window: int | None, dtype: torch.dtype, device: torch.device, causal: bool) -> Block:
    firsts = [max(0, run.depth - window + 1) if window else 0 for run in runs]
    paths = [cut(run.path, first, size_of(run.path)) for run, first in zip(runs, firsts, strict=True)]
    keys: Ranges = ()
    for part in sorted((part for path in paths for part in path), key=lambda part: part.start):
        covered = keys[-1].stop if keys else 0
        keys = extended(keys, slice(max(part.start, covered), max(part.stop, covered)))
    rows, filler = indices(keys), -size_of(keys) % KEY_MULTIPLE

    # The depth of each key on each run's path. A key that is not on it lies in the far future.
    depths = np.full((len(runs), len(rows) + filler), np.iinfo(np.int32).max)
    for own, path, first in zip(depths, paths, firsts, strict=True):
        own[np.searchsorted(rows, indices(path))] = first + np.arange(size_of(path)) if causal else 0
    ends = np.array([[run.depth * causal, run.depth * causal + run.length - 1] for run in runs])
    early = depths <= ends[:, 1:] - window if window else np.zeros_like(depths, dtype=bool)
    columns = np.flatnonzero((early | (depths > ends[:, :1])).any(0))

    masks = []
    queries = np.concatenate([np.arange(first, last + 1) for first, last in ends])[:, None]
    for cluster in np.split(columns, np.flatnonzero(np.diff(columns) > KEY_MULTIPLE) + 1) if len(columns) else ():
        span = slice(cluster[0] // KEY_MULTIPLE * KEY_MULTIPLE, cluster[-1] + 1)
        behind = queries - np.repeat(depths[:, span], [run.length for run in runs], axis=0)
        hidden = moved(torch.from_numpy((behind < 0) | (behind >= (window or np.inf))), device)
        masks.append((span, torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)[:, None]))
    return Block(slice(runs[0].slots.start, runs[-1].slots.stop), keys, filler, tuple(masks))
