"""The keys and values of a group of prompts, for generating one token after another."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import count

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.ops.attention import AttentionOptions, tree_attention
from launcher.ops.tree import Tree, moved
from launcher.plan.kernels import Kernels

ROOM = 64  # columns that are added at a time
ANY_LENGTH = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # cuDNN would plan anew for each token


class Attention:
    """How each layer of one pass attends. Tensors are `[slots, heads, dim]`."""

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        return tree_attention(query, key, value, tree, options, kernels)


class Continuing(Attention):
    """A pass over one sequence that follows the keys and values in `layers`. Its first `kept` slots are added there."""

    def __init__(self, layers: list[list[Tensor]], kept: int) -> None:
        self._layers, self._kept, self._layer = layers, kept, count()

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        if (layer := next(self._layer)) == len(self._layers):
            self._layers.append([key[:0], value[:0]])
        key, value = (torch.cat(parts) for parts in zip(self._layers[layer], (key, value), strict=True))
        self._layers[layer] = [states[: tree.past + self._kept] for states in (key, value)]
        return super().__call__(query, key, value, tree, options, kernels)


class KeyValues:
    """For each layer, keys and values as `[rows, key heads, columns, dim]`. All rows end in the same column."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.end = max(lengths)
        self.starts = moved(self.end - torch.tensor(lengths), device)
        self.layers: list[list[Tensor]] = []

    @property
    def room(self) -> int:
        return self.layers[0][0].shape[2] - self.end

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
    """A pass over `width` new tokens for each row, one row after the other."""

    def __init__(self, store: KeyValues, width: int = 1) -> None:
        self._store, self._width, self._layer = store, width, count()
        self._masks: dict[int | None, Tensor] = {}
        store.end += width

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels
    ) -> Tensor:
        end, width, window = self._store.end, self._width, options.window
        first = max(0, end - width + 1 - window) if window else 0
        keys, values = (stored[:, :, first:end] for stored in self._store.layers[next(self._layer)])
        rows, key_heads, _, size = keys.shape
        for stored, new in ((keys, key), (values, value)):
            stored[:, :, -width:] = new.view(rows, width, key_heads, -1).transpose(1, 2)
        # The heads that share a key head stand in for further queries.
        grouped = query.view(rows, width, key_heads, -1, size).transpose(1, 2).flatten(2, 3)
        if (mask := self._masks.get(window)) is None:
            mask = self._masks[window] = self._mask(first, window, grouped)
        with torch.autocast(query.device.type, enabled=False):
            if cap := options.softcap:
                scores = torch.tanh((grouped @ keys.mT).float() * (options.scale / cap)) * cap + mask
                output = scores.softmax(-1).to(values.dtype) @ values
            else:
                with sdpa_kernel(ANY_LENGTH) if query.is_cuda else nullcontext():
                    output = F.scaled_dot_product_attention(grouped, keys, values, mask, scale=options.scale)
        return output.unflatten(2, (width, -1)).transpose(1, 2).reshape(*query.shape[:2], -1)

    def _mask(self, first: int, window: int | None, grouped: Tensor) -> Tensor:
        """`[rows, 1, queries, keys]`"""
        columns = torch.arange(first, self._store.end, device=grouped.device)
        own = columns[-self._width :, None].repeat_interleave(grouped.shape[2] // self._width, 0)
        hidden = (columns < self._store.starts[:, None, None, None]) | (columns > own)
        if window:
            hidden |= columns <= own - window
        return torch.zeros_like(hidden, dtype=grouped.dtype).masked_fill_(hidden, -torch.inf)
