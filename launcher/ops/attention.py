"""Causal attention over a prefix tree: flash attention where it applies, and blocks of plain products elsewhere."""

from dataclasses import dataclass
from functools import lru_cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from launcher.ops.tree import Branch, Tree, size_of

BLOCK_QUERIES = {"cpu": 128, "cuda": 1024}
# Blocks with more keys compute their weights again in the backward pass, so memory is linear in the length.
MOST_KEYS_KEPT = {"cpu": 1024, "cuda": 0}


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0
    flash: bool = False
    """Use the GPU's flash kernel if it can serve the other options."""


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
    """`query: [slots, heads, dim]`; `key`, `value: [past + slots, key heads, dim]`. Returns `[slots, heads, dim]`."""
    plain = not options.softcap and not options.dropout and query.shape[-1] == value.shape[-1]
    with torch.autocast(query.device.type, enabled=False):
        if options.flash and plain and query.dtype != torch.float32:
            return flash_attention(query, key, value, tree, options)
        return _BlockedAttention.apply(query, key, value, tree, options)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions, kernel: Any = None
) -> Tensor:
    """The kernel aligns its causal mask at the bottom right, so a branch's queries are the last of its keys."""
    if kernel is None:
        from torch.nn.attention.varlen import varlen_attn as kernel
    lengths = tree.variable_lengths(query.device)
    if lengths.key_rows is not None:
        # Gathered in fp32, as the gradient of a shared key is a sum over many branches.
        key, value = (states.float()[lengths.key_rows].to(query.dtype) for states in (key, value))
    settings = {"scale": options.scale, "window_size": (options.window - 1 if options.window else -1, 0)}
    if _takes_groups(kernel):
        settings["enable_gqa"] = True
    else:  # torch 2.11
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], 1) for states in (key, value))
    starts = lengths.query_starts, lengths.key_starts
    return kernel(query, key, value, *starts, lengths.longest_query, lengths.longest_key, **settings)


@lru_cache
def _takes_groups(kernel: Any) -> bool:
    return "enable_gqa" in signature(kernel).parameters


@lru_cache(maxsize=256)
def _later(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`[size, 1, size]`: minus infinity where the key comes after the query."""
    return torch.full((size, size), -torch.inf, dtype=dtype, device=device).triu(1)[:, None]


class _Blocks:
    """The operands of one block at a time. The query heads that share a key head are stacked into one product."""

    def __init__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, seed: int) -> None:
        self.groups, self.options, self.seed = key.shape[1], options, seed
        self.query, self.key, self.value = query, key.transpose(0, 1), value.transpose(0, 1)

    def grouped(self, states: Tensor, block: Branch) -> Tensor:
        """A view of the block's rows of `[slots, heads, dim]`, as `[key heads, queries, group, dim]`."""
        return states[block.slots].unflatten(1, (self.groups, -1)).transpose(0, 1)

    def stacked(self, states: Tensor, block: Branch) -> Tensor:
        """`[key heads, queries * group, dim]`"""
        return self.grouped(states, block).flatten(1, 2).contiguous()

    def store(self, states: Tensor, block: Branch, stacked: Tensor) -> None:
        self.grouped(states, block).copy_(stacked.unflatten(1, (block.length, -1)))

    def operands(self, block: Branch) -> tuple[Tensor, Tensor, Tensor]:
        keys, values = (torch.cat([states[:, part] for part in block.path], 1) for states in (self.key, self.value))
        return self.stacked(self.query, block), keys, values

    def product(self, first: Tensor, second: Tensor) -> Tensor:
        """Scaled before it is rounded."""
        result = first.new_empty(len(first), first.shape[1], second.shape[2])
        return result.baddbmm_(first, second, beta=0, alpha=self.options.scale)

    def weights(self, queries: Tensor, keys: Tensor, block: Branch) -> tuple[Tensor, Tensor | None]:
        """The attention weights, and the slope of the cap on the scores."""
        scores, slope = self.product(queries, keys.mT), None
        if cap := self.options.softcap:
            scores = (scores / cap).tanh_()
            slope = 1 - scores * scores
            scores *= cap
        count, by_query = block.length, scores.unflatten(1, (block.length, -1))
        later = _later(count, scores.dtype, scores.device)
        by_query[..., -count:] += later
        if (hidden := keys.shape[1] - (self.options.window or keys.shape[1])) > 0:
            # The last query has `hidden` keys behind its window, and each one before it has one fewer.
            by_query[:, count - hidden - 1 :, :, : hidden + 1] += later[: hidden + 1, :, : hidden + 1].transpose(0, 2)
        return torch.softmax(scores, -1, out=scores), slope

    def dropout(self, weights: Tensor, block: Branch) -> Tensor | None:
        """The same mask in both passes."""
        if not (share := self.options.dropout):
            return None
        generator = torch.Generator(weights.device).manual_seed(self.seed + block.slots.start)
        return torch.empty_like(weights).bernoulli_(1 - share, generator=generator).div_(1 - share)


class _BlockedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
        seed = int(torch.randint(2**31, ())) if options.dropout else 0
        blocks = _Blocks(query, key, value, options, seed)
        ctx.blocks, ctx.options, ctx.seed = tree.blocks(BLOCK_QUERIES[query.device.type], options.window), options, seed
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        kept: list[Tensor | None] = []
        for block in ctx.blocks:
            queries, keys, values = blocks.operands(block)
            weights, slope = blocks.weights(queries, keys, block)
            kept.append(weights if slope is None and size_of(block.path) <= MOST_KEYS_KEPT[query.device.type] else None)
            mask = blocks.dropout(weights, block)
            blocks.store(output, block, torch.bmm(weights if mask is None else weights * mask, values))
        ctx.save_for_backward(query, key, value, *kept)
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *kept = ctx.saved_tensors
        blocks = _Blocks(query, key, value, ctx.options, ctx.seed)
        d_query = query.new_empty(query.shape)
        sums = [key.new_zeros(states.shape, dtype=torch.float32) for states in (blocks.key, blocks.value)]
        for block, weights in zip(ctx.blocks, kept, strict=True):
            queries, keys, values = blocks.operands(block)
            weights, slope = blocks.weights(queries, keys, block) if weights is None else (weights, None)
            d_output = blocks.stacked(outer, block)
            d_weights, mask = torch.bmm(d_output, values.mT), blocks.dropout(weights, block)
            d_values = torch.bmm((weights if mask is None else weights * mask).mT, d_output)
            d_scores = torch._softmax_backward_data(
                d_weights if mask is None else d_weights * mask, weights, -1, weights.dtype
            )
            if slope is not None:
                d_scores *= slope
            blocks.store(d_query, block, blocks.product(d_scores, keys))
            sizes = [part.stop - part.start for part in block.path]
            for total, share in zip(sums, (blocks.product(d_scores.mT, queries), d_values), strict=True):
                for part, rows in zip(block.path, share.split(sizes, 1), strict=True):
                    total[:, part].add_(rows)
        d_key, d_value = (
            key.new_empty(like.shape).copy_(total.transpose(0, 1))
            for like, total in zip((key, value), sums, strict=True)
        )
        return d_query, d_key, d_value, None, None
