"""The linear layers of a model as the fused block's projections: one for each group with the same input."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, chain, pairwise
from typing import Any

import torch
from torch import Tensor
from torch._utils import _flatten_dense_tensors

from launcher.methods.lora_layer import LoraLinear
from launcher.models.linear import has_extras
from launcher.ops.elementwise import weighed
from launcher.ops.matrices import matrix_pair, quantised_pair
from launcher.ops.projection import Frozen, Projection
from launcher.plan.kernels import MatrixForm


@dataclass(frozen=True)
class WithExtras(Projection):
    """Also applies DoRA, trained biases, and the modules that methods have attached. `frozen` has no bias."""

    linears: Sequence[Any] = ()

    def __call__(self, x: Tensor, residual: Tensor | None = None, *, gain: Tensor | None = None) -> Tensor:
        if hasattr(self.linears[0], "before"):
            x, gain = self.linears[0].before(weighed(x, gain)), None
        if not any(hasattr(one, "after") or one.bias is not None or getattr(one, "is_dora", 0) for one in self.linears):
            return super().__call__(x, residual, gain=gain)
        sizes = [linear.out_features for linear in self.linears]
        outputs: list[Tensor] = []
        for linear, part in zip(self.linears, super().__call__(x, gain=gain).split(sizes, -1), strict=True):
            if getattr(linear, "is_dora", False):
                start = sum(sizes[: len(outputs)])
                frozen_down = self.frozen.weight[0].times(linear.lora_A.detach().to(x.dtype))
                part = linear.rescaled(part, frozen_down[:, start : start + linear.out_features])
            elif linear.bias is not None:
                part = part + linear.bias.to(part.dtype)
            outputs.append(linear.after(part) if hasattr(linear, "after") else part)
        output = outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)
        return output if residual is None else residual + output


class Projections:
    def __init__(self, layers: list[list[list[Any]]], form: MatrixForm) -> None:
        """`layers` holds each layer's four groups."""
        self.dtype, groups = layers[0][0][0].weight.dtype, [*chain(*layers)]
        self._frozen = [_joined_weights(group, form) for group in groups]
        self._makers = [partial(WithExtras, linears=group) if has_extras(group) else Projection for group in groups]
        self.has_extras = any(map(has_extras, groups))
        adapted = [[linear for linear in group if isinstance(linear, LoraLinear)] for group in groups]
        self.adapters = [*chain(*adapted)]
        self._shapes = [(sum(len(one.lora_A) for one in group), group[0].in_features) for group in adapted if group]
        self._downs = len(self._shapes)
        self._shapes += [(linear.out_features, len(linear.lora_A)) for linear in self.adapters]

    @property
    def dropout(self) -> float:
        return next((linear.lora_dropout.p * linear.lora_dropout.training for linear in self.adapters), 0.0)

    def flat(self) -> Tensor:
        """All As with their scale, then all Bs. One operation casts them, and a projection's As lie side by side."""
        if not self.adapters:
            return torch.empty(0)
        (scale,) = {linear.scaling for linear in self.adapters}
        downs = _flatten_dense_tensors([linear.lora_A for linear in self.adapters])
        ups = _flatten_dense_tensors([linear.spread(linear.lora_B) for linear in self.adapters])
        return torch.cat([downs * scale, ups])

    def by_layer(self, flat: Tensor | None = None) -> list[list[Projection]]:
        """Each layer's four, with the adapters' values from `flat`, or else their own."""
        flat = self.flat().to(self.dtype) if flat is None else flat
        parts = flat.split([rows * columns for rows, columns in self._shapes]) if self._shapes else ()
        matrices = [part.view(shape) for part, shape in zip(parts, self._shapes, strict=True)]
        downs, ups, dropout = iter(matrices), iter(matrices[self._downs :]), self.dropout

        def projection(forms: tuple[Frozen, Frozen], make: Any) -> Projection:
            frozen = forms[torch.is_grad_enabled()]
            own = tuple(next(ups) for _ in frozen.adapted)
            return make(frozen, next(downs), own, dropout) if own else make(frozen)

        projections = list(map(projection, self._frozen, self._makers))
        return [projections[start : start + 4] for start in range(0, len(projections), 4)]


def _joined_weights(group: list[Any], form: MatrixForm) -> tuple[Frozen, Frozen]:
    """For scoring and for training. Scores are those of the model as it is exported, whose base is not in FP8."""
    ends = [*pairwise([0, *accumulate(linear.out_features for linear in group)])]
    adapted = tuple(
        (*span, len(one.lora_A)) for one, span in zip(group, ends, strict=True) if isinstance(one, LoraLinear)
    )
    bias = None if group[0].bias is None or has_extras(group) else torch.cat([linear.bias.data for linear in group])
    if getattr(group[0], "matrices", None):
        parts = [part for linear in group for part in linear.matrices[0].parts]
        quantised = Frozen(quantised_pair(parts), bias, adapted, ends[-1][1])
        return quantised, quantised
    weight = torch.cat([linear.weight.data for linear in group]) if group[1:] else group[0].weight.data
    for linear, (start, stop) in zip(group, ends, strict=True) if form != "blocked" else ():
        linear.weight.data = weight[start:stop]  # views of the one matrix, so that it takes no more memory
    training = Frozen(matrix_pair(weight, form), bias, adapted, ends[-1][1])
    return replace(training, weight=matrix_pair(weight)) if form == "fp8" else training, training
