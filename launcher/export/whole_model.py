"""The folder that stock transformers loads: a fully tuned model, or one with its adapter merged in."""

from collections.abc import Callable, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import xxhash
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion
from transformers.dynamic_module_utils import custom_object_save

from launcher.engine.backend import read_whole
from launcher.engine.device import release
from launcher.engine.ranks import Ranks
from launcher.errors import JobError, listing
from launcher.export.description import Description
from launcher.files import draft_of, publish, remove, write_json
from launcher.methods.targets import layer_of
from launcher.models.families import SHAPE
from launcher.models.summaries import SUMMARY_FILE, SUMMARY_KEY, stored_summary_tokens

FILE_BYTES = 1 << 30
NamedTensors = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Result:
    """A trained model that is about to be written by all ranks."""

    model: Any
    tokenizer: Any
    description: Description
    ranks: Ranks
    load: Callable[[Path], nn.Module]
    """Opens an exported whole model, sharded as the trained one is."""
    check_stop: Callable[[], None]


def stored_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and persistent buffers, whole, one at a time. A tied weight comes once."""
    seen = set()
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) not in seen:
            seen.add(id(tensor))
            yield name, read_whole(tensor)


def write_model(
    folder: Path, tensors: NamedTensors, model: Any, tokenizer: Any, description: Description, **settings: Any
) -> None:
    """Write into an empty folder. `settings` replace those of the model's config."""
    files: list[list[str]] = []
    size = 0
    for shard in _shards(tensors):
        if SUMMARY_KEY in shard:
            save_file({SUMMARY_KEY: shard.pop(SUMMARY_KEY)}, folder / SUMMARY_FILE)
        # Under the names of published checkpoints, which other tools read too.
        stored = {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, shard).items()}
        try:
            save_file(stored, folder / f"{len(files)}.part", {"format": "pt"})
        except SafetensorError as error:
            raise JobError(f"{folder}: {error}") from None
        files.append(list(stored))
        size += sum(tensor.nbytes for tensor in stored.values())
    names = [f"model-{index + 1:05}-of-{len(files):05}.safetensors" for index in range(len(files))]
    for index, name in enumerate(names):
        (folder / f"{index}.part").rename(folder / (name if len(files) > 1 else "model.safetensors"))
    if len(files) > 1:
        places = {key: name for name, keys in zip(names, files, strict=True) for key in keys}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": size}, "weight_map": places})

    config = deepcopy(model.config)
    config.update({"architectures": [type(model).__name__], **settings})
    if SHAPE in settings:
        delattr(config, SHAPE)
    if model._auto_class:
        custom_object_save(model, folder, config=config)
    config.save_pretrained(folder)
    description.write(folder, model, tokenizer)


def _shards(tensors: NamedTensors) -> Iterator[dict[str, Tensor]]:
    """A layer stays in one file, as a published checkpoint may join tensors that the model keeps apart."""
    shard: dict[str, Tensor] = {}
    size, last_layer = 0, None
    for name, tensor in tensors:
        if size >= FILE_BYTES and (layer_of(name) is None or layer_of(name) != last_layer):
            yield shard
            shard, size = {}, 0
        shard[name] = tensor.to("cpu", copy=True)
        size, last_layer = size + tensor.nbytes, layer_of(name)
    yield shard


def export_tuned(folder: Path, result: Result) -> None:
    """Write a fully tuned model, free it, and compare what is loaded from the files. Every rank must make the call."""
    model, ranks = result.model, result.ranks
    written: dict[str, str] = {}

    def noted(model: nn.Module, digests: dict[str, str]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in stored_tensors(model):
            result.check_stop()
            digests[name] = tensor_digest(tensor)
            yield name, tensor

    draft, tensors = draft_of(folder), noted(model, written)
    try:
        with ranks.together():
            try:
                if ranks.is_first:
                    remove(draft)
                    draft.mkdir(parents=True)
                    write_model(draft, tensors, model, result.tokenizer, result.description, dtype=torch.float32)
            finally:
                for _ in tensors:  # gathering needs every rank, also after one has failed
                    pass
        release(model)
        reloaded: dict[str, str] = {}
        for _ in noted(result.load(draft), reloaded):
            pass
        with ranks.together():
            if (summary := stored_summary_tokens(draft)) is not None:
                reloaded[SUMMARY_KEY] = tensor_digest(summary)
            if different := [name for name in written | reloaded if written.get(name) != reloaded.get(name)]:
                raise JobError(f"The export differs from the trained model in {listing(different)}.")
        ranks.on_first(lambda: publish(folder))
    finally:
        if ranks.is_first:
            remove(draft)


def tensor_digest(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
