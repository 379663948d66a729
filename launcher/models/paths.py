"""Paths: the ways to run a micro-batch through a model. All give the stock model's result."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.data.batch import Batch
from launcher.data.example import TokenSequence
from launcher.models import tree_backend
from launcher.models.families import Family
from launcher.ops.loss import Product, cross_entropy_sum, scores_of, target_scores
from launcher.ops.matrices import MatrixPair
from launcher.plan.kernels import Kernels
from launcher.spec.job import Packing


class Path(ABC):
    name: ClassVar[str]
    packing: ClassVar[Packing]

    def __init__(self, family: Family, kernels: Kernels | None = None) -> None:
        self.family, self.kernels = family, kernels or Kernels()

    def attention(self) -> str | None:
        """The attention backend that the model must be set to. None for its own."""
        return None

    def settle(self) -> None:  # noqa: B027
        """No other path will be taken, so free what only they would need."""

    def unchanging(self) -> AbstractContextManager[None]:
        """No weight changes inside, and no gradient is taken, so what is derived from the weights may be kept."""
        return nullcontext()

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """`[targets, vocabulary]`"""

    def loss(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Cross-entropy summed over the targets, in fp32."""
        return F.cross_entropy(self.logits(batch).float(), batch.target_labels, reduction="sum")

    def scores(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """`[2, targets]`, without a gradient: each label's log-probability, and whether it is the likeliest token."""
        return scores_of(self.logits(batch).float(), batch.target_labels)


class PaddedPath(Path):
    """The stock forward pass. Padding goes on the right, where a causal model needs no mask for it."""

    name = "padded"
    packing: ClassVar[Packing] = "padded"

    def logits(self, batch: Batch) -> Tensor:
        return self._stock_logits(batch.sequences, batch.tokens.device)

    def _stock_logits(self, sequences: tuple[TokenSequence, ...], device: torch.device) -> Tensor:
        ids = np.empty((len(sequences), max(map(len, sequences))), dtype=np.int64)
        supervised = np.zeros(ids.shape, dtype=np.bool_)
        for row, sequence in enumerate(sequences):
            ids[row] = np.pad(sequence.ids, (0, ids.shape[1] - len(sequence)), mode="edge")
            supervised[row, : len(sequence)] = sequence.supervised
        rows, places = (torch.from_numpy(index).to(device) for index in np.nonzero(supervised))
        return self.family.model(input_ids=torch.from_numpy(ids).to(device), use_cache=False).logits[rows, places - 1]


class SinglePath(PaddedPath):
    """The stock forward pass on each sequence alone, which is right by definition."""

    name = "single"
    packing: ClassVar[Packing] = "single"

    def logits(self, batch: Batch) -> Tensor:
        return torch.cat([self._stock_logits((sequence,), batch.tokens.device) for sequence in batch.sequences])


class PackedPath(Path):
    """The stock modules on a prefix tree, with logits for supervised positions only."""

    name = "packed"
    packing: ClassVar[Packing] = "packed"
    head_matrix: MatrixPair | None = None

    def attention(self) -> str | None:
        return tree_backend.NAME

    def hidden(self, batch: Batch) -> Tensor:
        """The head's input, `[targets, width]`."""
        output = self.family.model.base_model(
            input_ids=batch.tokens[None],
            position_ids=batch.positions[None],
            # With no mask, transformers would guess at sequence boundaries from the positions.
            attention_mask=torch.ones_like(batch.tokens[None], dtype=torch.bool),
            use_cache=False,
            prefix_tree=(batch, self.kernels),
        )
        return output[0][0][batch.target_slots]

    def logits(self, batch: Batch) -> Tensor:
        head, hidden = self.family.head, self.hidden(batch)
        if self.head_matrix and type(head) is nn.Linear and not torch.is_grad_enabled():
            return self.family.logit_transform(
                self.head_matrix[0].times(hidden.to(head.weight.dtype), head.bias).float()
            )
        return self.family.logit_transform(head(hidden).float())

    def loss(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        return self.head_loss(self.hidden(batch), batch.target_labels, dtype)

    def scores(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        if not self._head_is_products:
            return super().scores(batch, dtype)
        head, products = self.family.head, self._products(self.hidden(batch))
        return target_scores(
            products, head.bias, batch.target_labels, self.family.logit_transform, dtype, self.head_matrix
        )

    def head_loss(self, hidden: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        head, transform = self.family.head, self.family.logit_transform
        if not self._head_is_products:
            return F.cross_entropy(transform(head(hidden).float()), labels, reduction="sum")
        compiled = self.kernels.compiling != "off"
        return cross_entropy_sum(
            self._products(hidden), head.bias, labels, transform, dtype, first=self.head_matrix, compiled=compiled
        )

    @property
    def _head_is_products(self) -> bool:
        return type(self.family.head) is nn.Linear or hasattr(self.family.head, "low_rank")

    def _products(self, hidden: Tensor) -> list[Product]:
        head = self.family.head
        return [(hidden, head.weight), *([head.low_rank(hidden)] if hasattr(head, "low_rank") else [])]
