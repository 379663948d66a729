"""How PEFT stores the methods besides LoRA that it has too: prompt tuning, prefix tuning and IA3."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from launcher.methods.ia3 import Scale
from launcher.methods.prefix import flattened
from launcher.models.families import Family
from launcher.models.weights import whole_shape

Tensors = dict[str, Tensor]
PREFIX, PROMPT_KEY = "base_model.model.", "prompt_embeddings"
_VECTORS, _NETWORK = "root.vectors", "root.networks.decoder."


@dataclass(frozen=True)
class PeftForm:
    peft_type: str
    prefix: str
    """Of the keys of the model's own modules."""
    write: Callable[[Tensors, Family], tuple[dict[str, Any], Tensors]]
    """Takes its own tensors out of those given, and returns the config and the tensors under PEFT's keys."""
    read: Callable[[dict[str, Any], Tensors], tuple[dict[str, Any], Tensors]]
    """The reverse, with the spec's settings."""


def _virtual(family: Family, length: int, width: int, heads: int) -> dict[str, Any]:
    sizes = {"token_dim": width, "num_attention_heads": heads, "num_layers": len(family.layers) // len(family.stacks)}
    return {"num_virtual_tokens": length, "num_transformer_submodules": 1, **sizes}


def _write_prompt(tensors: Tensors, family: Family) -> tuple[dict[str, Any], Tensors]:
    vectors, width = tensors.pop(_VECTORS), whole_shape(family.embedding.weight)[1]
    return _virtual(family, len(vectors), width, family.config.num_attention_heads), {PROMPT_KEY: vectors}


def _read_prompt(config: dict[str, Any], stored: Tensors) -> tuple[dict[str, Any], Tensors]:
    length = config["num_virtual_tokens"]  # for an encoder-decoder PEFT stores twice as many, and uses the first
    return {"length": length}, {_VECTORS: stored.pop(PROMPT_KEY)[:length]}


def _write_prefix(tensors: Tensors, family: Family) -> tuple[dict[str, Any], Tensors]:
    network = {name.removeprefix(_NETWORK): tensors.pop(name) for name in list(tensors) if name.startswith(_NETWORK)}
    config = _virtual(family, len(network["table"]), family.key_width, family.key_width // family.head_size)
    return config | {"prefix_projection": False}, {PROMPT_KEY: flattened(network)}


def _read_prefix(config: dict[str, Any], stored: Tensors) -> tuple[dict[str, Any], Tensors]:
    return {"length": config["num_virtual_tokens"], "bottleneck": None}, {f"{_NETWORK}table": stored.pop(PROMPT_KEY)}


def _write_ia3(tensors: Tensors, family: Family) -> tuple[dict[str, Any], Tensors]:
    stored, targets = {}, {}
    for name, module in family.model.named_modules():
        if isinstance(module, Scale):
            layer, _, place = name.rpartition(".")
            vector, targets[layer] = module.spread(tensors.pop(f"{name}.scale")), place
            stored[f"{PREFIX}{layer}.ia3_l"] = vector[None] if place == "before" else vector[:, None]
    inner = [layer for layer, place in targets.items() if place == "before"]
    return {"target_modules": list(targets), "feedforward_modules": inner}, stored


def _read_ia3(config: dict[str, Any], stored: Tensors) -> tuple[dict[str, Any], Tensors]:
    tensors = {}
    for key in [key for key in stored if key.endswith(".ia3_l")]:
        vector, layer = stored.pop(key), key.removeprefix(PREFIX).removesuffix(".ia3_l")
        tensors[f"{layer}.{'before' if len(vector) == 1 else 'after'}.scale"] = vector.flatten()
    return {}, tensors


PEFT_FORMS = {
    "prompt": PeftForm("PROMPT_TUNING", "base_model.", _write_prompt, _read_prompt),
    "prefix": PeftForm("PREFIX_TUNING", "base_model.", _write_prefix, _read_prefix),
    "ia3": PeftForm("IA3", PREFIX, _write_ia3, _read_ia3),
}
