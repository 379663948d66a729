"""The bottleneck adapter: after attention and the FFN as Houlsby has it, or beside the FFN."""

import math
from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor, nn

from launcher.methods.base import Method
from launcher.methods.cast_linear import CastLinear
from launcher.methods.gates import Gates
from launcher.methods.setup import Setup
from launcher.models.families import Family
from launcher.models.linear import tap
from launcher.spec.methods import BottleneckSpec

PARALLEL_SCALE = 4.0


class Bottleneck(nn.Module):
    """Adds `scale * up(activation(down(x)))` to what it is given. `x` is that same tensor, unless it has a `source`."""

    def __init__(
        self, down: nn.Module, up: nn.Module, activation: Callable[[Tensor], Tensor], scale: float = 1.0
    ) -> None:
        super().__init__()
        self.down, self.up, self.activation, self.scale = down, up, activation, scale
        self.gate: nn.Module | None = None
        self.source: list[Tensor] | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        x = hidden if self.source is None else self.source.pop()
        change = self.up(self.activation(self.down(x)))
        return hidden.add(change if self.gate is None else change * self.gate(x), alpha=self.scale)


class Remember(nn.Module):
    def __init__(self, memory: list[Tensor]) -> None:
        super().__init__()
        self.memory = memory

    def forward(self, x: Tensor) -> Tensor:
        self.memory[:] = [x]
        return x


def add_bottlenecks(family: Family, make: Callable[[], Bottleneck], gates: Gates | None = None) -> None:
    """On the outputs of self-attention and the FFN, before each is added to the residual."""
    for block in family.blocks(with_ffn=True):
        for name in (block.attentions[0].output, block.ffn_output):
            adapter = make()
            adapter.gate = gates.new(block.side) if gates else None
            tap(family.part(name), "after", adapter)


def houlsby(family: Family, spec: BottleneckSpec, gates: Gates | None = None) -> None:
    width, narrow = family.width, spec.narrow(family.width)
    add_bottlenecks(family, lambda: Bottleneck(CastLinear(width, narrow), CastLinear(narrow, width), F.silu), gates)


class Houlsby(Method):
    mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        houlsby(family, self.spec)


class ParallelAdapter(Method):
    mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        width, narrow = family.width, self.spec.narrow(family.width)
        for block in family.blocks(with_ffn=True):
            down, up = CastLinear(width, narrow), CastLinear(narrow, width)
            nn.init.kaiming_uniform_(down.weight, a=math.sqrt(5))
            nn.init.zeros_(up.weight)
            adapter = Bottleneck(down, up, F.relu, PARALLEL_SCALE)
            adapter.source = []
            tap(family.part(block.ffn_input), "before", Remember(adapter.source))
            tap(family.part(block.ffn_output), "after", adapter)
