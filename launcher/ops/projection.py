"""Linear layers with one input as one product, with their LoRA terms and no gradient work for frozen weights."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from launcher.ops.elementwise import weighed
from launcher.ops.matrices import MatrixPair


@dataclass(frozen=True)
class Frozen:
    weight: MatrixPair  # the layers' weights, one below the other
    bias: Tensor | None
    adapted: tuple[tuple[int, int, int], ...]
    """For each adapter: its first output, the one after its last, and its rank."""
    outputs: int | None = None
    """Known if it is part of a block."""


@dataclass(frozen=True)
class Projection:
    frozen: Frozen
    down: Tensor | None = None  # [sum of ranks, inputs] every A, with its scale folded in
    ups: tuple[Tensor, ...] = ()  # each B
    dropout: float = 0.0

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, gain: Tensor | None = None) -> Tensor:
        """`x: [slots, inputs]` is multiplied by the frozen `gain: [inputs]` first, and `residual` is added last."""
        if self.down is None or not self.dropout:
            return _Product.apply(self.frozen, gain, x, residual, self.down, None, *self.ups)
        x, downs = weighed(x, gain), self.down.split([rank for _, _, rank in self.frozen.adapted])
        low = torch.cat([torch.dropout(x, self.dropout, train=True) @ down.T for down in downs], -1)
        return self.with_low(x, low, residual)

    def with_low(self, x: Tensor, low: Tensor, residual: Tensor | None) -> Tensor:
        """`low` is the product with `down`, which the caller has taken."""
        return _Product.apply(self.frozen, None, x, residual, None, low, *self.ups)

    def without_adapters(self, x: Tensor) -> Tensor:
        return _Product.apply(self.frozen, None, x, None, None, None)


class _Product(torch.autograd.Function):
    """Takes either `down`, or `low`: the inputs' product with it, where each adapter has dropped its own."""

    @staticmethod
    def forward(
        ctx: Any,
        frozen: Frozen,
        gain: Tensor | None,
        x: Tensor,
        residual: Tensor | None,
        down: Tensor | None,
        low: Tensor | None,
        *ups: Tensor,
    ) -> Tensor:
        inputs = weighed(x, gain)
        added = residual if frozen.bias is None else frozen.bias if residual is None else residual + frozen.bias
        output = frozen.weight[0].times(inputs, added)
        if down is not None:
            low = inputs @ down.T
        if low is not None:
            for (start, stop, _), part, up in zip(frozen.adapted, _by_adapter(low, frozen), ups, strict=True):
                output[:, start:stop].addmm_(part, up.T)
        ctx.frozen = frozen
        ctx.save_for_backward(gain, None if down is None else x, down, low, *ups)
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        frozen: Frozen = ctx.frozen
        gain, x, down, low, *ups = ctx.saved_tensors
        d_inputs = frozen.weight[1].times(outer) if ctx.needs_input_grad[2] else None
        d_down, d_low, d_ups = None, None, []
        if low is not None:
            parts = [outer[:, start:stop] for start, stop, _ in frozen.adapted]
            d_ups = [part.T @ own for part, own in zip(parts, _by_adapter(low, frozen), strict=True)]
            d_low = torch.cat([part @ up for part, up in zip(parts, ups, strict=True)], -1)
            if down is not None:
                d_down = weighed(d_low.T @ x, gain)
                d_inputs, d_low = None if d_inputs is None else d_inputs.addmm_(d_low, down), None
        d_x = None if d_inputs is None else weighed(d_inputs, gain)
        return None, None, d_x, outer if ctx.needs_input_grad[3] else None, d_down, d_low, *d_ups


def _by_adapter(low: Tensor, frozen: Frozen) -> tuple[Tensor, ...]:
    return low.split([rank for _, _, rank in frozen.adapted], -1)
