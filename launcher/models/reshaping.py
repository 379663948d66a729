"""Cutting blocks out of a model, and what a config has to say of the result.

A cut model keeps its config, which gains each sublayer's size under `pruned_shape`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.families import SHAPE, Family, family_of
from launcher.models.prunable import HIDDEN, Choice, Prunable, Sublayer
from launcher.models.tree_backend import cache_among
from launcher.models.weights import replace_parameter


class EmptiedAttention(nn.Module):
    """Stands in for an attention without heads, under the same names. Only its output's bias is left."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        for name, module in attention.named_children():
            self.add_module(name, module)
        for name in ("head_dim", "scaling", "layer_idx"):
            setattr(self, name, getattr(attention, name, None))
        self.is_t5 = hasattr(attention, "o")

    def forward(self, hidden_states: Tensor, *_: Any, **options: Any) -> tuple[Tensor | None, ...]:
        cache = cache_among(options)
        if cache is not None and options.get("key_value_states") is None:  # a model counts its tokens by the cache
            mark = hidden_states[:, None, :, :1]
            getattr(cache, "self_attention_cache", cache).update(mark, mark, self.layer_idx)
        output = getattr(self, "o_proj", getattr(self, "o", nn.Identity()))(hidden_states[..., :0])
        return (output, None, None) if self.is_t5 else (output, None)


class _BiasTable(nn.Embedding):
    """T5 has one table of position biases for a whole stack, of which each layer now needs its own columns."""

    heads: list[int]
    """Those of the first layer, which holds it."""

    def forward(self, buckets: Tensor, heads: list[int] | None = None) -> Tensor:
        return super().forward(buckets)[..., self.heads if heads is None else heads]


@dataclass
class _BiasOfHeads:
    """For a later layer. It is no module, so that the table stays one parameter under its stock name."""

    table: _BiasTable
    heads: list[int]

    @property
    def weight(self) -> Tensor:
        return self.table.weight

    def __call__(self, buckets: Tensor) -> Tensor:
        return self.table(buckets, self.heads)


def _own_bias(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args, kwargs | ({"position_bias": None} if isinstance(kwargs.get("position_bias"), Tensor) else {})


def cut_model(family: Family, kept: Choice) -> None:
    """The weights must be whole, and no method applied."""
    model, parts = family.model, Prunable(family)
    earlier = getattr(model.config, SHAPE, {}) if hasattr(model, "kept_hidden") else {}
    for name, parameter in list(model.named_parameters()):
        if (smaller := parts.cut(name, parameter.data, kept)).shape != parameter.shape:
            replace_parameter(model, parameter, smaller, trainable=parameter.requires_grad)
    for name, emptied in [(name, buffer) for name, buffer in model.named_buffers() if not buffer.numel()]:
        owner, _, key = name.rpartition(".")
        setattr(family.part(owner), key, parts.cut(name, emptied, kept))
    for module in model.modules():
        _note_sizes(module)
    shape: dict[str, Any] = {group: len(blocks) for group, blocks in kept.items()}
    for one in (one for one in parts.sublayers if one.kind != "ffn"):
        attention = family.part(one.attention)
        if family.kind == "encoder_decoder":
            heads = [earlier.get(one.group, range(one.count))[head] for head in kept[one.group].tolist()]
            shape[one.group] = heads
            _reshape_t5(family, one, attention, heads)
        if one.count and not len(kept[one.group]):
            model.set_submodule(one.attention, EmptiedAttention(attention))
    setattr(model.config, SHAPE, shape)
    model.kept_hidden = kept[HIDDEN]


def _note_sizes(module: Any) -> None:
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Embedding):
        module.embedding_dim = module.weight.shape[1]
    elif isinstance(module, nn.LayerNorm):
        module.normalized_shape = tuple(module.weight.shape)
    for name, parameter in list(module.named_parameters(recurse=False)):
        if not parameter.numel():  # neither trained nor sharded, but stored, so that stock loading fails aloud
            delattr(module, name)
            module.register_buffer(name, parameter.data)


def _reshape_t5(family: Family, one: Sublayer, attention: Any, heads: list[int]) -> None:
    if not hasattr(attention, "is_reshaped"):
        attention.register_forward_pre_hook(_own_bias, with_kwargs=True)
    attention.is_reshaped, attention.n_heads = True, len(heads)
    if one.kind == "heads":
        first: Any = family.layers_of(family.stacks[one.block.side])[0]
        table = first.layer[0].SelfAttention.relative_attention_bias
        if one.block.index:
            attention.relative_attention_bias = _BiasOfHeads(table, heads)
        else:
            table.__class__, table.heads = _BiasTable, heads
        attention.has_relative_attention_bias = bool(heads)


def restore_shape(model: Any) -> None:
    """Give a model that was just built from a config the sizes that the config notes."""
    if shape := getattr(model.config, SHAPE, None):
        kept = {group: list(range(size)) if isinstance(size, int) else size for group, size in shape.items()}
        cut_model(family_of(model), {g: torch.tensor(own, dtype=torch.long, device="cpu") for g, own in kept.items()})


def shaped_class(stock: Any) -> Any:
    """For `from_pretrained`, which takes its shapes from what the class builds."""

    def build(self: Any, config: Any) -> None:
        stock.__init__(self, config)
        self.__class__ = stock
        restore_shape(self)

    return type(stock.__name__, (stock,), {"__init__": build, "__module__": stock.__module__})


def stock_form(family: Family) -> tuple[dict[str, Any], dict[str, Tensor]] | None:
    """If a stock config can describe a cut model: the settings for that, and the tensors that must change with it."""
    config, parts = family.config, Prunable(family)
    shape, width = getattr(config, SHAPE), parts.counts[HIDDEN]
    keys, ffn = ({one.count for one in parts.sublayers if (one.kind == "ffn") == is_ffn} for is_ffn in (False, True))
    if len(keys) > 1 or len(ffn) > 1 or 0 in keys | ffn:
        return None
    heads, tensors = min(keys) * parts.queries_per_key, dict[str, Tensor]()
    if not is_stock_width(parts, heads, width):
        return None
    settings = {SHAPE: None, "hidden_size": width, "num_attention_heads": heads}
    if family.kind != "encoder_decoder":
        own = {"num_key_value_heads": min(keys), "head_dim": parts.head_size} if family.kind == "decoder" else {}
        return settings | own | {"intermediate_size": min(ffn)}, tensors
    for side in family.stacks:
        own_heads = {
            tuple(shape[one.group]) for one in parts.sublayers if one.group.startswith(side) and one.kind == "heads"
        }
        if len(own_heads) > 1:
            return None
        name = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
        tensors[name] = family.model.get_parameter(name).detach()[:, list(own_heads.pop())]
    if family.output_scale != 1:  # which the stock model derives from its width
        name = "decoder.final_layer_norm.weight"
        tensors[name] = family.model.get_parameter(name).detach().float() * family.output_scale * width**0.5
    return settings | {"d_ff": min(ffn)}, tensors


def is_stock_width(parts: Prunable, heads: int, width: int) -> bool:
    if parts.kind == "encoder":
        return width == heads * parts.head_size
    return parts.kind == "encoder_decoder" or width % heads == 0
