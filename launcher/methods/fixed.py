"""The fused path for a model that no longer changes, on a CPU in fp32. All that it derives from weights is kept."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor

from launcher.methods.fused import FusedPath
from launcher.models.families import Family
from launcher.ops.cpu_matrices import fastest_matrices
from launcher.ops.matrices import Matrix, PlainMatrix
from launcher.ops.projection import Projection
from launcher.plan.kernels import Kernels


@dataclass(frozen=True)
class _Direct:
    """A projection in as few calls as it can be, since for one token each costs more than its arithmetic."""

    matrix: Matrix
    bias: Tensor | None
    low_rank: tuple[Tensor, Tensor] | None  # [inputs, sum of ranks] and [sum of ranks, outputs]

    @classmethod
    def of(cls, projection: Projection, matrix: Matrix) -> "_Direct":
        frozen, down = projection.frozen, projection.down
        if down is None:
            return cls(matrix, frozen.bias, None)
        up = down.new_zeros(len(down), len(matrix.values))
        parts = up.split([rank for _, _, rank in frozen.adapted])
        for (start, stop, _), part, own in zip(frozen.adapted, parts, projection.ups, strict=True):
            part[:, start:stop] = own.T
        return cls(matrix, frozen.bias, (down.T, up))

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, gain: Tensor | None = None) -> Tensor:
        x = x if gain is None else x * gain
        output = self.matrix.times(x, self.bias)
        if self.low_rank:
            output.addmm_(torch.mm(x, self.low_rank[0]), self.low_rank[1])
        return output if residual is None else output.add_(residual)


class FixedPath(FusedPath):
    """It takes no gradient, and leaves the model as callable as it was."""

    name: ClassVar[str] = "fixed"

    def __init__(self, family: Family, kernels: Kernels) -> None:
        super().__init__(family, kernels)
        with torch.no_grad(), super().unchanging():
            layers = self._kept or []
        head = PlainMatrix(family.head.weight.data)
        held = [head, *(projection.frozen.weight[0] for projection in chain(*layers))]
        plain = [matrix for matrix in held if isinstance(matrix, PlainMatrix)]  # the others are quantised
        faster: dict[Matrix, Matrix] = dict(zip(plain, fastest_matrices([one.values for one in plain]), strict=True))

        def sped_up(projection: Projection) -> Any:
            forward, backward = projection.frozen.weight
            if forward not in faster:
                return projection
            if type(projection) is Projection:
                return _Direct.of(projection, faster[forward])
            return replace(projection, frozen=replace(projection.frozen, weight=(faster[forward], backward)))

        self._kept = [[*map(sped_up, layer)] for layer in layers]
        if not family.classifies:
            self.head_matrix = faster[head], PlainMatrix(head.values.T)

    def attention(self) -> None:
        """The model's own is never called."""

    def settle(self) -> None:
        """The stock forward pass still needs every weight."""

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        yield
