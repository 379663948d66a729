"""Causal attention over a prefix tree."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.ops.tree import Tree


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    """A token sees this many tokens, itself included."""
    softcap: float | None = None
    dropout: float = 0.0


def tree_attention(query: Tensor, key: Tensor, value: Tensor, tree: Tree, options: AttentionOptions) -> Tensor:
    """`query: [slots, heads, dim]`; `key`, `value: [slots, key heads, dim]`. Returns `[slots, heads, dim]`."""
    outputs = []
    for branch in tree.branches:
        q, k, v = (
            x.transpose(0, 1)[None] for x in (query[branch.slots], tree.path(key, branch), tree.path(value, branch))
        )
        mask = None
        if branch.depth or options.window or options.softcap:
            mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril(branch.depth)
            if options.window:
                mask = mask.triu(branch.depth - options.window + 1)
        if options.softcap and mask is not None:
            k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
            scores = torch.tanh(q @ k.mT * (options.scale / options.softcap)) * options.softcap
            weights = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(v.dtype)
            output = F.dropout(weights, options.dropout) @ v
        else:
            output = F.scaled_dot_product_attention(
                q, k, v, mask, options.dropout, is_causal=mask is None, scale=options.scale, enable_gqa=True
            )
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)
