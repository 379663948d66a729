"""IA3: learned vectors scale the keys, the values and the FFN's inner units."""

import torch
from torch import Tensor, nn

from launcher.methods.base import Method
from launcher.methods.setup import Setup
from launcher.models.families import Family
from launcher.models.linear import linear_sizes, tap


class Scale(nn.Module):
    def __init__(self, size: int, rows: Tensor | None = None) -> None:
        """With `rows`, only those of the `size` values are scaled."""
        super().__init__()
        self.size, self.rows = size, rows
        self.scale = nn.Parameter(torch.ones(size if rows is None else len(rows)))

    def spread(self, scale: Tensor) -> Tensor:
        return scale if self.rows is None else scale.new_ones(self.size).index_put((self.rows.to(scale.device),), scale)

    def gathered(self, spread: Tensor) -> Tensor:
        return spread if self.rows is None else spread[self.rows]

    def forward(self, x: Tensor) -> Tensor:
        # As a change, since half precision cannot tell a scale near one from one.
        return torch.addcmul(x, x, (self.spread(self.scale) - 1).to(x.dtype))


class Ia3(Method):
    trains_token_rows = False

    def insert(self, family: Family, setup: Setup) -> None:
        for block in family.blocks(with_ffn=True):
            for attention in block.attentions:
                for name in dict.fromkeys((attention.key, attention.value)):
                    size, layout = linear_sizes(layer := family.part(name))[1], family.qkv_layout(name)
                    tap(
                        layer,
                        "after",
                        Scale(size, torch.cat(family.qkv_rows(layout, size)[1:]).sort().values if layout else None),
                    )
            tap(layer := family.part(block.ffn_output), "before", Scale(linear_sizes(layer)[0]))
