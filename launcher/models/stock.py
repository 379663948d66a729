"""The stock forward pass of each kind of model, on rows that are padded on the right."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from launcher.data.example import TokenSequence
from launcher.models.families import Encoder, EncoderDecoder, Family


def padded(rows: Sequence[np.ndarray], device: torch.device, filler: int = 0) -> Tensor:
    table = np.full((len(rows), max(map(len, rows))), filler, np.int64)
    for own, row in zip(table, rows, strict=True):
        own[: len(row)] = row
    return torch.from_numpy(table).to(device)


def real(rows: Sequence[np.ndarray], device: torch.device) -> Tensor:
    return padded([np.ones_like(row) for row in rows], device)


def stock_logits(family: Family, sequences: Sequence[TokenSequence], device: torch.device) -> Tensor:
    """`[targets, vocabulary or classes]`"""
    model, pad = family.model, getattr(family.config, "pad_token_id", None) or 0
    if isinstance(family, EncoderDecoder):
        sources, answers = zip(*map(family.source_and_answer, sequences), strict=True)
        inputs = {"input_ids": padded(sources, device, pad), "attention_mask": real(sources, device)}
        inputs |= {"decoder_input_ids": padded(answers, device, pad), "decoder_attention_mask": real(answers, device)}
        return model(**inputs, use_cache=False).logits[inputs["decoder_attention_mask"].bool()]
    if isinstance(family, Encoder):
        rows = [sequence.inputs for sequence in sequences]
        types = padded([family.token_types(row) for row in rows], device)
        return model(
            input_ids=padded(rows, device, pad), attention_mask=real(rows, device), token_type_ids=types
        ).logits
    if family.classifies:  # the model would look for each row's end by its padding, which may be a real token too
        return torch.cat([model(input_ids=padded([one.inputs], device), use_cache=False).logits for one in sequences])
    # A causal model needs no mask for padding on the right. Some models' own code fails on a token that is not theirs.
    width = max(map(len, sequences))
    ids = padded([np.pad(one.ids, (0, width - len(one)), mode="edge") for one in sequences], device)
    targets = padded([one.supervised for one in sequences], device).bool()
    return model(input_ids=ids, use_cache=False).logits[:, :-1][targets[:, 1:]]
