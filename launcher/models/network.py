"""The module that the engine runs: a model, a path through it, and a precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed._composable import checkpoint
from transformers import PreTrainedModel

from launcher.data.batch import Batch, pack
from launcher.data.cutting import Cutter
from launcher.models.families import family_of
from launcher.models.paths import Path, SinglePath
from launcher.models.precision import Float32Arithmetic
from launcher.models.root import root_of

HELPER = "helper:"
"""Starts the names of a helper's parameters."""

Computation = Callable[["Network"], Tensor]
Forward = Callable[[Computation], Tensor]
"""Runs a computation as one forward pass. Sharded weights exist only inside it."""


class AdapterDropout(nn.Dropout):
    """A method's own dropout. It is on in training even while the base model's is off."""


class Network(nn.Module):
    def __init__(
        self, model: PreTrainedModel, dtype: torch.dtype, device: torch.device, *, dropout: bool = False
    ) -> None:
        super().__init__()
        self.model: PreTrainedModel = model
        self.family = family_of(model)
        self.dtype = dtype
        self.device = device
        self.path: Path = SinglePath(self.family)
        self.helper: nn.Module | None = None
        """Trained beside the model for a loss term, and no part of the result."""
        self._base_dropout = dropout
        self._recomputed = 0
        self._own_attention = model.config._attn_implementation
        self.eval()

    def forward(self, computation: Computation) -> Tensor:
        # No cache of cast weights: it would keep gathered ones alive.
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32, cache_enabled=False):
            return computation(self)

    def loss(self, batch: Batch) -> Tensor:
        """Cross-entropy summed over the batch's targets."""
        return self.path.loss(self._ready(batch), self.dtype)

    def log_probabilities(self, batch: Batch) -> Tensor:
        """`[sequences]`: the sum over each one's targets, in fp32."""
        ready = self._ready(batch)
        each = self.path.log_probabilities(ready, self.dtype)
        # In fp64, as the order of the additions is not fixed.
        return (
            each.new_zeros(len(batch.sequences), dtype=torch.float64)
            .index_add(0, ready.target_sequences, each.double())
            .float()
        )

    def scores(self, batch: Batch) -> Tensor:
        ready = self._ready(batch)
        return self.head_scores(self.path.features(ready), ready.target_labels)

    def head_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        return self.path.head_loss(features, labels, self.dtype)

    def head_scores(self, features: Tensor, labels: Tensor) -> Tensor:
        """`[2, targets]`, without a gradient: each label's log-probability, and whether it is the likeliest token."""
        return self.path.head_scores(features, labels, self.dtype)

    def logits(self, batch: Batch) -> Tensor:
        """`[targets, vocabulary]`"""
        return self.path.logits(self._ready(batch))

    def exact_logits(self, batch: Batch) -> Tensor:
        """As `logits`, but computed in fp32 whatever the precision."""
        with torch.autocast(self.device.type, enabled=False), Float32Arithmetic():
            return self.logits(batch)

    def cutter(self, budget: int, rank: int = 0, ranks: int = 1) -> Cutter:
        return Cutter(self.path.packing, budget, rank, ranks, self.path.shares)

    def _ready(self, batch: Batch) -> Batch:
        if (root := root_of(self.model)) and self.path.shares and batch.sequences and batch.sequences[0].ids[0] >= 0:
            batch = pack(map(root.before, batch.sequences))
        return batch.to(self.device)

    def take(self, path: Path) -> None:
        self.path = path
        attention = path.attention() or self._own_attention
        if attention != self.model.config._attn_implementation:
            self.model.set_attn_implementation(attention)

    @contextmanager
    def as_stock(self) -> Iterator[None]:
        """With the model's own attention, for code of transformers that calls the model."""
        path = self.path
        self.take(SinglePath(self.family))
        try:
            yield
        finally:
            self.take(path)

    def recompute(self, layers: int) -> None:
        """Drop the activations of the first layers, and compute them again in the backward pass."""
        # The switch in transformers works only in training mode, which would turn dropout on as well.
        for layer in self.family.layers[self._recomputed : layers]:
            checkpoint(layer)
        self._recomputed = layers
        self.path.kernels = replace(self.path.kernels, recompute_layers=layers)

    def train(self, mode: bool = True) -> "Network":
        self.training = mode
        self.model.train(mode and self._base_dropout)
        for module in self.model.modules():
            if isinstance(module, AdapterDropout):
                module.train(mode)
        return self

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        if was_training := self.training:
            self.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            if was_training:
                self.train()
