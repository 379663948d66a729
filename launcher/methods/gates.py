"""UniPELT's gates: a sigmoid of the input, averaged over real tokens. In a decoder, over the earlier ones only."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.data.batch import Batch
from launcher.errors import InputError
from launcher.methods.cast_linear import CastLinear
from launcher.methods.rooting import by_name, cached_tokens
from launcher.models.anatomy import Side
from launcher.models.families import Family
from launcher.models.root import root_of
from launcher.models.stock import padded
from launcher.models.tree_backend import CACHE_NAMES

Mean = Callable[[Tensor], Tensor]
"""From a value for each slot, flattened, to the mean that each slot may know."""


class Gate(CastLinear):
    def __init__(self, width: int, means: dict[Side, Mean], side: Side) -> None:
        super().__init__(width, 1)
        self.means, self.side = means, side

    def forward(self, x: Tensor) -> Tensor:
        values = super().forward(x)
        return self.means[self.side](values.float().sigmoid().flatten()).view_as(values).to(values.dtype)


class Gates:
    """Makes gates, and tells them before each pass which slots are real."""

    def __init__(self, family: Family) -> None:
        self._family = family
        self._means: dict[Side, Mean] = {}

    def new(self, side: Side) -> Gate:
        return Gate(self._family.width, self._means, side)

    def watch(self) -> None:
        """After any root has been added, so that the hooks see the masks that it has lengthened."""
        model = self._family.model
        model.needs_own_rows = model.needs_whole_sequences = True
        if getattr(model, "generation_config", None):
            model.generation_config.use_cache = False
        for side, stack in self._family.stacks.items():
            stack.register_forward_pre_hook(partial(self._before, side), with_kwargs=True)

    def _before(self, side: Side, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = by_name(stack, args, kwargs)
        if "prefix_tree" in given:
            self._means[side] = _along_paths(given["prefix_tree"].batch)
            return None
        if cached_tokens(given):
            raise InputError("UniPELT's gates read all earlier tokens, so they need use_cache=False.")
        x = given["input_ids"] if given.get("inputs_embeds") is None else given["inputs_embeds"]
        self._means[side] = self._in_rows(given.get("attention_mask"), x, causal=side == "decoder")
        if (encoded := given.get("encoder_hidden_states")) is not None:  # generation may have repeated its rows
            self._means["encoder"] = self._in_rows(given.get("encoder_attention_mask"), encoded, causal=False)
        # Attention runs twice for the prefix's gate, and would fill a cache twice.
        return (), {name: value for name, value in given.items() if name not in CACHE_NAMES} | {"use_cache": False}

    def _in_rows(self, mask: Tensor | None, x: Tensor, *, causal: bool) -> Mean:
        real = torch.ones(x.shape[:2], device=x.device) if mask is None else mask.to(torch.float32, copy=True)
        if root := root_of(self._family.model):
            real[:, : root.length] = 0
        return lambda values: _mean(values.view_as(real), real, causal=causal).flatten()


def _mean(values: Tensor, real: Tensor, *, causal: bool) -> Tensor:
    """Both are `[rows, slots]`."""
    sums, counts = (x.cumsum(1) if causal else x.sum(1, keepdim=True) for x in (values * real, real))
    return (sums / counts.clamp(min=1)).expand_as(values)


def _along_paths(batch: Batch) -> Mean:
    slots = padded(batch.paths, batch.tokens.device, -1)
    real = ((slots >= 0) & (batch.tokens[slots] >= 0)).float()
    # Any path through a slot gives it the same mean, so one is enough.
    places = torch.arange(slots.numel(), device=slots.device).view_as(slots).masked_fill(slots < 0, 0)
    chosen = torch.zeros_like(batch.tokens).scatter_reduce(0, slots.clamp(min=0).flatten(), places.flatten(), "amax")
    return lambda values: _mean(values[slots], real, causal=True).flatten()[chosen]
