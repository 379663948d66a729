"""Back-propagating parts of a loss at once, so that their activations need not wait for the rest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class GradientSums:
    """The sum of some losses, and of their gradients for `inputs`, in fp32."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs = inputs
        self.total = torch.zeros(())
        self.gradients: list[Tensor | None] = [None] * len(inputs)

    def add(self, loss: Tensor, also: Sequence["GradientSums"] = ()) -> None:
        """Each of `also` takes the loss's gradient for its own inputs, and not its value."""
        self.total = self.total + loss.detach()
        if not loss.requires_grad:
            return
        holders = [self, *also]
        places = [(sums, index) for sums in holders for index, x in enumerate(sums.inputs) if x.requires_grad]
        gradients = torch.autograd.grad(loss, [sums.inputs[index] for sums, index in places], allow_unused=True)
        for (sums, index), gradient in zip(places, gradients, strict=True):
            if gradient is not None:
                so_far = sums.gradients[index]
                sums.gradients[index] = (
                    gradient.to(torch.float32, copy=True) if so_far is None else so_far.add_(gradient)
                )


def with_gradients(value: Tensor, gradients: list[Tensor | None], sources: list[Tensor]) -> Tensor:
    """A scalar whose gradients for `sources` have been worked out already."""
    return _Known.apply(value, gradients, *sources)


class _Known(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *sources: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(None if gradient is None else gradient.mul_(outer) for gradient in gradients)
