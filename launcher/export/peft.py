"""The PEFT folder."""

import math
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.export.adapter import ROWS, Adapter
from launcher.export.description import Description, lasting_settings
from launcher.export.peft_forms import PEFT_FORMS, PREFIX
from launcher.files import write_json
from launcher.methods.lora import saved_modules
from launcher.methods.lora_layer import lora_layers
from launcher.methods.targets import leaf, matches
from launcher.methods.token_rows import modules_with_rows
from launcher.models.families import Family, family_of
from launcher.models.weights import whole_shape
from launcher.spec.methods import AnyMethod, LoraSpec
from launcher.spec.settings import read_settings

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
SUFFIXES = {".lora_A": ".lora_A.weight", ".lora_B": ".lora_B.weight", ROWS: ".token_adapter.trainable_tokens_delta"}
# Each of these changes what the stored matrices mean, or the base that they belong to.
VARIANTS = ("alora_invocation_tokens", "layer_replication", "use_qalora", "target_parameters", "lora_bias")
CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


def is_in_peft(method: AnyMethod, family: Family) -> bool:
    """PEFT's prefix never reaches an encoder."""
    return method.type in ("lora", *PEFT_FORMS) and (method.type != "prefix" or family.kind == "decoder")


def write_peft(folder: Path, adapter: Adapter, model: nn.Module, description: Description) -> None:
    tensors, family = dict(adapter.tensors), family_of(model)
    if form := PEFT_FORMS.get(description.method.type):
        config, stored = form.write(tensors, family)
        config |= {"peft_type": form.peft_type, "modules_to_save": list(family.class_head) or None}
        stored |= {form.prefix + name: tensor for name, tensor in tensors.items()}
    else:
        for name, layer in lora_layers(model).items():
            tensors[f"{name}.lora_B"] = layer.spread(tensors[f"{name}.lora_B"])
        rows = list(modules_with_rows(model).items())
        if len(rows) == 2 and rows[0][1].token_rows is rows[1][1].token_rows:
            del tensors[rows.pop()[0] + ROWS]  # PEFT ties the head's rows to the embedding's by itself
        config = _config(family, description)
        config["trainable_token_indices"] = {name: adapter.token_ids for name, _ in rows} or None
        stored = {_peft_key(name): tensor for name, tensor in tensors.items()}
    common = {
        "task_type": "SEQ_CLS" if family.classifies else "CAUSAL_LM" if family.kind == "decoder" else "SEQ_2_SEQ_LM",
        "base_model_name_or_path": description.model.name,
        "revision": description.model.revision,
        "inference_mode": True,
    }
    save_file({key: tensor.contiguous() for key, tensor in stored.items()}, folder / WEIGHTS, {"format": "pt"})
    write_json(folder / CONFIG, config | common)


def read_peft(folder: Path) -> Adapter:
    if not (folder / CONFIG).exists():
        raise InputError(f"{folder} is not a PEFT folder: it has no {CONFIG}.")
    config, description = read_settings(folder / CONFIG), Description.read(folder)
    for method, form in PEFT_FORMS.items():
        if form.peft_type == config.get("peft_type"):
            stored = _read_weights(folder)
            try:
                own, tensors = form.read(config, stored)
            except KeyError as error:
                raise InputError(f"{folder} lacks {error}, which PEFT always writes. Check the folder.") from None
            tensors |= {key.removeprefix(form.prefix): tensor for key, tensor in stored.items()}
            return Adapter(str(folder), tensors, own | {"type": method})
    unsupported = [key for key in VARIANTS if config.get(key)]
    unsupported += ["peft_type"] * (config.get("peft_type") != "LORA")
    unsupported += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(CHANGES_BASE)
    if unsupported:
        key = unsupported[0]
        raise InputError(f"{folder / CONFIG}: {key} is {config.get(key)!r}, which zerolora cannot continue.")
    tensors = {_our_key(key): tensor for key, tensor in _read_weights(folder).items()}

    def scale(layer: str = "") -> float:
        def setting(key: str, patterns: str) -> float:
            found = (value for pattern, value in (config.get(patterns) or {}).items() if matches(layer, pattern))
            return float(next(found, config.get(key, 8)))

        r = setting("r", "rank_pattern")
        return setting("lora_alpha", "alpha_pattern") / (math.sqrt(r) if config.get("use_rslora") else r)

    layers = list({key.rpartition(".")[0]: None for key in tensors if key.endswith((".lora_A", ".lora_B"))})
    if description:
        settings = lasting_settings(description.method)
    else:
        chosen, targets = config.get("layers_to_transform"), config.get("target_modules")
        if isinstance(targets, list):  # PEFT passes over names that the model lacks
            targets = [name for name in targets if any(matches(layer, name) for layer in layers)] or targets
        settings = {
            "r": config.get("r", 8),
            "alpha": scale() * config.get("r", 8),
            "targets": layers if config.get("exclude_modules") else targets,
            "layers": None if chosen == [] else chosen,
            "modules_to_save": [
                name for name in config.get("modules_to_save") or [] if name not in ("classifier", "score")
            ],
            "dora": bool(config.get("use_dora")),
        }
    ids = config.get("trainable_token_indices") or []
    id_lists = list(ids.values()) if isinstance(ids, dict) else [ids]
    if any(other != id_lists[0] for other in id_lists):
        raise InputError(f"{folder / CONFIG}: trainable_token_indices must be the same for the embedding and the head.")
    return Adapter(str(folder), tensors, settings, {layer: scale(layer) for layer in layers}, id_lists[0])


def _read_weights(folder: Path) -> dict[str, Tensor]:
    if not (folder / WEIGHTS).exists() and (folder / "adapter_model.bin").exists():
        return read_torch_file(folder / "adapter_model.bin")
    return read_tensors(folder / WEIGHTS)[0]


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """And the file's metadata."""
    try:
        with safe_open(path, "pt") as file:
            return {key: file.get_tensor(key) for key in list(file.keys())}, file.metadata() or {}
    except (OSError, SafetensorError) as error:
        raise InputError(f"{path} cannot be read: {error}.") from None


def read_torch_file(path: Path) -> dict[str, Tensor]:
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # the unpickler fails in many ways, and its message advises turning its safety off
        tensors = None
    if not isinstance(tensors, dict) or not all(isinstance(tensor, Tensor) for tensor in tensors.values()):
        raise InputError(f"{path} is not a file of named tensors, as torch.save writes them. Check the path.")
    return tensors


def _config(family: Family, description: Description) -> dict[str, Any]:
    """A fused layer with a pair for each part is one pair of a higher rank to PEFT, at the same scale."""
    spec, model = description.method, family.model
    assert isinstance(spec, LoraSpec)
    layers = lora_layers(model)
    pairs = min(layer.pairs for layer in layers.values())
    wider = {re.escape(name): layer.pairs for name, layer in layers.items() if layer.pairs != pairs}
    # Servers expect short names, which serve unless they would match further modules.
    short = {leaf(name) for name in layers}
    exact = {name for name, _ in model.named_modules() if leaf(name) in short} == layers.keys()
    exact &= all(len(whole_shape(p)) < 3 for p in model.parameters())  # PEFT extends short names to stacked experts

    def alpha(count: int) -> float:
        value = float(spec.alpha * (math.sqrt(count) if spec.rslora else count))
        return int(value) if value.is_integer() else value

    return {
        "peft_type": "LORA",
        "use_rslora": spec.rslora,
        "use_dora": spec.dora,
        "r": spec.r * pairs,
        "lora_alpha": alpha(pairs),
        "lora_dropout": spec.dropout,
        "rank_pattern": {name: spec.r * count for name, count in wider.items()},
        "alpha_pattern": {name: alpha(count) for name, count in wider.items()},
        "target_modules": sorted(short) if exact else list(layers),
        "fan_in_fan_out": any(layer.fan_in_fan_out for layer in layers.values()),
        "bias": "none",
        "modules_to_save": list(saved_modules(spec, model) | family.class_head) or None,
    }


def _peft_key(name: str) -> str:
    ours = next((suffix for suffix in SUFFIXES if name.endswith(suffix)), "")
    return PREFIX + name.removesuffix(ours) + SUFFIXES.get(ours, "")


def _our_key(key: str) -> str:
    if not key.startswith(PREFIX):
        return f"{key} (without the prefix {PREFIX})"
    name = key.removeprefix(PREFIX)
    return next((name.removesuffix(theirs) + ours for ours, theirs in SUFFIXES.items() if name.endswith(theirs)), name)
