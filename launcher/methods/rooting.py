"""Making the stock forward pass put a root before each row, so that the model is called as it always was."""

from dataclasses import dataclass
from inspect import signature
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from launcher.models.anatomy import Side
from launcher.models.families import Family
from launcher.models.root import Root
from launcher.models.tree_backend import cache_among


def by_name(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(signature(module.forward).parameters, args, strict=False)) | kwargs if args else dict(kwargs)


def cached_tokens(arguments: dict[str, Any]) -> int:
    cache = cache_among(arguments)
    return 0 if cache is None else int(cache.get_seq_length())


@dataclass
class Rooting:
    """The hooks of one side."""

    root: Root
    side: Side
    embedding: nn.Module
    is_present: bool = False
    """The call that is under way has the root's slots. It lacks them if they are in a cache already."""

    def before(self, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given, length = by_name(stack, args, kwargs), self.root.length
        self.is_present = "prefix_tree" not in given and not cached_tokens(given)
        if "prefix_tree" in given:
            return None
        if (mask := given.get("attention_mask")) is not None:
            given["attention_mask"] = F.pad(mask, (length, 0), value=1)
        if (positions := given.get("position_ids")) is not None:
            own = torch.arange(length * self.is_present, device=positions.device).expand(len(positions), -1)
            given["position_ids"] = torch.cat([own, positions + length], 1)
        if self.is_present:
            x = given.get("inputs_embeds")
            x = self.embedding(given["input_ids"]) if x is None else x
            vectors = self.root(self.side).to(x.dtype).expand(len(x), -1, -1)
            given |= {"input_ids": None, "inputs_embeds": torch.cat([vectors, x], 1)}
            if (types := given.get("token_type_ids")) is not None:
                given["token_type_ids"] = F.pad(types, (length, 0))
        return (), given

    def after(self, _: nn.Module, __: Any, output: Any) -> None:
        if self.is_present:
            output["last_hidden_state"] = output["last_hidden_state"][:, self.root.length :]

    def before_decoder(self, stack: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The encoder's root stays in its output."""
        given = by_name(stack, args, kwargs)
        if (mask := given.get("encoder_attention_mask")) is not None:
            given["encoder_attention_mask"] = F.pad(mask, (self.root.length, 0), value=1)
        return (), given


def add_root(family: Family, root: Root, *, head_reads_it: bool = False) -> dict[Side, Rooting]:
    """With `head_reads_it`, an encoder's class head reads the root's first slot, as it does in PEFT."""
    family.model.root, family.model.needs_own_rows = root, True
    hooks = {}
    for side in root.sides:
        stack = family.stacks[side]
        hooks[side] = rooting = Rooting(root, side, stack.get_input_embeddings())
        stack.register_forward_pre_hook(rooting.before, with_kwargs=True)
        if side == "decoder":
            stack.register_forward_hook(rooting.after)
        elif "decoder" in family.stacks:
            family.stacks["decoder"].register_forward_pre_hook(rooting.before_decoder, with_kwargs=True)
        elif not head_reads_it:
            stack.encoder.register_forward_hook(rooting.after)
    return hooks
