"""The fused block, with Triton kernels between its products."""

import torch
from torch import Tensor

from launcher.ops.block import Block, Norm
from launcher.ops.elementwise import Rotation, rotate
from launcher.ops.gpu.gated import MOST_RANK, Gated
from launcher.ops.gpu.heads import RmsNorm, turned
from launcher.ops.projection import Projection


class TritonBlock(Block):
    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        return RmsNorm.apply(x, norm.weight, norm.eps)

    def projected(self, x: Tensor, norm: Norm, projection: Projection) -> Tensor:
        return projection(self.normed(x, norm))

    def rotated(self, x: Tensor, by: Rotation) -> Tensor:
        return rotate(x, by, turned)

    def ffn(self, x: Tensor, gate_up: Projection, down: Projection, residual: Tensor | None) -> Tensor:
        x, first, second = self.normed(x, self.form.before_ffn), _factors(gate_up), _factors(down)
        if first is not None and _adapts_both_halves(gate_up):
            joined, lows, ups = gate_up.without_adapters(x), x @ first.T, torch.cat(gate_up.ups)
            lows = lows.repeat(1, 2) if len(gate_up.ups) == 1 else lows
        else:
            joined = gate_up(x)
            lows, ups = x.new_empty(len(x), 0), x.new_empty(joined.shape[1], 0)
        next_down = x.new_empty(0, joined.shape[1] // 2) if second is None else second
        inner, low = Gated.apply(joined, lows, ups, next_down, self.form.activation)
        return down(inner, residual) if second is None else down.with_low(inner, low, residual)


def _factors(projection: Projection) -> Tensor | None:
    """Its As, if the kernel can take over its LoRA terms."""
    is_plain = type(projection) is Projection and not projection.dropout
    return projection.down if is_plain and all(up.shape[1] <= MOST_RANK for up in projection.ups) else None


def _adapts_both_halves(gate_up: Projection) -> bool:
    """With one adapter, or two of one rank."""
    return len({up.shape for up in gate_up.ups}) == 1 and sum(map(len, gate_up.ups)) == gate_up.frozen.outputs
