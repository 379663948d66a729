"""The loralib file: what `loralib.lora_state_dict` gives, saved with `torch.save`."""

import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.engine.backend import read_whole
from launcher.engine.engine import Engine
from launcher.engine.loop import Hook, Progress
from launcher.errors import InputError, listing
from launcher.export.adapter import Adapter, adapter_parameters
from launcher.export.description import lasting_settings
from launcher.export.peft import read_torch_file
from launcher.files import drafting
from launcher.spec.methods import LoraSpec

# The later files of ChatGLM-finetune-LoRA keep one layer for each of Q, K and V.
_SPLIT_KEY = re.compile(
    r"(?P<layer>.*?)(?:\.model)?\.linear_(?P<part>[qkv])\.lora_(?P<matrix>[AB])(?:\.default)?\.weight"
)


def check_expressible(model: nn.Module) -> None:
    if others := [name for name in adapter_parameters(model) if not name.endswith(("lora_A", "lora_B"))]:
        raise InputError(f"A loralib file holds LoRA matrices only, and would lose {listing(others)}. Export as PEFT.")


def write_loralib(path: Path, adapter: Adapter, model: nn.Module, spec: LoraSpec) -> None:
    check_expressible(model)
    tensors: Any = OrderedDict(adapter.tensors)
    # The keys hold neither the scale nor the layout. torch keeps this attribute of a state dict, and loaders skip it.
    tensors._metadata = {"zerolora": lasting_settings(spec)}
    with drafting(path) as draft:
        torch.save(tensors, draft)
        adapter.check_reloaded(read_loralib(draft), model)


def read_loralib(path: Path) -> Adapter:
    stored = read_torch_file(path)
    tensors, flags = _joined(stored)
    downs = {key.removesuffix(".lora_A"): tensor for key, tensor in tensors.items() if key.endswith(".lora_A")}
    if settings := getattr(stored, "_metadata", {}).get("zerolora"):
        return Adapter(str(path), tensors, settings, dict.fromkeys(downs, LoraSpec.model_validate(settings).scale))
    ups = [tensor for key, tensor in tensors.items() if key.endswith(".lora_B") and tensor.ndim == 2]
    if not ups:
        raise InputError(f"{path} holds no keys that end in .lora_B, but {listing(stored, 4)}.")
    # A file that loralib wrote was trained on thirds, whatever the model's real layout.
    settings = {"r": ups[0].shape[1], "qkv_layout": "thirds"}
    if not flags and all(len(down) == 3 * settings["r"] for down in downs.values()):
        flags = [True, True, True]
    return Adapter(str(path), tensors, settings | ({"enable_lora": flags} if flags else {}))


def _joined(stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], list[bool] | None]:
    """Stack split layers as `loralib.MergedLinear` does, and say which of Q, K and V there are."""
    tensors: dict[str, Tensor] = {}
    split: dict[str, dict[str, Tensor]] = {}
    for key, tensor in stored.items():
        if match := _SPLIT_KEY.fullmatch(key):
            split.setdefault(f"{match['layer']}.lora_{match['matrix']}", {})[match["part"]] = tensor
        else:
            tensors[key] = tensor
    tensors |= {key: torch.cat([parts[part] for part in "qkv" if part in parts]) for key, parts in split.items()}
    return tensors, [any(part in parts for parts in split.values()) for part in "qkv"] if split else None


class ExportEveryEpoch(Hook):
    name = "loralib"

    def __init__(self, folder: Path, spec: LoraSpec) -> None:
        self._folder, self._spec = folder, spec

    def before_training(self, progress: Progress, engine: Engine) -> None:
        check_expressible(engine.network.model)

    def after_step(self, progress: Progress, engine: Engine) -> None:
        if progress.ended_epoch:
            model, path = engine.network.model, self._folder / f"finetune_{progress.ended_epoch - 1}.pt"
            adapter = Adapter.of(model, read_whole)
            engine.ranks.on_first(lambda: write_loralib(path, adapter, model, self._spec))
