"""A frozen matrix, in the form in which a device multiplies by it fastest."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from launcher.plan.kernels import MatrixForm

FP8 = torch.float8_e4m3fn


class Matrix(ABC):
    def __init__(self, weight: Tensor) -> None:
        """`weight: [outputs, inputs]`"""
        self.values = weight

    @abstractmethod
    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        """`x @ weight.T + added`, as a new tensor."""


class PlainMatrix(Matrix):
    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        return x @ self.values.T if added is None else torch.addmm(added, x, self.values.T)


class BlockedMatrix(Matrix):
    """A copy in oneDNN's own layout. A CPU otherwise makes that copy anew in every product."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 512))

    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        if added is not None and added.ndim == 2:
            return torch.ops.mkldnn._linear_pointwise.binary(x, added, self.values, None, "add")
        return torch.ops.mkldnn._linear_pointwise.default(x, self.values, added, "none", [], "")


class Fp8Matrix(Matrix):
    """A copy in FP8. Both operands have one scale for each row."""

    def __init__(self, weight: Tensor) -> None:
        self.values, scales = _quantised(weight)
        self.scales = scales.view(1, -1)

    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        values, scales = _quantised(x)
        product = torch._scaled_mm(values, self.values.T, scales, self.scales, out_dtype=x.dtype)
        return product if added is None else product + added


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(FP8).max
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest
    return (rows / scale).clamp(-largest, largest).to(FP8).contiguous(), scale


_FORMS: dict[MatrixForm, type[Matrix]] = {"plain": PlainMatrix, "blocked": BlockedMatrix, "fp8": Fp8Matrix}
MatrixPair = tuple[Matrix, Matrix]
"""A weight for the forward pass, and its transpose for the backward pass."""


def matrix_pair(weight: Tensor, form: MatrixForm = "plain") -> MatrixPair:
    return _FORMS[form](weight), _FORMS[form](weight.T)
