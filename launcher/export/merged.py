"""Merging an adapter into its base."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from launcher.data.batch import Batch
from launcher.errors import JobError
from launcher.export.description import Description
from launcher.export.whole_model import release, write_model
from launcher.files import drafting
from launcher.methods.lora_layer import LoraLinear
from launcher.models.network import Network
from launcher.models.precision import row_errors

# On the worst position, how far the logits may move, as a share of their spread. The model is run in fp32, so this
# measures the rounding of the merged weights alone.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def export_merged(
    folder: Path,
    network: Network,
    tokenizer: Any,
    description: Description,
    load: Callable[[Path], nn.Module],
    sample: Batch,
    dtype: torch.dtype,
) -> None:
    """Write the merged model, free the trained one, and compare what `load` makes of the files."""
    model, head = network.model, network.family.head
    tied = head.weight is network.family.embedding.weight and not isinstance(head, LoraLinear)
    with torch.no_grad(), drafting(folder) as draft:
        expected = network.exact_logits(sample)
        draft.mkdir()
        tensors = _merged_tensors(model, dtype, without=network.family.name_of(head) + ".weight" if tied else "")
        write_model(draft, tensors, model, tokenizer, description, dtype=dtype, tie_word_embeddings=tied)
        release(model)
        error = float(row_errors(Network(load(draft), dtype, network.device).exact_logits(sample), expected).max())
        if error > TOLERANCE[dtype]:
            raise JobError(
                f"Merged into {dtype}, the logits differ from the trained model's by {error:.2g} of their spread, and "
                f"{TOLERANCE[dtype]:g} is allowed. Add --precision fp32, or export as PEFT."
            )


def _merged_tensors(model: nn.Module, dtype: torch.dtype, without: str) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in model.state_dict(keep_vars=True).items():
        owner_name, _, key = name.rpartition(".")
        owner: Any = model.get_submodule(owner_name)
        if name == without or key in ("lora_A", "lora_B", "token_rows"):
            continue
        value = tensor.detach()
        if key == "weight" and isinstance(owner, LoraLinear):
            value = owner.merged_weight()
        elif key == "weight" and hasattr(owner, "token_rows"):
            value = value.float().index_copy(0, owner.token_ids, owner.token_rows)
        yield name, value.to(dtype) if isinstance(tensor, nn.Parameter) else value
