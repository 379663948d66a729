"""Causal attention over a prefix tree: flash attention where it applies, and blocks of plain products elsewhere."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.ops.attention_blocks import KEY_MULTIPLE, Block, blocks_of
from launcher.ops.flash import flash_attention, is_long_rectangle, lengths_of, rectangle_attention
from launcher.ops.tree import Tree
from launcher.plan.kernels import Kernels
from launcher.plan.memory import MOST_KEYS_KEPT


class DistanceBias:
    """A frozen term for each head and each distance from query to key, within one flat row."""

    def __init__(self, table: Tensor) -> None:
        """`table: [heads, 2 * reach + 1]`. Its ends serve all greater distances."""
        self._table = table.detach()
        self._blocks: dict[int, Tensor] = {}

    def of(self, block: Block, dtype: torch.dtype) -> Tensor:
        """`[heads, queries, keys]`, the same for every layer."""
        if block.slots.start not in self._blocks:
            reach, first, device = self._table.shape[1] // 2, block.keys[0].start, self._table.device
            keys = torch.arange(first, block.keys[-1].stop + block.filler, device=device)
            distances = keys - torch.arange(block.slots.start, block.slots.stop, device=device)[:, None]
            self._blocks[block.slots.start] = self._table.to(dtype)[:, distances.clamp(-reach, reach) + reach]
        return self._blocks[block.slots.start]


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    causal: bool = True
    """Otherwise a token sees all of its path."""
    bias: DistanceBias | None = None


def tree_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernels: Kernels | None = None
) -> Tensor:
    """`query: [slots, heads, dim]`; `key`, `value: [past + slots, key heads, dim]`. Returns `[slots, heads, dim]`."""
    plain = not (options.softcap or options.dropout or options.bias) and query.shape[-1] == value.shape[-1]
    with torch.autocast(query.device.type, enabled=False):
        if kernels and kernels.flash and plain and query.dtype != torch.float32:
            if not options.window and len(key) == len(query) and is_long_rectangle(tree):
                return rectangle_attention(query, key, value, len(tree.branches), options.scale, options.causal)
            lengths = lengths_of(tree, query.device)
            return flash_attention(query, key, value, lengths, options.scale, options.window, options.causal)
        if kernels and kernels.wide_scores:
            return _BlockedAttention.apply(query.float(), key.float(), value.float(), tree, options).to(query.dtype)
        return _BlockedAttention.apply(query, key, value, tree, options)


class _Operands:
    """One block's at a time. The query heads that share a key head are stacked into one product."""

    def __init__(self, key: Tensor, value: Tensor, options: AttentionOptions, seed: int) -> None:
        self.key_heads, self.options, self.seed = key.shape[1], options, seed
        # [key heads, keys, dim], and zeros to fill a block up with
        self._states = [(x.transpose(0, 1), x.new_zeros(x.shape[1], KEY_MULTIPLE, x.shape[2])) for x in (key, value)]

    def grouped(self, states: Tensor) -> Tensor:
        """A view of `[slots, heads, dim]` as `[key heads, slots, group, dim]`."""
        return states.unflatten(1, (self.key_heads, -1)).transpose(0, 1)

    def keys_and_values(self, block: Block) -> list[Tensor]:
        return [
            torch.cat([*(states[:, part] for part in block.keys), zeros[:, : block.filler]], 1)
            for states, zeros in self._states
        ]

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Scaled before it is rounded."""
        result = first.new_empty(len(first), first.shape[1], second.shape[2])
        return result.baddbmm_(first, second, beta=0, alpha=self.options.scale)

    def weights(self, queries: Tensor, keys: Tensor, block: Block) -> tuple[Tensor, Tensor | None]:
        """The attention weights, and the slope of the cap on the scores."""
        scores, slope = self.product(queries, keys.mT), None
        if cap := self.options.softcap:
            scores = (scores / cap).tanh_()
            slope = 1 - scores * scores
            scores *= cap
        if self.options.bias:
            scores += self.options.bias.of(block, scores.dtype)
        for columns, mask in block.masks:
            _by_slot(scores, block)[..., columns].add_(mask)
        return torch.softmax(scores, -1, out=scores), slope

    def dropped(self, weights: Tensor, block: Block) -> Tensor:
        """With the same mask in both passes."""
        if not (share := self.options.dropout):
            return weights
        generator = torch.Generator(weights.device).manual_seed(self.seed + block.slots.start)
        return weights * torch.empty_like(weights).bernoulli_(1 - share, generator=generator) / (1 - share)


def _stacked(grouped: Tensor, block: Block) -> Tensor:
    """`[key heads, queries * group, dim]`"""
    return grouped[:, block.slots].clone(memory_format=torch.contiguous_format).flatten(1, 2)


def _by_slot(stacked: Tensor, block: Block) -> Tensor:
    return stacked.view(len(stacked), block.length, -1, stacked.shape[2])


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
        ctx.blocks, ctx.options = blocks_of(tree, options.window, query.dtype, query.device, options.causal), options
        ctx.seed = int(torch.randint(2**31, ())) if options.dropout else 0
        operands = _Operands(key, value, options, ctx.seed)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        query, grouped_output = operands.grouped(query), operands.grouped(output)
        kept: list[Tensor | None] = []
        for block in ctx.blocks:
            queries, (keys, values) = _stacked(query, block), operands.keys_and_values(block)
            weights, slope = operands.weights(queries, keys, block)
            keeps = slope is None and keys.shape[1] <= MOST_KEYS_KEPT[query.device.type]
            kept += [queries, weights if keeps else None]
            grouped_output[:, block.slots] = _by_slot(torch.bmm(operands.dropped(weights, block), values), block)
        ctx.save_for_backward(key, value, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        key, value, *kept = ctx.saved_tensors
        operands = _Operands(key, value, ctx.options, ctx.seed)
        d_query = key.new_empty(*outer.shape[:2], key.shape[2])
        outer, grouped_d_query = operands.grouped(outer), operands.grouped(d_query)
        sums = [key.new_zeros(states.transpose(0, 1).shape, dtype=torch.float32) for states in (key, value)]
        for block, queries, weights in zip(ctx.blocks, kept[::2], kept[1::2], strict=True):
            d_output, (keys, values) = _stacked(outer, block), operands.keys_and_values(block)
            weights, slope = operands.weights(queries, keys, block) if weights is None else (weights, None)
            d_values = torch.bmm(operands.dropped(weights, block).mT, d_output)
            d_weights = operands.dropped(torch.bmm(d_output, values.mT), block)
            d_scores = torch._softmax_backward_data(d_weights, weights, -1, weights.dtype)
            if slope is not None:
                d_scores *= slope
            grouped_d_query[:, block.slots] = _by_slot(operands.product(d_scores, keys), block)
            sizes = [*(part.stop - part.start for part in block.keys), block.filler]
            for total, share in zip(sums, (operands.product(d_scores.mT, queries), d_values), strict=True):
                for part, rows in zip(block.keys, share.split(sizes, 1), strict=False):
                    total[:, part].add_(rows)
        d_key, d_value = (total.transpose(0, 1).to(key.dtype, memory_format=torch.contiguous_format) for total in sums)
        return d_query, d_key, d_value, None, None
