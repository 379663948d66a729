"""A frozen matrix, in the form in which a device multiplies by it fastest."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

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
        return product if added is None else product.add_(added)


class QuantisedMatrix(Matrix):
    """Weights in 4 or 8 bits, one below the other. Only they are rounded, so a result does not depend on its batch."""

    def __init__(self, parts: Sequence[tuple[Tensor, Any]], *, transposed: bool = False) -> None:
        self.parts, self._transposed = parts, transposed

    @staticmethod
    def part(weight: Tensor, bits: int) -> tuple[Tensor, Any]:
        """As transformers has bitsandbytes do it for QLoRA: NF4 with quantised scales, or a scale for each row."""
        from bitsandbytes import functional

        if bits == 4:
            return functional.quantize_4bit(weight.contiguous(), compress_statistics=True, quant_type="nf4")
        values, largest, _ = functional.int8_vectorwise_quant(weight.to(torch.float16).contiguous())
        return values, largest

    def dense(self, dtype: torch.dtype) -> Tensor:
        from bitsandbytes import functional

        weights = [
            torch.mul(values, state[:, None] / 127).to(dtype)
            if isinstance(state, Tensor)
            else functional.dequantize_4bit(values, state).to(dtype)
            for values, state in self.parts
        ]
        return weights[0] if len(weights) == 1 else torch.cat(weights)

    def times(self, x: Tensor, added: Tensor | None = None) -> Tensor:
        weight = self.dense(x.dtype).to(x.device)
        return PlainMatrix(weight.T if self._transposed else weight).times(x, added)


def quantised_pair(parts: Sequence[tuple[Tensor, Any]]) -> "MatrixPair":
    return QuantisedMatrix(parts), QuantisedMatrix(parts, transposed=True)


def _quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    if rows.is_cuda:
        from launcher.ops.gpu.rows import quantised

        return quantised(rows, FP8)
    largest = torch.finfo(FP8).max
    scale = rows.abs().amax(-1, keepdim=True).float().clamp(min=1e-12) / largest
    return (rows / scale).clamp(-largest, largest).to(FP8).contiguous(), scale


_FORMS: dict[MatrixForm, type[Matrix]] = {"plain": PlainMatrix, "blocked": BlockedMatrix, "fp8": Fp8Matrix}
MatrixPair = tuple[Matrix, Matrix]
"""A weight for the forward pass, and its transpose for the backward pass."""


def matrix_pair(weight: Tensor, form: MatrixForm = "plain") -> MatrixPair:
    kind = _FORMS[form] if weight.numel() else PlainMatrix
    return kind(weight), kind(weight.T)
