"""The LoRA layer."""

import math
from typing import Any

import loralib
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from launcher.models.linear import dense_weight, is_transposed, linear_sizes, product, projected
from launcher.models.network import AdapterDropout
from launcher.models.weights import ReadWhole
from launcher.ops.projection import Frozen, Projection
from launcher.spec.methods import LoraSpec


class LoraLinear(loralib.Linear):
    """Takes over a layer's frozen weight, and never writes to it.

    With `parts`, each list of output rows has a pair of its own. They are stacked as in `loralib.MergedLinear`:
    `lora_A: [parts * r, inputs]` and `lora_B: [rows of all parts, r]`.
    """

    def __init__(
        self, base: Any, spec: LoraSpec, parts: list[Tensor] | None, generator: torch.Generator, read: ReadWhole
    ) -> None:
        (inputs, outputs), r = linear_sizes(base), spec.r
        with torch.device("meta"):
            super().__init__(inputs, outputs, r=r, lora_alpha=spec.alpha, merge_weights=False)
        self.weight, self.bias = base.weight, base.bias
        self.matrices: Any = getattr(base, "matrices", None)
        self.fan_in_fan_out, self.scaling = is_transposed(base), spec.scale
        self.lora_dropout = AdapterDropout(spec.dropout)
        self.gate: nn.Module | None = None
        self.pairs = len(parts) if parts else 1

        device = base.weight.device
        down = torch.empty(self.pairs * r, inputs, device="meta" if device.type == "meta" else "cpu")
        if not down.is_meta:  # drawn on the CPU, so that every device starts from the same values
            nn.init.kaiming_uniform_(down, a=math.sqrt(5), generator=generator)
        self.lora_A = nn.Parameter(down.to(device))
        self.lora_B = nn.Parameter(torch.zeros(sum(map(len, parts)) if parts else outputs, r, device=device))

        places = None
        if parts:
            columns = torch.arange(self.pairs * r, device="cpu").view(self.pairs, r)
            places = torch.cat([rows[:, None] * self.pairs * r + columns[index] for index, rows in enumerate(parts)])
        self.register_buffer("places", places, persistent=False)
        self.lora_B.lr_ratio = spec.lr_ratio  # type: ignore[attr-defined]

        self.is_dora = spec.dora
        if spec.dora:
            squares = dense_weight(base, read).float().square().sum(1).to(device)
            self.register_buffer("squares", squares, persistent=False)
            self.lora_magnitude_vector = nn.Parameter(squares.sqrt())

    @property
    def is_sum_of_products(self) -> bool:
        return not self.is_dora and self.gate is None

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
        return F.linear(self.lora_dropout(x), self.lora_A.to(x.dtype)) * self.scaling, self.spread(self.lora_B).to(
            x.dtype
        )

    def forward(self, x: Tensor) -> Tensor:
        if self.matrices and self.is_sum_of_products:
            return projected(x, self._projection)
        update = F.linear(*self.low_rank(x))
        if self.is_dora:
            with torch.no_grad():
                frozen_down = product(self, self.lora_A.to(x.dtype), None)
            return self.rescaled(product(self, x, None) + update, frozen_down)
        return product(self, x, self.bias) + (update if self.gate is None else update * self.gate(x))

    def _projection(self, dtype: torch.dtype) -> Projection:
        frozen = Frozen(
            self.matrices,
            None if self.bias is None else self.bias.to(dtype),
            ((0, self.out_features, len(self.lora_A)),),
        )
        down, up, dropout = (
            (self.lora_A * self.scaling).to(dtype),
            self.spread(self.lora_B).to(dtype),
            self.lora_dropout,
        )
        return Projection(frozen, down, (up,), dropout.p * dropout.training)

    def rescaled(self, output: Tensor, frozen_down: Tensor) -> Tensor:
        """DoRA's last step, on an output without its bias. `frozen_down` is `A @ W.T`."""
        # As a change, since half precision cannot tell a gain near one from one.
        output = torch.addcmul(output, output, (self._gain(frozen_down) - 1).to(output.dtype))
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _gain(self, frozen_down: Tensor) -> Tensor:
        """Each row's magnitude over the norm of `W + s B A`, which is never formed, and gets no gradient."""
        with torch.no_grad(), torch.autocast(frozen_down.device.type, enabled=False):
            down, up = self.lora_A.float(), self.spread(self.lora_B).float() * self.scaling
            squares = self.squares + (torch.addmm(frozen_down.T.float(), up, down @ down.T, beta=2) * up).sum(1)
        return self.lora_magnitude_vector * squares.clamp(min=1e-24).rsqrt()

    def merged_weight(self) -> Tensor:
        """`[outputs, inputs]`, in fp32, so that it is rounded once."""
        frozen = dense_weight(self).float()
        weight = frozen + self.spread(self.lora_B) @ self.lora_A * self.scaling
        return weight * self._gain(self.lora_A @ frozen.T)[:, None] if self.is_dora else weight


def lora_layers(model: nn.Module) -> dict[str, LoraLinear]:
    return {name: module for name, module in model.named_modules() if isinstance(module, LoraLinear)}
