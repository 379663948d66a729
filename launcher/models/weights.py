"""Changing a model's parameters, whether or not they are sharded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from launcher.models.families import Family

ReadWhole = Callable[[Tensor], Tensor]
"""Gives a parameter's full value. Under ZeRO-3 every rank must make the same calls."""


def whole_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def count_parameters(model: nn.Module, *, trainable_only: bool = False) -> int:
    return sum(whole_shape(p).numel() for p in model.parameters() if p.requires_grad or not trainable_only)


def held_bytes(model: nn.Module) -> int:
    """The memory behind this rank's parameters and its shards of them."""
    tensors = (tensor for p in model.parameters() for tensor in (p, getattr(p, "ds_tensor", p)))
    return sum({tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}.values())


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def replace_parameter(model: nn.Module, old: Tensor, value: Tensor, *, trainable: bool) -> None:
    """Replace a parameter in every module that holds it, so that tied weights stay tied."""
    new = nn.Parameter(value, requires_grad=trainable)
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter is old:
                setattr(module, name, new)


def grow_vocabulary(family: Family, size: int, read: ReadWhole) -> list[int]:
    """Give the embedding and the head `size` rows, and return the new rows' ids. They start at the mean."""
    embedding: Any = family.embedding
    before = whole_shape(embedding.weight)[0]
    if size <= before:
        return []
    parameters = {id(p): p for p in (embedding.weight, family.head.weight, family.head.bias) if p is not None}
    for parameter in parameters.values():
        old = read(parameter)
        mean = old.mean(0, keepdim=True, dtype=torch.float32).to(old.dtype)
        grown = torch.cat([old, mean.expand(size - before, *old.shape[1:])])
        replace_parameter(family.model, parameter, grown, trainable=parameter.requires_grad)
    embedding.num_embeddings = family.head.out_features = family.config.vocab_size = size
    return list(range(before, size))
