"""An adapter's folder: PEFT's where that has the method, and otherwise the trained tensors under their own names."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn

from launcher.export.adapter import Adapter
from launcher.export.description import Description, lasting_settings
from launcher.export.peft import is_in_peft, read_peft, read_tensors, write_peft
from launcher.files import drafting
from launcher.models.families import family_of
from launcher.models.summaries import SUMMARY_FILE, SUMMARY_KEY, stored_summary_tokens
from launcher.models.weights import trainable_parameters
from launcher.spec.methods import PrefixSpec

log = logging.getLogger(__name__)

WEIGHTS, TOKEN_IDS = "trained.safetensors", "token_ids"


def write_adapter(folder: Path, adapter: Adapter, model: nn.Module, tokenizer: Any, description: Description) -> None:
    method, in_peft = description.method, is_in_peft(description.method, family_of(model))
    with drafting(folder) as draft:
        draft.mkdir()
        if SUMMARY_KEY in (tensors := dict(adapter.tensors)):
            save_file({SUMMARY_KEY: tensors.pop(SUMMARY_KEY)}, draft / SUMMARY_FILE)
        if in_peft:
            write_peft(draft, replace(adapter, tensors=tensors), model, description)
        # PEFT keeps a prefix without the network that made it, which further training needs.
        if not in_peft or (isinstance(method, PrefixSpec) and method.bottleneck):
            tensors = {name: tensors[name] for name in trainable_parameters(model) if name in tensors}
            save_file(tensors, draft / WEIGHTS, {TOKEN_IDS: " ".join(map(str, adapter.token_ids))})
        description.write(draft, model, tokenizer)
        if in_peft and (changed := description.model.changes):
            log.warning("Stock PEFT knows nothing of %s. For other tools, export with --format merged.", changed[0])
        adapter.check_reloaded(read_adapter(draft), model)


def read_adapter(folder: Path) -> Adapter:
    adapter, summary = _read_method(folder), stored_summary_tokens(folder)
    return adapter if summary is None else replace(adapter, tensors=adapter.tensors | {SUMMARY_KEY: summary})


def _read_method(folder: Path) -> Adapter:
    if not (folder / WEIGHTS).exists() or not (description := Description.read(folder)):
        return read_peft(folder)
    tensors, notes = read_tensors(folder / WEIGHTS)
    return Adapter(
        str(folder), tensors, lasting_settings(description.method), {}, [*map(int, notes[TOKEN_IDS].split())]
    )
