"""Cross-entropy and its gradient in one pass over chunks of targets, so that all logits never exist at once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from launcher.ops.gradients import with_gradients
from launcher.ops.matrices import MatrixPair, matrix_pair
from launcher.plan.memory import LOSS_CHUNK_TARGETS

CPU_ROWS_IN_FP32 = 16  # few enough to stay in the cache


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its head's output."""

    scale: float = 1.0
    softcap: float | None = None

    def __call__(self, logits: Tensor) -> Tensor:
        if self.scale != 1:
            logits = logits * self.scale
        return torch.tanh(logits / self.softcap) * self.softcap if self.softcap else logits


Product = tuple[Tensor, Tensor]
"""Inputs `[targets, n]` and a weight `[vocabulary, n]`. The head's output is the sum of its products."""


class _Head:
    def __init__(
        self, products: list[Product], bias: Tensor | None, dtype: torch.dtype, first: MatrixPair | None
    ) -> None:
        self.products = [(inputs.to(dtype), weight.to(dtype)) for inputs, weight in products]
        self.matrices = [matrix_pair(weight) for _, weight in self.products]
        self.matrices[0], self._bias = first or self.matrices[0], bias

    def chunks(self) -> Iterator[tuple[int, int, Tensor]]:
        """Where each chunk of targets starts and stops, and its logits."""
        hidden = self.products[0][0]
        count = max(1, -(-len(hidden) // LOSS_CHUNK_TARGETS[hidden.device.type]))
        for start, stop in pairwise(len(hidden) * index // count for index in range(count + 1)):
            logits = self.matrices[0][0].times(hidden[start:stop])
            for inputs, weight in self.products[1:]:
                logits.addmm_(inputs[start:stop], weight.T)
            if self._bias is not None:
                logits += self._bias
            yield start, stop, logits


def _in_rows(logits: Tensor, labels: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    rows = CPU_ROWS_IN_FP32 if logits.is_cpu else max(1, len(logits))
    return zip(logits.split(rows), labels.split(rows), strict=True)


def scores_of(logits: Tensor, labels: Tensor) -> Tensor:
    """`[2, targets]`: each label's log-probability, and whether it is the likeliest token."""
    log_probabilities = logits.log_softmax(-1)
    own = log_probabilities.gather(1, labels[:, None])[:, 0]
    return torch.stack([own, likeliest(logits) == labels])


def likeliest(logits: Tensor) -> Tensor:
    """On a CPU, NumPy's argmax is the vectorised one."""
    return torch.from_numpy(logits.detach().numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def target_scores(
    products: list[Product],
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    dtype: torch.dtype,
    first: MatrixPair | None,
) -> Tensor:
    """As `scores_of`, a chunk at a time."""
    with torch.no_grad(), torch.autocast(labels.device.type, enabled=False):
        chunks = _Head(products, bias, dtype, first).chunks()
        parts = (part for start, stop, logits in chunks for part in _in_rows(logits, labels[start:stop]))
        return torch.cat([scores_of(transform(logits.float()), own) for logits, own in parts], 1)


def cross_entropy_sum(
    products: list[Product],
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    dtype: torch.dtype,
    *,
    first: MatrixPair | None = None,
    triton: bool = False,
    weights: Tensor | None = None,
) -> Tensor:
    """The loss summed over targets, in fp32. Products are computed in `dtype`. `first` is the first's weight.

    `weights` scale each target's share of the gradient, and leave the value as it is.
    """
    training = torch.is_grad_enabled()

    def of_chunk(start: int, stop: int, logits: Tensor) -> Iterator[Tensor]:
        if triton and training:
            from launcher.ops.gpu.rows import loss_in_place

            yield loss_in_place(logits, labels[start:stop], transform.scale, transform.softcap)
        else:
            yield from (_loss_in_place(*part, transform, training) for part in _in_rows(logits, labels[start:stop]))
        if weights is not None:
            logits *= weights[start:stop, None]

    return _summed(products, bias, dtype, first, of_chunk)


def divergence_sum(
    products: list[Product],
    bias: Tensor | None,
    teacher: tuple[list[Product], Tensor | None, LogitTransform],
    temperature: float,
    dtype: torch.dtype,
    first: MatrixPair | None,
) -> Tensor:
    """KL(teacher, student) summed over targets, in fp32. The student's logits have no transform."""
    taught = _Head(teacher[0], teacher[1], dtype, None).chunks()

    def of_chunk(_: int, __: int, logits: Tensor) -> Iterator[Tensor]:
        for rows, others in _in_rows(logits, next(taught)[2]):
            own, wanted = ((x / temperature).log_softmax(-1) for x in (rows.float(), teacher[2](others.float())))
            chances = wanted.exp()
            yield (chances * (wanted - own)).sum()
            rows.copy_((own.exp() - chances) / temperature)

    return _summed(products, bias, dtype, first, of_chunk)


def _summed(
    products: list[Product],
    bias: Tensor | None,
    dtype: torch.dtype,
    first: MatrixPair | None,
    of_chunk: Callable[[int, int, Tensor], Iterator[Tensor]],
) -> Tensor:
    """`of_chunk` yields parts of the loss, and replaces the logits by the gradient for them."""
    training, device = torch.is_grad_enabled(), products[0][0].device
    sources = [*(factor for product in products for factor in product), *([] if bias is None else [bias])]
    gradients = [torch.zeros_like(x, dtype=torch.float32) if training and x.requires_grad else None for x in sources]
    total = torch.zeros((), device=device)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        head = _Head(products, bias, dtype, first)
        cast, matrices = head.products, head.matrices
        for start, stop, logits in head.chunks():
            for part in of_chunk(start, stop, logits):
                total += part
            for index, (inputs, _) in enumerate(cast):
                if (d_inputs := gradients[2 * index]) is not None:
                    d_inputs[start:stop] = matrices[index][1].times(logits)
                if (d_weight := gradients[2 * index + 1]) is not None:
                    d_weight += logits.T @ inputs[start:stop]
            if bias is not None and (d_bias := gradients[-1]) is not None:
                d_bias += logits.sum(0, dtype=torch.float32)
    return with_gradients(total, gradients, sources)


def target_log_probabilities(
    products: list[Product],
    bias: Tensor | None,
    labels: Tensor,
    transform: LogitTransform,
    dtype: torch.dtype,
    first: MatrixPair | None,
    triton: bool = False,
) -> Tensor:
    """`[targets]`. The backward pass computes the logits again, as only then is each target's weight known."""
    factors = (factor for product in products for factor in product)
    return _LogProbabilities.apply((labels, transform, dtype), {"first": first, "triton": triton}, bias, *factors)


class _LogProbabilities(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: Any, options: dict[str, Any], bias: Tensor | None, *factors: Tensor) -> Tensor:
        ctx.settings, ctx.options = settings, options
        ctx.save_for_backward(bias, *factors)
        (labels, transform, dtype), first = settings, options["first"]
        return target_scores([*zip(factors[::2], factors[1::2], strict=True)], bias, labels, transform, dtype, first)[0]

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[2:]
        sources: list[Any] = [
            x if x is None else x.detach().requires_grad_(need)
            for x, need in zip(ctx.saved_tensors, needed, strict=True)
        ]
        bias, *factors = sources
        with torch.enable_grad():
            products = [*zip(factors[::2], factors[1::2], strict=True)]
            cross_entropy_sum(products, bias, *ctx.settings, **ctx.options, weights=-outer).backward()
        return None, None, *(None if x is None else x.grad for x in sources)


def _loss_in_place(logits: Tensor, labels: Tensor, transform: LogitTransform, training: bool) -> Tensor:
    """The summed loss. In training, `logits: [targets, vocabulary]` are replaced by its gradient for them."""
    scores, labels = transform(logits.float()), labels[:, None]
    probabilities = scores.softmax(-1)
    # By way of the likeliest token, whose probability cannot underflow, so that one pass of exponentials is enough.
    loss = (scores.amax(-1) - probabilities.amax(-1).log() - scores.gather(1, labels)[:, 0]).sum()
    if training:
        slope = probabilities.scatter_add_(1, labels, scores.new_full(labels.shape, -1))
        if transform.softcap:
            slope *= 1 - (scores / transform.softcap) ** 2
        logits.copy_(slope if transform.scale == 1 else slope * transform.scale)
    return loss
