"""The keys and values of a group of prompts, for generating one token after another."""

from collections.abc import Sequence
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.ops.attention import AttentionOptions, tree_attention
from launcher.ops.tree import Tree, moved
from launcher.plan.kernels import Kernels

ROOM = 64  # columns that are added at a time


class Attention:
    """How each layer of one pass attends. Tensors are `[slots, heads, dim]`."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        return tree_attention(query, key, value, tree, options, kernels)


class KeyValues:
    """For each layer, keys and values as `[rows, key heads, columns, dim]`. All rows end in the same column."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.end = max(lengths)
        self.starts = moved(self.end - torch.tensor(lengths), device)
        self.layers: list[list[Tensor]] = []

    @property
    def is_full(self) -> bool:
        return self.end == self.layers[0][0].shape[2]

    def keep(self, rows: Sequence[int]) -> None:
        """Drop the other rows, and make room for further tokens."""
        kept = moved(torch.tensor(rows), self.starts.device)
        first = int(self.starts[kept].min())
        for states in self.layers:
            states[:] = (F.pad(old[kept, :, first : self.end], (0, 0, 0, ROOM)) for old in states)
        self.starts, self.end = self.starts[kept] - first, self.end - first


class Filling(Attention):
    """A pass over whole prompts, whose keys and values go into `rows`. `paths` are each prompt's slots."""

    def __init__(self, store: KeyValues, rows: Sequence[int], paths: Sequence[np.ndarray]) -> None:
        self._store, self._layer = store, count()
        lengths = [len(path) for path in paths]
        places = (np.repeat(rows, lengths), np.concatenate([np.arange(store.end - n, store.end) for n in lengths]))
        self._rows, self._columns, self._slots = (
            moved(torch.from_numpy(index), store.starts.device) for index in (*places, np.concatenate(paths))
        )

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        store, layer = self._store, next(self._layer)
        if layer == len(store.layers):
            store.layers.append(
                [x.new_zeros(len(store.starts), x.shape[1], store.end + ROOM, x.shape[2]) for x in (key, value)]
            )
        for stored, new in zip(store.layers[layer], (key, value), strict=True):
            stored[self._rows, :, self._columns] = new[self._slots]
        return super().__call__(query, key, value, tree, options, kernels)


class Extending(Attention):
    """A pass over one new token for each row."""

    def __init__(self, store: KeyValues) -> None:
        self._store, self._layer = store, count()
        self._masks: dict[int, Tensor] = {}
        store.end += 1

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        store, end = self._store, self._store.end
        first = max(0, end - options.window) if options.window else 0
        keys, values = (stored[:, :, first:end] for stored in store.layers[next(self._layer)])
        keys[:, :, -1], values[:, :, -1] = key, value
        if first not in self._masks:
            padding = torch.arange(first, end, device=key.device) < store.starts[:, None, None, None]
            self._masks[first] = torch.zeros_like(padding, dtype=query.dtype).masked_fill_(padding, -torch.inf)
        grouped = query.unflatten(1, (key.shape[1], -1))  # the heads that share a key head stand in for queries
        with torch.autocast(query.device.type, enabled=False):
            if cap := options.softcap:
                scores = torch.tanh((grouped @ keys.mT).float() * (options.scale / cap)) * cap + self._masks[first]
                return (scores.softmax(-1).to(values.dtype) @ values).flatten(1, 2)
            return F.scaled_dot_product_attention(
                grouped, keys, values, self._masks[first], scale=options.scale
            ).flatten(1, 2)
