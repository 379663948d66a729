"""LoRA: which layers get an adapter, and what else is trained beside them."""

import logging
import zlib
from typing import Any

import torch
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.methods.base import Method, Setup
from launcher.methods.lora_fused import FusedPath, can_fuse
from launcher.methods.lora_layer import LoraLinear
from launcher.methods.targets import ALL_LINEAR, layer_of, matching
from launcher.methods.token_rows import train_token_rows
from launcher.models.families import Family, linear_sizes
from launcher.models.paths import Path
from launcher.models.weights import replace_parameter
from launcher.spec.methods import LoraSpec, parse_layers

log = logging.getLogger(__name__)


class Lora(Method):
    spec: LoraSpec

    def apply(self, family: Family, setup: Setup) -> None:
        model = family.model
        model.requires_grad_(False)
        saved = saved_modules(self.spec, model)
        linears = family.linears()
        targets = self._targets(family, linears, {inner for module in saved.values() for inner in module.modules()})
        parts = {name: self._parts(family, name, linears[name]) for name in targets}
        if self.spec.enable_lora and not any(parts.values()):
            raise InputError("method.enable_lora is for a fused QKV layer, and method.targets has none. Remove it.")

        _train_in_full(family, saved, setup)
        for name in targets:
            # Each layer has its own stream, so its start does not depend on which others are targets.
            generator = torch.Generator().manual_seed(zlib.crc32(f"{setup.seed} {name}".encode()))
            layer = LoraLinear(linears[name], self.spec.r, self.spec.alpha, self.spec.dropout, parts[name], generator)
            model.set_submodule(name, layer)
        train_token_rows(family, setup)

    def fused_path(self, family: Family) -> type[Path] | None:
        return FusedPath if can_fuse(family) else None

    def _targets(self, family: Family, linears: dict[str, nn.Module], saved: set[nn.Module]) -> list[str]:
        chosen: set[str] = set()
        for pattern in self.spec.targets:
            if pattern == ALL_LINEAR:
                chosen.update(name for name, layer in linears.items() if layer is not family.head)
            else:
                chosen.update(matching("method.targets", pattern, linears))
        if self.spec.layers is not None:
            layers, depth = parse_layers(self.spec.layers), len(family.layers)
            if max(layers) >= depth:
                raise InputError(f"method.layers names layer {max(layers)}, but the model's are 0 to {depth - 1}.")
            chosen = {name for name in chosen if layer_of(name) in layers}
        targets = [name for name, layer in linears.items() if name in chosen and layer not in saved]
        if not targets:
            raise InputError("method.targets: method.layers and method.modules_to_save leave no module to adapt.")
        return targets

    def _parts(self, family: Family, name: str, layer: nn.Module) -> list[Tensor] | None:
        layout = family.qkv_layout(name)
        if not self.spec.enable_lora or not layout:
            return None
        rows = family.qkv_rows(
            layout if self.spec.qkv_layout == "auto" else self.spec.qkv_layout, linear_sizes(layer)[1]
        )
        return [part for part, enabled in zip(rows, self.spec.enable_lora, strict=True) if enabled]


def saved_modules(spec: LoraSpec, model: nn.Module) -> dict[str, nn.Module]:
    """What `modules_to_save` names, with the modules that are tied to those. None lies inside another."""
    modules = {
        name: module
        for name, module in model.named_modules()
        if name and not isinstance(module, nn.ModuleList) and next(module.parameters(), None) is not None
    }
    named = {name for pattern in spec.modules_to_save for name in matching("method.modules_to_save", pattern, modules)}
    parameters = {id(parameter) for name in named for parameter in modules[name].parameters()}
    named.update(name for name, module in modules.items() if id(getattr(module, "weight", None)) in parameters)
    return {
        name: module
        for name, module in modules.items()
        if name in named and not any(name.startswith(f"{outer}.") for outer in named)
    }


def _train_in_full(family: Family, modules: dict[str, nn.Module], setup: Setup) -> None:
    embedding: Any = family.embedding
    dtype = embedding.weight.dtype
    for parameter in {id(p): p for module in modules.values() for p in module.parameters()}.values():
        replace_parameter(family.model, parameter, setup.read(parameter).to(torch.float32, copy=True), trainable=True)
    if embedding.weight.requires_grad and embedding.weight is family.head.weight and not embedding.weight.is_meta:
        log.info("The embedding and the head are one matrix in this model, so method.modules_to_save trains both.")
    if dtype != torch.float32:
        for module in (inner for outer in modules.values() for inner in outer.modules()):
            if isinstance(module, nn.Embedding):
                # Autocast leaves a lookup in fp32, and the frozen norms after it would refuse that.
                module.register_forward_hook(lambda _, __, output: output.to(dtype) if _autocast(output) else None)


def _autocast(output: Tensor) -> bool:
    return torch.is_autocast_enabled(output.device.type)
