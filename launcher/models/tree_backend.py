"""Prefix-tree attention as a backend in the public registries of transformers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from launcher.data.batch import Batch
from launcher.ops.attention import AttentionOptions, DistanceBias, tree_attention
from launcher.ops.tree import Tree
from launcher.plan.kernels import Kernels

NAME = "prefix_tree"
CACHE_NAMES = ("cache", "past_key_values", "layer_past")  # by version of transformers, and by family
# Tensors that models hand to every backend, and that change nothing about attention.
_HARMLESS = {"position_ids", "cache_position"}


def cache_among(arguments: Mapping[str, Any]) -> Any:
    """The cache of keys and values that a module is called with, or None."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


@dataclass(frozen=True)
class _Pattern:
    """Stands in for a layer's mask. Some models state their window nowhere else."""

    window: int | None
    causal: bool


@dataclass(frozen=True)
class Spans:
    """Stands in for the mask where a path calls the layers itself."""

    tree: Tree
    kernels: Kernels
    causal: bool = False
    bias: DistanceBias | None = None


@dataclass(frozen=True)
class Pass:
    """What a path hands down to each attention, as `prefix_tree`."""

    batch: Batch
    attend: Callable[..., Tensor]
    """Takes the layer's number, the queries, keys and values, and the options."""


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
    prefix_tree: Pass | None = None,
    scaling: float | None = None,
    dropout: float = 0.0,
    softcap: float | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[1, heads, slots, dim]` and returns `[1, slots, heads, dim]`. Refuses what it would get wrong."""
    if unknown := [name for name, item in others.items() if isinstance(item, Tensor) and name not in _HARMLESS]:
        raise NotImplementedError(f"its attention takes {', '.join(unknown)}")
    mask, options = attention_mask, AttentionOptions(scaling or query.shape[-1] ** -0.5, None, softcap, dropout)
    # Under autocast, rotary positions and norms leave queries and keys in fp32.
    query, key, value = (states[0].transpose(0, 1).to(value.dtype) for states in (query, key, value))
    if isinstance(mask, Spans):
        options = replace(options, causal=mask.causal, bias=mask.bias)
        return tree_attention(query, key, value, mask.tree, options, mask.kernels)[None], None
    if not prefix_tree or not isinstance(mask, _Pattern) or not mask.causal:
        raise NotImplementedError("its attention mask is not a causal one")
    layer = getattr(module, "layer_idx", None)
    return prefix_tree.attend(layer, query, key, value, replace(options, window=mask.window))[None], None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _describe_mask)
