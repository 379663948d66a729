"""Paths: the ways to run a micro-batch through a model. All give the stock model's result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.data.batch import Batch
from launcher.data.example import TokenSequence
from launcher.models import tree_backend
from launcher.models.families import Family
from launcher.models.linear import dense_weight, hold_as
from launcher.models.root import embedded, root_of
from launcher.models.stock import padded, real, stock_logits
from launcher.models.weights import frozen_linears
from launcher.ops.attention import AttentionOptions
from launcher.ops.loss import (
    Product,
    cross_entropy_sum,
    divergence_sum,
    scores_of,
    target_log_probabilities,
    target_scores,
)
from launcher.ops.matrices import BlockedMatrix, MatrixPair, PlainMatrix, matrix_pair
from launcher.plan.kernels import Kernels
from launcher.spec.job import Packing


class Path(ABC):
    name: ClassVar[str]
    packing: ClassVar[Packing]
    shares: ClassVar[bool] = False
    """It runs the batch's prefix tree."""

    def __init__(self, family: Family, kernels: Kernels | None = None) -> None:
        self.family, self.kernels = family, kernels or Kernels()

    def attention(self) -> str | None:
        """The attention backend that the model must be set to. None for its own."""
        return None

    def settle(self) -> None:
        """No other path will be taken, so free what only they would need."""
        for layer in frozen_linears(self.family) if self.kernels.matrices == "blocked" else ():
            hold_as(layer, matrix_pair(dense_weight(layer), "blocked"))

    def twins(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Results of its own kernels, each beside that of plain PyTorch."""
        return []

    def unchanging(self) -> AbstractContextManager[None]:
        """No weight changes inside, and no gradient is taken, so what is derived from the weights may be kept."""
        return nullcontext()

    @contextmanager
    def keeping_layers(self) -> Iterator[list[Tensor]]:
        """Gives a list that each layer's output is added to."""
        outputs: list[Tensor] = []

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            outputs.append(output if isinstance(output, Tensor) else output[0])

        with ExitStack() as hooks:
            for layer in self.family.layers:
                hooks.enter_context(layer.register_forward_hook(keep))
            yield outputs

    def lesson(self, features: Tensor) -> Any:
        """What `divergence` needs of a teacher whose path is of this kind."""
        return features

    def divergence(self, features: Tensor, lesson: Any, temperature: float, dtype: torch.dtype) -> Tensor:
        """KL(teacher, this model), summed over the targets."""
        own, wanted = ((logits.float() / temperature).log_softmax(-1) for logits in (features, lesson))
        return F.kl_div(own, wanted, reduction="sum", log_target=True)

    @abstractmethod
    def logits(self, batch: Batch) -> Tensor:
        """`[targets, vocabulary]`"""

    def features(self, batch: Batch) -> Tensor:
        """What `head_loss` and `head_scores` take, with a row for each target."""
        return self.logits(batch)

    def features_and_states(self, batch: Batch, slots: Tensor) -> tuple[Tensor, Tensor]:
        """For a decoder and a batch that shares nothing. The states are those at `slots`, after the last norm."""
        rows = [np.arange(branch.slots.start, branch.slots.stop) for branch in batch.tree.branches]
        table, is_real = padded(rows, slots.device), real(rows, slots.device).bool()
        output = self.family.model(
            inputs_embeds=embedded(self.family.embedding, batch.tokens, batch.supplied)[table],
            position_ids=batch.positions[table],
            attention_mask=torch.ones_like(table),  # a causal model needs none for padding on the right
            use_cache=False,
            output_hidden_states=True,
        )
        return output.logits[is_real][batch.target_slots], output.hidden_states[-1][is_real][slots]

    def loss(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """Cross-entropy summed over the targets, in fp32."""
        return self.head_loss(self.features(batch), batch.target_labels, dtype)

    def head_loss(self, features: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        return F.cross_entropy(features.float(), labels, reduction="sum")

    def log_probabilities(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        """`[targets]`, in fp32."""
        return -F.cross_entropy(self.logits(batch).float(), batch.target_labels, reduction="none")

    def head_scores(self, features: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        return scores_of(features.float(), labels)


class PaddedPath(Path):
    """The stock forward pass."""

    name = "padded"
    packing: ClassVar[Packing] = "padded"

    def logits(self, batch: Batch) -> Tensor:
        return stock_logits(self.family, batch.sequences, batch.tokens.device)


class SinglePath(Path):
    """The stock forward pass on each sequence alone, which is right by definition."""

    name = "single"
    packing: ClassVar[Packing] = "single"

    def logits(self, batch: Batch) -> Tensor:
        family, device = self.family, batch.tokens.device
        if family.kind != "encoder":
            return torch.cat([stock_logits(family, [sequence], device) for sequence in batch.sequences])
        # Rows of one length need no padding and no mask, so together they are as they would be alone.
        rows: dict[TokenSequence, Tensor] = {}
        for _, alike in groupby(sorted(batch.sequences, key=len), key=len):
            rows |= zip(group := list(alike), stock_logits(family, group, device), strict=True)
        return torch.stack([rows[sequence] for sequence in batch.sequences])


class ChunkedHeadPath(Path):
    """Computes logits for supervised positions only, and a chunk at a time."""

    head_matrix: MatrixPair | None = None

    @abstractmethod
    def hidden(self, batch: Batch) -> Tensor:
        """The head's input, `[targets, width]`."""

    def settle(self) -> None:
        super().settle()
        self._pack_head()

    def _pack_head(self) -> None:
        weight = self.family.head.weight
        if self.kernels.matrices == "blocked" and not weight.requires_grad:
            # The backward product gains too little to be worth a copy.
            self.head_matrix = BlockedMatrix(weight.data), PlainMatrix(weight.data.T)

    def features(self, batch: Batch) -> Tensor:
        return self.hidden(batch)

    def features_and_states(self, batch: Batch, slots: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(replace(batch, target_slots=torch.cat([batch.target_slots, slots])))
        return hidden[: len(batch.target_slots)], hidden[len(batch.target_slots) :]

    def logits(self, batch: Batch) -> Tensor:
        return self.head_logits(self.hidden(batch))

    def head_logits(self, hidden: Tensor) -> Tensor:
        head = self.family.head
        if self.head_matrix and type(head) is nn.Linear and not torch.is_grad_enabled():
            return self.family.logit_transform(
                self.head_matrix[0].times(hidden.to(head.weight.dtype), head.bias).float()
            )
        return self.family.logit_transform(head(hidden).float())

    def log_probabilities(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        if not self._head_is_products:
            return super().log_probabilities(batch, dtype)
        function = partial(target_log_probabilities, triton=self.kernels.triton)
        return self._by_chunks(function, self.hidden(batch), batch.target_labels, dtype)

    def head_scores(self, hidden: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        if not self._head_is_products:
            return scores_of(self.head_logits(hidden), labels)
        return self._by_chunks(target_scores, hidden, labels, dtype)

    def _by_chunks(self, function: Callable[..., Tensor], hidden: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        family = self.family
        return function(
            self._products(hidden), family.head.bias, labels, family.logit_transform, dtype, self.head_matrix
        )

    def head_loss(self, hidden: Tensor, labels: Tensor, dtype: torch.dtype) -> Tensor:
        head, transform = self.family.head, self.family.logit_transform
        if not self._head_is_products:
            return F.cross_entropy(transform(head(hidden).float()), labels, reduction="sum")
        first, triton = self.head_matrix, self.kernels.triton
        return cross_entropy_sum(
            self._products(hidden), head.bias, labels, transform, dtype, first=first, triton=triton
        )

    def lesson(self, hidden: Tensor) -> Any:
        return self._products(hidden), self.family.head.bias, self.family.logit_transform

    def divergence(self, hidden: Tensor, lesson: Any, temperature: float, dtype: torch.dtype) -> Tensor:
        return divergence_sum(
            self._products(hidden), self.family.head.bias, lesson, temperature, dtype, self.head_matrix
        )

    @property
    def _head_is_products(self) -> bool:
        return type(self.family.head) is nn.Linear or getattr(self.family.head, "is_sum_of_products", False)

    def _products(self, hidden: Tensor) -> list[Product]:
        head = self.family.head
        return [(hidden, head.weight), *([head.low_rank(hidden)] if hasattr(head, "low_rank") else [])]


class PackedPath(ChunkedHeadPath):
    """A decoder's stock modules on a prefix tree."""

    name = "packed"
    packing: ClassVar[Packing] = "packed"
    shares = True

    def attention(self) -> str | None:
        return tree_backend.NAME

    def hidden(self, batch: Batch) -> Tensor:
        root = root_of(self.family.model)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            key, value = root.keys_and_values(layer, batch.tokens, key, value) if root else (key, value)
            return batch.attention(query, key, value, batch.tree, options, self.kernels)

        tokens, supplied = batch.tokens, root("decoder") if root else batch.supplied
        inputs = (
            {"input_ids": tokens[None]}
            if supplied is None
            else {"inputs_embeds": embedded(self.family.embedding, tokens, supplied)[None]}
        )
        output = self.family.model.base_model(
            **inputs,
            position_ids=batch.positions[None],
            # With no mask, transformers would guess at sequence boundaries from the positions.
            attention_mask=torch.ones_like(tokens[None], dtype=torch.bool),
            use_cache=False,
            prefix_tree=tree_backend.Pass(batch, attend),
        )
        return output[0][0][batch.target_slots]
