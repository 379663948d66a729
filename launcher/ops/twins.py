"""Running two forms of a block on the same random values. A new adapter's zeros would hide half of their work."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from launcher.ops.block import Block
from launcher.ops.elementwise import Rotation
from launcher.ops.projection import Projection


def on_random_adapters(
    blocks: Sequence[Block], like: Tensor, by: Rotation, projections: Sequence[Projection]
) -> list[tuple[Tensor, Tensor]]:
    """Each output and each gradient, of both blocks. Queries stand in for the result of attention."""
    generator = torch.Generator().manual_seed(0)

    def drawn(matrix: Tensor, scale: float | None = None) -> Tensor:
        values = torch.randn(matrix.shape, generator=generator) * (scale or matrix.shape[-1] ** -0.5)
        return values.to(like).requires_grad_()

    qkv, *others = random = [
        one if one.down is None else replace(one, down=drawn(one.down), ups=tuple(map(drawn, one.ups)), dropout=0.0)
        for one in projections
    ]
    x, outer, results = drawn(like, 1), drawn(like, 1), []
    inputs = [x, *(factor for one in random if one.down is not None for factor in (one.down, *one.ups))]
    for block in blocks:
        with torch.enable_grad():
            query, key, value = block.before(x, qkv, by)
            output = block.after(x, query.flatten(1), *others)
            gradients = torch.autograd.grad([output, key, value], inputs, [outer, value.detach(), key.detach()])
        results.append([output.detach(), key.detach(), *gradients])
    return [*zip(results[0], results[1], strict=True)]
