"""Prefix tuning: learned keys and values before each attention's own.

They take the place of the keys and values at a root's slots, so masks, positions and caches need no change.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.methods.base import Method
from launcher.methods.gates import Gates
from launcher.methods.rooting import Rooting, add_root, by_name
from launcher.methods.setup import Setup
from launcher.models.anatomy import Side
from launcher.models.families import Family
from launcher.models.linear import tap
from launcher.models.root import Root, with_supplied
from launcher.models.tree_backend import CACHE_NAMES
from launcher.models.weights import whole_shape


def flattened(weights: Mapping[str, Tensor]) -> Tensor:
    """`[length, layers * 2 * key width]`, from the parameters of a `PrefixNetwork`."""
    if "down" not in weights:
        return weights["table"].clone()
    hidden = torch.tanh(F.linear(weights["table"], weights["down"], weights["down_bias"]))
    return F.linear(hidden, weights["up"], weights["up_bias"])


class PrefixNetwork(nn.Module):
    def __init__(self, length: int, width: int, bottleneck: int | None, outputs: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(length, width if bottleneck else outputs))
        if bottleneck:
            down, up = nn.Linear(width, bottleneck), nn.Linear(bottleneck, outputs)
            self.down, self.down_bias, self.up, self.up_bias = down.weight, down.bias, up.weight, up.bias

    def forward(self) -> Tensor:
        return flattened(dict(self.named_parameters()))


class Prefix(Root):
    def __init__(self, family: Family, length: int, bottleneck: int | None) -> None:
        super().__init__(length, list(family.stacks))
        kinds = [_kind(block.side, one.is_cross) for block in family.blocks() for one in block.attentions]
        self.width, self.key_width = whole_shape(family.embedding.weight)[1], family.key_width
        self.networks = nn.ModuleDict(
            {
                kind: PrefixNetwork(length, family.width, bottleneck, kinds.count(kind) * 2 * self.key_width)
                for kind in dict.fromkeys(kinds)
            }
        )
        self._states: dict[str, tuple[Tensor, ...]] = {}
        self.is_muted = False
        """Its values count as zero, while its keys still draw attention."""

    def forward(self, side: Side) -> Tensor:
        for kind in (kind for kind in self.networks if kind.startswith(side)):
            self._states[kind] = self.networks[kind]().split(self.key_width, 1)
        return self._states[side][0].new_zeros(self.length, self.width)

    def states(self, kind: str, layer: int) -> tuple[Tensor, Tensor]:
        """Keys and values, each `[length, key width]`."""
        key, value = self._states[kind][2 * layer : 2 * layer + 2]
        return key, torch.zeros_like(value) if self.is_muted else value

    def keys_and_values(self, layer: int, tokens: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        own_key, own_value = self.states("decoder", layer)
        return with_supplied(key, tokens, own_key), with_supplied(value, tokens, own_value)


def _kind(side: Side, is_cross: bool) -> str:
    return f"{side}_cross" if is_cross else side


@dataclass
class _Place:
    """One attention's share of the prefix."""

    prefix: Prefix
    kind: str
    layer: int
    rooting: Rooting | None
    """None for cross-attention, whose input always has the encoder's root."""

    @property
    def is_present(self) -> bool:
        return self.rooting is None or self.rooting.is_present

    def replaced(self, states: Tensor, which: int) -> Tensor:
        """`states: [rows, slots, ...]`. `which` is 0 for keys and 1 for values."""
        own = self.prefix.states(self.kind, self.layer)[which].to(states.dtype).view(-1, *states.shape[2:])
        return torch.cat([own.expand(len(states), *own.shape), states[:, len(own) :]], 1)


class _AfterProjection(nn.Module):
    def __init__(self, place: _Place, which: int) -> None:
        super().__init__()
        self.place, self.which = place, which

    def forward(self, states: Tensor) -> Tensor:
        return self.place.replaced(states, self.which) if self.place.is_present else states


@dataclass
class _BeforeCache:
    """Stands in for a decoder's cache, which is the first to see keys after they have been rotated."""

    place: _Place
    cache: Any

    def update(self, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        key, value = (
            self.place.replaced(x.transpose(1, 2), which).transpose(1, 2) for which, x in enumerate((key, value))
        )
        return (key, value) if self.cache is None else self.cache.update(key, value, *args, **kwargs)


def _through_cache(place: _Place, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not place.is_present:
        return None
    given = by_name(attention, args, kwargs)
    name = next(name for name in CACHE_NAMES if name in signature(attention.forward).parameters)
    return (), given | {name: _BeforeCache(place, given.get(name))}


class _GatedShare(nn.Module):
    """Scales what the prefix adds to attention's output, by running attention once more with the prefix muted."""

    def __init__(self, prefix: Prefix, gate: nn.Module) -> None:
        super().__init__()
        self.gate, self._prefix = gate, (prefix,)  # in a tuple, so that it does not become a part of each layer
        self._held: list[Tensor] = []

    def before_attention(self, attention: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._held, self._prefix[0].is_muted = [by_name(attention, args, kwargs)["hidden_states"]], True
        try:
            attention.forward(*args, **kwargs)
        finally:
            self._prefix[0].is_muted = False

    def forward(self, attended: Tensor) -> Tensor:
        if self._prefix[0].is_muted:
            self._held.append(attended)
            return attended
        (x, without), self._held = self._held, []
        return without + self.gate(x).to(attended.dtype) * (attended - without)


def add_prefix(family: Family, length: int, bottleneck: int | None, gates: Gates | None = None) -> None:
    prefix = Prefix(family, length, bottleneck)
    hooks = add_root(family, prefix)
    for block in family.blocks():
        for parts in block.attentions:
            place = _Place(
                prefix, _kind(block.side, parts.is_cross), block.index, None if parts.is_cross else hooks[block.side]
            )
            attention = family.part(parts.name)
            if family.kind == "decoder":
                attention.register_forward_pre_hook(partial(_through_cache, place), with_kwargs=True)
            else:
                for which, name in enumerate((parts.key, parts.value)):
                    tap(family.part(name), "after", _AfterProjection(place, which))
            if gates:
                tap(family.part(parts.output), "before", share := _GatedShare(prefix, gates.new(block.side)))
                attention.register_forward_pre_hook(share.before_attention, with_kwargs=True)


class PrefixTuning(Method):
    trains_token_rows = mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        add_prefix(family, self.spec.length, self.spec.bottleneck)
