"""Cross-entropy and its gradient in one pass over chunks of targets, so that all logits never exist at once."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor

from launcher.ops.gradients import with_gradients
from launcher.ops.matrices import MatrixPair, matrix_pair
from launcher.plan.memory import LOSS_CHUNK_TARGETS

CPU_ROWS_IN_FP32 = 16  # few enough to stay in the cache


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


Product = tuple[Tensor, Tensor]
"""Inputs `[targets, n]` and a weight `[vocabulary, n]`. The head's output is the sum of its products."""


def cross_entropy_sum(
    products: list[Product],
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    dtype: torch.dtype,
    *,
    first: MatrixPair | None = None,
    compiled: bool = False,
) -> Tensor:
    """The loss summed over targets, in fp32. Products are computed in `dtype`. `first` is the first's weight."""
    training, device = torch.is_grad_enabled(), labels.device
    sources = [*(factor for product in products for factor in product), *([] if bias is None else [bias])]
    gradients = [torch.zeros_like(x, dtype=torch.float32) if training and x.requires_grad else None for x in sources]
    total = torch.zeros((), device=device)
    chunks = max(1, -(-len(labels) // LOSS_CHUNK_TARGETS[device.type]))
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        cast = [(inputs.to(dtype), weight.to(dtype)) for inputs, weight in products]
        matrices = [matrix_pair(weight) for _, weight in cast]
        matrices[0] = first or matrices[0]
        for start, stop in pairwise(len(labels) * index // chunks for index in range(chunks + 1)):
            logits = matrices[0][0].times(cast[0][0][start:stop])
            for inputs, weight in cast[1:]:
                logits.addmm_(inputs[start:stop], weight.T)
            if bias is not None:
                logits += bias
            rows = CPU_ROWS_IN_FP32 if device.type == "cpu" else max(1, len(logits))
            for part in zip(logits.split(rows), labels[start:stop].split(rows), strict=True):
                # Detached, or a compiled kernel would depend on the sizes of what these are views of.
                total += _kernel(compiled and training)(part[0].detach(), part[1].detach(), transform, training)
            for index, (inputs, _) in enumerate(cast):
                if (d_inputs := gradients[2 * index]) is not None:
                    d_inputs[start:stop] = matrices[index][1].times(logits)
                if (d_weight := gradients[2 * index + 1]) is not None:
                    d_weight += logits.T @ inputs[start:stop]
            if bias is not None and (d_bias := gradients[-1]) is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
    return with_gradients(total, gradients, sources)


def _loss_in_place(logits: Tensor, labels: Tensor, transform: LogitTransform, training: bool) -> Tensor:
    """The summed loss. In training, `logits: [targets, vocabulary]` are replaced by its gradient for them."""
    scores, labels = transform(logits.float()), labels[:, None]
    probabilities = scores.softmax(-1)
    # By way of the likeliest token, whose probability cannot underflow, so that one pass of exponentials is enough.
    loss = (scores.amax(-1) - probabilities.amax(-1).log() - scores.gather(1, labels)[:, 0]).sum()
    if training:
        slope = probabilities.scatter_add_(1, labels, scores.new_full(labels.shape, -1))
        if transform.softcap:
            slope *= 1 - (scores / transform.softcap) ** 2
        logits.copy_(slope if transform.scale == 1 else slope * transform.scale)
    return loss


@cache
def _kernel(compiled: bool) -> Callable[..., Tensor]:
    return torch.compile(_loss_in_place, dynamic=True) if compiled else _loss_in_place
