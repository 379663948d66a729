"""Making some of a model's own parameters trainable."""

import logging
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.methods.setup import Setup
from launcher.models.families import Family
from launcher.models.weights import replace_parameter, whole_shape

log = logging.getLogger(__name__)

HEAD_DEVIATION = 0.02


def train_in_full(family: Family, parameters: Iterable[Tensor], setup: Setup) -> None:
    embeddings = {module: module.weight for module in family.model.modules() if isinstance(module, nn.Embedding)}
    for parameter in {id(p): p for p in parameters if not p.requires_grad}.values():
        if hasattr(parameter, "full_shape"):
            raise InputError("model.quantize freezes the linear layers, and this method trains some. Remove one.")
        if parameter is family.embedding.weight is family.head.weight and not parameter.is_meta:
            log.warning("The embedding and the head are one matrix in this model, so both are trained.")
        replace_parameter(family.model, parameter, setup.read(parameter).to(torch.float32, copy=True), trainable=True)
    for module, old in embeddings.items():
        if module.weight is not old and old.dtype != torch.float32:
            module.register_forward_hook(partial(_in_precision, old.dtype))


def _in_precision(dtype: torch.dtype, _: nn.Module, __: Any, output: Tensor) -> Tensor:
    """Autocast leaves a lookup in fp32, and the frozen norms after it would refuse that."""
    return output.to(dtype) if torch.is_autocast_enabled(output.device.type) else output


def train_class_head(family: Family, setup: Setup) -> None:
    """Every method trains it. What the model's files lack is drawn here, so that all ranks draw the same."""
    for name in getattr(family.model, "new_parameters", ()):
        shape = whole_shape(parameter := family.model.get_parameter(name))
        value = torch.randn(shape) * HEAD_DEVIATION if len(shape) > 1 else torch.zeros(shape)
        replace_parameter(family.model, parameter, value, trainable=True)
    train_in_full(family, [p for module in family.class_head.values() for p in module.parameters()], setup)
