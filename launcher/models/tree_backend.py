"""Prefix-tree attention as a backend in the public registries of transformers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.data.batch import Batch
from launcher.ops.attention import AttentionOptions

NAME = "prefix_tree"
# Tensors that models hand to every backend, and that change nothing about attention.
_HARMLESS = {"position_ids", "cache_position"}


@dataclass(frozen=True)
class _Pattern:
    """Stands in for a layer's mask. Some models state their window nowhere else."""

    window: int | None
    causal: bool


BOTH_WAYS = object()
"""Stands in for an encoder's mask."""


@dataclass(frozen=True)
class Pass:
    """What a path hands down to each attention, as `prefix_tree`."""

    batch: Batch
    attend: Callable[..., Tensor]
    """Takes the layer's number, the queries, keys and values, and `options`."""


def _describe_mask(*, mask_function: Callable[..., Any], local_size: int | None = None, **_: Any) -> _Pattern:
    query = (local_size or 1) + 1
    keys, zero = torch.tensor([1, 2, query, query + 1]), torch.tensor(0)
    seen = mask_function(zero, zero, torch.tensor(query), keys).tolist()
    return _Pattern(local_size, causal=seen == [local_size is None, True, True, False])


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    prefix_tree: Pass,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, slots, dim]` and returns `[1, slots, heads, dim]`. Refuses what it would get wrong."""
    causal = attention_mask is not BOTH_WAYS
    if causal and not (isinstance(attention_mask, _Pattern) and attention_mask.causal):
        raise NotImplementedError("its attention mask is not a causal one")
    if unknown := [name for name, item in others.items() if isinstance(item, Tensor) and name not in _HARMLESS]:
        raise NotImplementedError(f"its attention takes {', '.join(unknown)}")
    window = attention_mask.window if causal else None
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, window, softcap, dropout, causal)
    # Under autocast, rotary positions and norms leave queries and keys in fp32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    return prefix_tree.attend(getattr(module, "layer_idx", None), query, key, value, options=options)[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _describe_mask)
