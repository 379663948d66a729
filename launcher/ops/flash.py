"""Attention over a prefix tree with the GPU kernels that ship with torch."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from launcher.ops.replay import bucket
from launcher.ops.tree import Branch, Tree, indices, moved, size_of

LONG_ROW = 1024  # below this, cuDNN gains too little to repay the second that it takes to plan each new shape


class Lengths(NamedTuple):
    """A tree as flash attention takes it: each branch with its own copy of its path."""

    longest_query: int
    longest_key: int
    starts: Tensor  # [2, branches + 1] int32, of queries and of keys
    key_rows: Tensor  # [2, keys] where each is read, and where its gradient goes; empty if the keys are in place


@lru_cache(maxsize=8)  # every layer of a pass asks for the same
def lengths_of(tree: Tree, device: torch.device, slots: int | None = None) -> Lengths:
    """With `slots`, the tree is filled up to that many, and every other size is rounded up to one of a few."""
    branches = tree.branches
    if slots and slots > tree.slots:
        branches = [*branches, Branch(slice(tree.slots, slots), (slice(tree.slots, slots),))]
    sizes = np.array([[0, *(b.length for b in branches)], [0, *(size_of(b.path) for b in branches)]])
    in_place = all(branch.path == (branch.slots,) for branch in branches)
    rows = np.tile(np.arange(0) if in_place else indices(tuple(part for b in branches for part in b.path)), (2, 1))
    longest = sizes.max(1).tolist()
    if slots:
        longest = [bucket(size, 1024, 1) for size in longest]
        sizes = np.pad(sizes, [(0, 0), (0, bucket(len(tree.branches) + 1, 4, 2) - len(branches))])
        # The kernel leaves the gradients of unused keys unwritten, so they go to a row past the end.
        spare = 0 if in_place else slots + bucket(rows.shape[1] - slots, 512, 2) - rows.shape[1]
        rows = np.concatenate([rows, np.tile([[0], [-1]], spare) % (slots + 1)], 1)
    starts = torch.from_numpy(sizes.cumsum(1, dtype=np.int32))
    return Lengths(longest[0], longest[1], moved(starts, device), moved(torch.from_numpy(rows), device))


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, scale: float, window: int | None, causal: bool
) -> Tensor:
    """The kernel aligns its causal mask at the bottom right, so a branch's queries are the last of its keys."""
    settings = {"scale": scale, "window_size_left": window - 1 if window else -1, "window_size_right": causal - 1}
    return _Flash.apply(query, key, value, lengths, causal and not window, settings)


class _Flash(torch.autograd.Function):
    """Under `varlen_attn`, every layer would keep a copy of a prefix for each branch. This gathers them again."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, lengths: Lengths, causal: bool, settings: dict[str, Any]
    ) -> Tensor:
        ctx.lengths, ctx.settings = lengths, settings
        ctx.layout = *lengths.starts, lengths.longest_query, lengths.longest_key, 0.0, causal
        output, sums, *ctx.state, _ = torch.ops.aten._flash_attention_forward(
            query, *_gathered(key, value, lengths), *ctx.layout, False, **settings
        )
        ctx.save_for_backward(query, key, value, output, sums)
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, *results = ctx.saved_tensors
        d_query, *d_states = torch.ops.aten._flash_attention_backward(
            outer, query, *_gathered(key, value, ctx.lengths), *results, *ctx.layout, *ctx.state, **ctx.settings
        )
        if len(places := ctx.lengths.key_rows[1]):  # in fp32, as a shared key's gradient is a sum over many branches
            sums = key.new_zeros(2, len(key) + 1, *key.shape[1:], dtype=torch.float32)
            d_states = sums.index_add_(1, places, torch.stack(d_states).float())[:, :-1].to(key.dtype)
        return d_query, d_states[0], d_states[1], None, None, None


def _gathered(key: Tensor, value: Tensor, lengths: Lengths) -> list[Tensor]:
    rows = lengths.key_rows[0]
    return [states.index_select(0, rows) if len(rows) else states for states in (key, value)]


def is_long_rectangle(tree: Tree) -> bool:
    """Several long sequences of one length that share nothing, as blocks of documents are."""
    first, *others = tree.branches
    alike = all(branch.length == first.length and branch.path == (branch.slots,) for branch in tree.branches)
    return alike and bool(others) and first.length >= LONG_ROW


def rectangle_attention(query: Tensor, key: Tensor, value: Tensor, rows: int, scale: float, causal: bool) -> Tensor:
    """On Hopper and later, cuDNN's kernel is much the faster."""
    query, key, value = (states.unflatten(0, (rows, -1)).transpose(1, 2) for states in (query, key, value))
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
        output = F.scaled_dot_product_attention(query, key, value, is_causal=causal, scale=scale, enable_gqa=True)
    return output.transpose(1, 2).flatten(0, 1)
