"""Norms, rotary positions and gated activations for frozen layers, each with as few passes over memory as it can."""

from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Activation = Literal["silu", "gelu_pytorch_tanh"]


class _UnitRms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, eps: float) -> Tensor:
        wide = x.float()
        scale = (torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        unit = (wide * scale).to(x.dtype)
        ctx.save_for_backward(unit, scale.to(x.dtype))
        return unit

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None]:
        unit, scale = ctx.saved_tensors
        along = (outer * unit).sum(-1, keepdim=True)
        return torch.addcmul(outer, unit, along, value=-1 / unit.shape[-1]).mul_(scale), None


def unit_rms(x: Tensor, eps: float) -> Tensor:
    """An RMS norm over the last dimension, without its weight."""
    return _UnitRms.apply(x, eps)


def weighed(x: Tensor, gain: Tensor | None) -> Tensor:
    return x if gain is None else (x * gain).to(x.dtype)


Rotation = tuple[Tensor, Tensor, int]
"""Cosines and signed sines, `[slots, 1, dim]`, and how far apart the two dimensions of a pair are."""
Turn = Callable[[Tensor, Rotation, int], Tensor]


def _turned(x: Tensor, by: Rotation, sign: int) -> Tensor:
    cos, sin, half = by
    swapped = torch.cat([x[..., half : 2 * half], x[..., :half], x[..., 2 * half :]], -1)
    return (x * cos).addcmul_(swapped, sin, value=sign)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, by: Rotation, turn: Turn) -> Tensor:
        ctx.by, ctx.turn = by, turn
        return turn(x, by, 1)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        return ctx.turn(outer, ctx.by, -1), None, None


def rotation(cos: Tensor, sin: Tensor, dim: int) -> Rotation:
    """From a model's tables, `[slots, rotated dimensions]`. Further dimensions, up to `dim`, stay as they are."""
    half, rest = cos.shape[-1] // 2, (0, dim - cos.shape[-1])
    signed = torch.cat([-sin[:, :half], sin[:, half:]], -1)
    return F.pad(cos, rest, value=1)[:, None], F.pad(signed, rest)[:, None], half


def rotate(x: Tensor, by: Rotation, turn: Turn = _turned) -> Tensor:
    """`x: [slots, heads, dim]`"""
    return _Rotate.apply(x, by, turn)


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor) -> Tensor:
        gate, up = joined.chunk(2, -1)
        sigmoid = gate.sigmoid()
        active = gate * sigmoid
        output = active * up
        if ctx.needs_input_grad[0]:
            # up * silu'(gate) = output + sigmoid * (up - output), so the backward pass needs no exponential.
            ctx.save_for_backward(torch.lerp(output, up, sigmoid), active)
        return output

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> Tensor:
        joined = outer.new_empty(len(outer), 2 * outer.shape[1])
        for slope, part in zip(ctx.saved_tensors, joined.chunk(2, -1), strict=True):
            torch.mul(outer, slope, out=part)
        return joined


def gated(joined: Tensor, activation: Activation) -> Tensor:
    """`activation(gate) * up`, from the two side by side."""
    if activation == "silu":
        return _SwiGlu.apply(joined)
    gate, up = joined.chunk(2, -1)
    return F.gelu(gate, approximate="tanh") * up
