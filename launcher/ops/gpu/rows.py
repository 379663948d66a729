"""Kernels that go over each long row twice: the loss with its gradient, and casting to FP8."""

import torch
import triton
import triton.language as tl
from torch import Tensor

LOSS = {"BLOCK": 8192, "num_warps": 16}
CAST = {"BLOCK": 2048, "num_warps": 4}


@triton.jit
def _transformed(logits: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = logits.to(tl.float32) * SCALE
    if SOFTCAP is not None:
        scores = (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1) * SOFTCAP
    return scores


@triton.jit
def _loss(
    logits: tl.tensor,
    labels: tl.tensor,
    losses: tl.tensor,
    WIDTH: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    label = tl.load(labels + row)
    own = _transformed(tl.load(logits + label), SCALE, SOFTCAP)
    largest, total = own, 0.0
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        scores = _transformed(tl.load(logits + columns, columns < WIDTH, 0), SCALE, SOFTCAP)
        scores = tl.where(columns < WIDTH, scores, -float("inf"))
        before, largest = largest, tl.maximum(largest, tl.max(scores))
        total = total * tl.exp(before - largest) + tl.sum(tl.exp(scores - largest))
    tl.store(losses + row, largest - own + tl.log(total))
    tl.debug_barrier()  # every thread has read the label's logit before one overwrites it
    for index in range(tl.cdiv(WIDTH, BLOCK)):
        columns = (tl.cdiv(WIDTH, BLOCK) - 1 - index) * BLOCK + tl.arange(0, BLOCK)  # the row's end is still cached
        scores = _transformed(tl.load(logits + columns, columns < WIDTH, 0), SCALE, SOFTCAP)
        slope = (tl.exp(scores - largest) * (1 / total) - (columns == label.to(tl.int32))) * SCALE
        if SOFTCAP is not None:
            slope *= 1 - scores * scores / (SOFTCAP * SOFTCAP)
        tl.store(logits + columns, slope, columns < WIDTH)


def loss_in_place(logits: Tensor, labels: Tensor, scale: float, softcap: float | None) -> Tensor:
    """The summed loss. Contiguous `logits: [targets, vocabulary]` are replaced by its gradient for them."""
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    _loss[(len(logits),)](logits, labels.contiguous(), losses, logits.shape[1], float(scale), softcap or None, **LOSS)
    return losses.sum()


@triton.jit
def _cast(
    inputs: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(inputs + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)))
    scale = tl.maximum(tl.max(peaks), 1e-12) / LARGEST
    tl.store(scales + row, scale)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(inputs + row * WIDTH + columns, columns < WIDTH, 0).to(tl.float32)
        tl.store(values + row * WIDTH + columns, (x * (1 / scale)).to(values.dtype.element_ty), columns < WIDTH)


def quantised(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values, and a scale for each row."""
    values, scales = rows.new_empty(rows.shape, dtype=dtype), rows.new_empty(len(rows), 1, dtype=torch.float32)
    _cast[(len(rows),)](rows.contiguous(), values, scales, rows.shape[1], torch.finfo(dtype).max, **CAST)
    return values, scales
