"""Cross-entropy and its gradient in one pass over chunks of targets, so that all logits never exist at once."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.plan.memory import LOSS_CHUNK_TARGETS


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
    products: list[Product], bias: Tensor | None, labels: Tensor, transform: LogitTransform, dtype: torch.dtype
) -> Tensor:
    """The loss summed over targets, in fp32. The products are computed in `dtype`."""
    factors = [factor for product in products for factor in product]
    return _CrossEntropy.apply(labels, transform, dtype, torch.is_grad_enabled(), bias, *factors)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        labels: Tensor,
        transform: LogitTransform,
        dtype: torch.dtype,
        training: bool,
        bias: Tensor | None,
        *factors: Tensor,
    ) -> Tensor:
        def gradient_for(tensor: Tensor | None) -> Tensor | None:
            wanted = training and tensor is not None and tensor.requires_grad
            return torch.zeros_like(tensor, dtype=torch.float32) if wanted and tensor is not None else None

        bias_gradient, *gradients = ctx.gradients = [gradient_for(tensor) for tensor in (bias, *factors)]
        cast = [factor.to(dtype) for factor in factors]
        products = list(zip(cast[::2], cast[1::2], gradients[::2], gradients[1::2], strict=True))
        total = torch.zeros((), dtype=torch.float32, device=labels.device)
        size = LOSS_CHUNK_TARGETS[labels.device.type]
        with torch.autocast(labels.device.type, enabled=False):
            for chunk in (slice(start, start + size) for start in range(0, len(labels), size)):
                logits = cast[0][chunk] @ cast[1].T
                for inputs, weight, _, _ in products[1:]:
                    logits.addmm_(inputs[chunk], weight.T)
                if bias is not None:
                    logits += bias
                loss, slope = _loss_and_slope(logits, labels[chunk], transform, training)
                total += loss
                if slope is None:
                    continue
                if bias_gradient is not None:
                    bias_gradient += slope.sum(0, dtype=torch.float32)
                for inputs, weight, input_gradient, weight_gradient in products:
                    if input_gradient is not None:
                        input_gradient[chunk] = slope @ weight
                    if weight_gradient is not None:
                        weight_gradient += slope.T @ inputs[chunk]
        return total

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, None, None, *(None if gradient is None else gradient.mul_(outer) for gradient in gradients)


def _loss_and_slope(
    logits: Tensor, labels: Tensor, transform: LogitTransform, training: bool
) -> tuple[Tensor, Tensor | None]:
    """The summed loss, and its gradient for `logits: [targets, vocabulary]`, which is written over them."""
    scores = transform(logits.float())
    log_probabilities = scores.log_softmax(-1)
    loss = -log_probabilities.gather(1, labels[:, None]).sum()
    if not training:
        return loss, None
    slope = log_probabilities.exp_().scatter_add_(1, labels[:, None], scores.new_full((len(labels), 1), -1))
    if transform.softcap:
        slope *= 1 - (scores / transform.softcap) ** 2
    if transform.scale != 1:
        slope *= transform.scale
    return loss, logits.copy_(slope)
