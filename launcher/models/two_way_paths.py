"""Paths without padding for models whose attention looks both ways, so that no prefix can be shared."""

import math
from functools import partial
from itertools import accumulate, pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from launcher.data.batch import Batch
from launcher.data.cutting import deal
from launcher.models import tree_backend
from launcher.models.families import Encoder, EncoderDecoder, Family
from launcher.models.paths import ChunkedHeadPath, PackedPath, Path
from launcher.models.stock import padded
from launcher.ops.attention import tree_attention
from launcher.ops.tree import Branch, Tree
from launcher.spec.job import Packing

ROW_TOKENS = 128  # in wider rows, attention to other examples' tokens costs more than the padding that it saves


class EncoderPath(Path):
    """One flat row, in which each example attends to itself."""

    name = "packed"
    packing: ClassVar[Packing] = "packed"
    family: Encoder

    def attention(self) -> str | None:
        return tree_backend.NAME

    def logits(self, batch: Batch) -> Tensor:
        family, device, rows = self.family, batch.tokens.device, [sequence.inputs for sequence in batch.sequences]
        starts = [0, *accumulate(map(len, rows))]
        tree = Tree([Branch(slice(*ends), (slice(*ends),)) for ends in pairwise(starts)])
        positions = [np.arange(len(row)) + family.first_position for row in rows]
        ids, places, types = (
            padded([np.concatenate(parts)], device) for parts in (rows, positions, [*map(family.token_types, rows)])
        )
        base = family.model.base_model
        x = base.embeddings(input_ids=ids, position_ids=places, token_type_ids=types)
        attend = partial(tree_attention, tree=tree, kernels=self.kernels)
        hidden = base.encoder(
            x,
            attention_mask=tree_backend.BOTH_WAYS,
            prefix_tree=tree_backend.Pass(batch, lambda _, *states, options: attend(*states, options=options)),
        )[0]
        return family.classified(hidden[0, starts[:-1], None])


class RowsPath(ChunkedHeadPath):
    """For T5, whose positions are relative: several examples lie in each row, and masks keep them apart."""

    name = "packed"
    packing: ClassVar[Packing] = "packed"
    family: EncoderDecoder

    def hidden(self, batch: Batch) -> Tensor:
        model, device = self.family.model, batch.tokens.device
        sources, answers = zip(*map(self.family.source_and_answer, batch.sequences), strict=True)
        count = math.ceil(sum(map(len, sources)) / max(ROW_TOKENS, *map(len, sources)))
        rows = deal(range(len(sources)), lambda index: len(sources[index]) + len(answers[index]), count)

        def laid_out(parts: tuple[np.ndarray, ...]) -> tuple[Tensor, Tensor]:
            """The ids, and which example each slot belongs to."""
            owners = [np.repeat(row, [len(parts[index]) for index in row]) for row in rows]
            return padded([np.concatenate([parts[index] for index in row]) for row in rows], device), padded(
                owners, device, -1
            )

        (source_ids, source_owners), (answer_ids, owners) = laid_out(sources), laid_out(answers)
        x = model.get_encoder().embed_tokens(source_ids)

        def mask(queries: Tensor, keys: Tensor, *, causal: bool = False) -> Tensor:
            seen = queries[:, None, :, None] == keys[:, None, None, :]
            # Not the least value, as the position bias is added to it.
            return torch.where(seen.tril() if causal else seen, 0, torch.finfo(x.dtype).min / 2).to(x.dtype)

        encoded = model.get_encoder()(inputs_embeds=x, attention_mask=mask(source_owners, source_owners))[0]
        hidden = model.get_decoder()(
            input_ids=answer_ids,
            attention_mask=mask(owners, owners, causal=True),
            encoder_hidden_states=encoded,
            encoder_attention_mask=mask(owners, source_owners),
            use_cache=False,
        )[0]
        order = owners.flatten().argsort(stable=True)[-len(batch.target_labels) :]
        scaled = getattr(
            model.config, "scale_decoder_outputs", model.config.model_type == "t5" and model.config.tie_word_embeddings
        )
        return hidden.flatten(0, 1)[order] * (hidden.shape[-1] ** -0.5 if scaled else 1)


def packed_path(family: Family) -> type[Path]:
    return {"decoder": PackedPath, "encoder": EncoderPath, "encoder_decoder": RowsPath}[family.kind]
