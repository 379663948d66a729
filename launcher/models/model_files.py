"""A model's files, in a folder or on the hub."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import GatedRepoError, HFValidationError, RevisionNotFoundError
from safetensors import safe_open

from launcher.errors import InputError
from launcher.spec.job import ModelSpec

log = logging.getLogger(__name__)


def stored_tensor(files: Iterable[Path], name: str) -> torch.Tensor | None:
    for path in files:
        if path.suffix == ".bin":
            found = torch.load(path, map_location="cpu", mmap=True, weights_only=True).get(name)
        else:
            with safe_open(path, "pt") as file:
                found = file.get_tensor(name) if name in list(file.keys()) else None
        if found is not None:
            return found
    return None


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def check_folder(folder: Path) -> None:
    if (folder / "adapter_config.json").exists():
        raise InputError(f"model.name: {folder} holds an adapter. Name its base, and the adapter in method.init_from.")
    if not (folder / "config.json").exists() or not weight_files(folder):
        raise InputError(f"model.name: {folder} is not a model folder: it needs config.json and model.safetensors.")


def hub_problem(error: BaseException | None) -> str | None:
    while error:
        if isinstance(error, GatedRepoError):
            return "the model is gated. Accept its terms on huggingface.co, then run `hf auth login` or set HF_TOKEN"
        if isinstance(error, RevisionNotFoundError):
            return "model.revision is not one of its branches, tags or commits"
        error = error.__cause__
    return None


def hub_commit(spec: ModelSpec) -> str:
    try:
        config: Any = hf_hub_download(spec.name, "config.json", revision=spec.revision)
    except HFValidationError:
        raise InputError(
            f"model.name: {spec.name} is neither a folder nor a name on the hub. Check the path."
        ) from None
    except OSError as error:
        log.debug("The hub said: %s", error)
        cause = hub_problem(error) or (
            "there is no such folder, and the hub does not give out a model of that name. Check the spelling and the "
            "connection; a private or gated model also needs `hf auth login` or HF_TOKEN"
        )
        raise InputError(f"model.name: {spec.name}: {cause}.") from None
    return Path(config).parent.name
