"""The LoRA layer."""

import math
from typing import Any

import loralib
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from launcher.models.families import linear_sizes
from launcher.models.network import AdapterDropout


class LoraLinear(loralib.Linear):
    """Takes over a layer's frozen weight, and never writes to it.

    With `parts`, each list of output rows has a pair of its own. They are stacked as in `loralib.MergedLinear`:
    `lora_A: [parts * r, inputs]` and `lora_B: [rows of all parts, r]`.
    """

    def __init__(
        self, base: Any, r: int, alpha: float, dropout: float, parts: list[Tensor] | None, generator: torch.Generator
    ) -> None:
        inputs, outputs = linear_sizes(base)
        with torch.device("meta"):
            super().__init__(inputs, outputs, r=r, lora_alpha=alpha, merge_weights=False)
        self.weight, self.bias = base.weight, base.bias
        self.fan_in_fan_out = isinstance(base, Conv1D)
        self.lora_dropout = AdapterDropout(dropout)
        self.pairs = len(parts) if parts else 1

        device = base.weight.device
        down = torch.empty(self.pairs * r, inputs, device="meta" if device.type == "meta" else "cpu")
        if not down.is_meta:  # drawn on the CPU, so that every device starts from the same values
            nn.init.kaiming_uniform_(down, a=math.sqrt(5), generator=generator)
        self.lora_A = nn.Parameter(down.to(device))
        self.lora_B = nn.Parameter(torch.zeros(sum(map(len, parts)) if parts else outputs, r, device=device))

        places = None
        if parts:
            columns = torch.arange(self.pairs * r).view(self.pairs, r)
            places = torch.cat([rows[:, None] * self.pairs * r + columns[index] for index, rows in enumerate(parts)])
        self.register_buffer("places", places, persistent=False)

    def reset_parameters(self) -> None:
        """loralib would draw the frozen weight anew."""

    def spread(self, up: Tensor) -> Tensor:
        """From the layout of `lora_B` to that of one plain pair, `[outputs, pairs * r]`."""
        if self.places is None:
            return up
        plain = up.new_zeros(self.out_features * self.pairs * self.r)
        return plain.index_put((self.places.to(up.device),), up).view(self.out_features, -1)

    def low_rank(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Inputs and a weight whose product is the update."""
        return F.linear(self.lora_dropout(x), self.lora_A) * self.scaling, self.spread(self.lora_B)

    def forward(self, x: Tensor) -> Tensor:
        if self.fan_in_fan_out:
            frozen = x @ self.weight
            frozen = frozen if self.bias is None else frozen + self.bias
        else:
            frozen = F.linear(x, self.weight, self.bias)
        return frozen + F.linear(*self.low_rank(x))

    def merged_weight(self) -> Tensor:
        """In fp32, so that it is rounded once."""
        update = self.spread(self.lora_B) @ self.lora_A * self.scaling
        return self.weight.float() + (update.T if self.fan_in_fan_out else update)


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}
