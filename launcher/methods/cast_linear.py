"""A trained linear layer that computes in the precision of its input."""

import torch.nn.functional as F
from torch import Tensor, nn

DEVIATION = 0.02


class CastLinear(nn.Linear):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs)
        nn.init.normal_(self.weight, std=DEVIATION)
        nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.to(x.dtype), self.bias.to(x.dtype))
