"""The inside of a gated FFN in one pass over memory in each direction, with all the LoRA products that touch it.

Those products are thin, so on their own they would cost more traffic to memory than the activation does.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from launcher.ops.elementwise import Activation

MOST_RANK = 64  # the sums of higher ranks no longer fit into registers
# A program walks over SPAN columns in the forward pass, and over SPAN rows in the backward pass.
FORWARD = {"ROWS": 64, "COLUMNS": 64, "SPAN": 512, "STAGES": 3, "num_warps": 4}
BACKWARD = {"ROWS": 64, "COLUMNS": 64, "SPAN": 512, "STAGES": 3, "num_warps": 4}


@triton.jit
def _activated(x: tl.tensor, SILU: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The activation and its slope. GELU's tanh form is a sigmoid too, of a cubic."""
    if SILU:
        inner, rise = x, x
    else:
        linear, cubic = 1.5957691216057308 * x, 0.07135481627260025 * x * x * x
        inner, rise = linear + cubic, linear + 3 * cubic
    sigmoid = tl.fdiv(1.0, 1 + tl.exp(-inner))
    return x * sigmoid, sigmoid * (1 + rise * (1 - sigmoid))


@triton.jit
def _thin(
    matrix: tl.tensor, index: tl.tensor, size: int, STRIDE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The places of rows `index` of a `[size, RANK]` matrix, filled up to RANKS, and which of them exist."""
    ranks = tl.arange(0, RANKS)[None, :]
    return matrix + index[:, None] * STRIDE + ranks, (index[:, None] < size) & (ranks < RANK)


@triton.jit
def _read(
    matrix: tl.tensor, index: tl.tensor, size: int, STRIDE: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr
) -> tl.tensor:
    places, inside = _thin(matrix, index, size, STRIDE, RANK, RANKS)
    return tl.load(places, inside, 0)


@triton.jit
def _add(
    matrix: tl.tensor, index: tl.tensor, size: int, STRIDE: tl.constexpr, RANK: tl.constexpr, values: tl.tensor
) -> None:
    places, inside = _thin(matrix, index, size, STRIDE, RANK, values.shape[1])
    tl.atomic_add(places, values, inside, sem="relaxed")


@triton.jit
def _wide(down: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, RANK: tl.constexpr, RANKS: tl.constexpr) -> Any:
    """As `_thin`, for columns of a `[RANK, WIDTH]` matrix."""
    ranks = tl.arange(0, RANKS)[:, None]
    return down + ranks * WIDTH + columns[None, :], (ranks < RANK) & (columns[None, :] < WIDTH)


@triton.jit
def _dot(first: tl.tensor, second: tl.tensor, added: tl.tensor) -> tl.tensor:
    return tl.dot(first, second, added, input_precision="ieee")


@triton.jit(do_not_specialize=["slots"])
def _forward(
    joined: tl.tensor,
    lows: tl.tensor,
    ups: tl.tensor,
    down: tl.tensor,
    output: tl.tensor,
    next_lows: tl.tensor,
    slots: int,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    RANK: tl.constexpr,
    NEXT_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    rows = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    if RANK:
        gate_low = _read(lows, rows, slots, 2 * RANK, RANK, RANKS)
        value_low = _read(lows + RANK, rows, slots, 2 * RANK, RANK, RANKS)
    next_low = tl.zeros((ROWS, RANKS), tl.float32)
    for offset in tl.range(0, SPAN, COLUMNS, num_stages=STAGES):
        columns = tl.program_id(1) * SPAN + offset + tl.arange(0, COLUMNS)
        places, inside = rows[:, None] * 2 * WIDTH + columns[None, :], (rows[:, None] < slots) & (columns < WIDTH)
        gate = tl.load(joined + places, inside, 0).to(tl.float32)
        value = tl.load(joined + WIDTH + places, inside, 0).to(tl.float32)
        if RANK:
            gate = _dot(gate_low, _read(ups, columns, WIDTH, RANK, RANK, RANKS).T, gate)
            value = _dot(value_low, _read(ups + WIDTH * RANK, columns, WIDTH, RANK, RANK, RANKS).T, value)
        active, _ = _activated(gate, SILU)
        result = (active * value).to(output.dtype.element_ty)
        tl.store(output + rows[:, None] * WIDTH + columns[None, :], result, inside)
        if NEXT_RANK:
            own, exists = _wide(down, columns, WIDTH, NEXT_RANK, RANKS)
            next_low = _dot(result, tl.load(own, exists, 0).T, next_low)
    if NEXT_RANK:  # each span's own sum, as atomic additions would give another result on each run
        spans = tl.num_programs(1)
        share, within = _thin(
            next_lows + tl.program_id(1) * NEXT_RANK, rows * spans, slots * spans, NEXT_RANK, NEXT_RANK, RANKS
        )
        tl.store(share, next_low, within)


@triton.jit(do_not_specialize=["slots"])
def _backward(
    joined: tl.tensor,
    lows: tl.tensor,
    ups: tl.tensor,
    down: tl.tensor,
    outers: tl.tensor,
    low_outers: tl.tensor,
    d_joined: tl.tensor,
    d_ups: tl.tensor,
    d_down: tl.tensor,
    d_lows: tl.tensor,
    slots: int,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    RANK: tl.constexpr,
    NEXT_RANK: tl.constexpr,
    RANKS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SPAN: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    if RANK:
        gate_up = _read(ups, columns, WIDTH, RANK, RANK, RANKS)
        value_up = _read(ups + WIDTH * RANK, columns, WIDTH, RANK, RANK, RANKS)
    if NEXT_RANK:
        own, exists = _wide(down, columns, WIDTH, NEXT_RANK, RANKS)
        own_down = tl.load(own, exists, 0)
    d_gate_up = tl.zeros((COLUMNS, RANKS), tl.float32)
    d_value_up = tl.zeros((COLUMNS, RANKS), tl.float32)
    d_own_down = tl.zeros((COLUMNS, RANKS), tl.float32)
    for offset in tl.range(0, SPAN, ROWS, num_stages=STAGES):
        rows = tl.program_id(1).to(tl.int64) * SPAN + offset + tl.arange(0, ROWS)
        places, inside = rows[:, None] * 2 * WIDTH + columns[None, :], (rows[:, None] < slots) & (columns < WIDTH)
        gate = tl.load(joined + places, inside, 0).to(tl.float32)
        value = tl.load(joined + WIDTH + places, inside, 0).to(tl.float32)
        outer = tl.load(outers + rows[:, None] * WIDTH + columns[None, :], inside, 0).to(tl.float32)
        if RANK:
            gate_low = _read(lows, rows, slots, 2 * RANK, RANK, RANKS)
            value_low = _read(lows + RANK, rows, slots, 2 * RANK, RANK, RANKS)
            gate, value = _dot(gate_low, gate_up.T, gate), _dot(value_low, value_up.T, value)
        active, slope = _activated(gate, SILU)
        if NEXT_RANK:
            low_outer = _read(low_outers, rows, slots, NEXT_RANK, NEXT_RANK, RANKS)
            outer = _dot(low_outer, own_down, outer)
            d_own_down = _dot((active * value).to(joined.dtype.element_ty).T, low_outer, d_own_down)
        d_gate = (outer * value * slope).to(joined.dtype.element_ty)
        d_value = (outer * active).to(joined.dtype.element_ty)
        tl.store(d_joined + places, d_gate, inside)
        tl.store(d_joined + WIDTH + places, d_value, inside)
        if RANK:
            d_gate_up, d_value_up = _dot(d_gate.T, gate_low, d_gate_up), _dot(d_value.T, value_low, d_value_up)
            _add(d_lows, rows, slots, 2 * RANK, RANK, _dot(d_gate, gate_up, None))
            _add(d_lows + RANK, rows, slots, 2 * RANK, RANK, _dot(d_value, value_up, None))
    if RANK:
        _add(d_ups, columns, WIDTH, RANK, RANK, d_gate_up)
        _add(d_ups + WIDTH * RANK, columns, WIDTH, RANK, RANK, d_value_up)
    if NEXT_RANK:
        own, exists = _wide(d_down, columns, WIDTH, NEXT_RANK, RANKS)
        tl.atomic_add(own, d_own_down.T, exists, sem="relaxed")


def _fitted(tiling: dict[str, int], constants: dict[str, int], like: Tensor) -> dict[str, int]:
    """Higher ranks and fp32 load fewer tiles ahead, so as to fit into the 99 KB that the smaller GPUs have."""
    doublings = (constants["RANKS"] * like.itemsize // 32).bit_length() - 1
    return tiling | {"STAGES": max(1, tiling["STAGES"] - doublings)}


class Gated(torch.autograd.Function):
    """`activation(gate) * value`, and its product with the next projection's `down: [next rank, width]`.

    `joined: [slots, 2 * width]` holds gate and value without their LoRA terms. The factors of those are side by side in
    `lows: [slots, 2 * rank]`, and one below the other in `ups: [2 * width, rank]`. Either rank may be 0.
    """

    @staticmethod
    def forward(
        ctx: Any, joined: Tensor, lows: Tensor, ups: Tensor, down: Tensor, activation: Activation
    ) -> tuple[Tensor, Tensor]:
        inputs = [tensor.contiguous() for tensor in (joined, lows, ups, down)]
        ctx.save_for_backward(*inputs)
        slots, (next_rank, width), rank = len(joined), down.shape, ups.shape[1]
        ctx.constants = {"WIDTH": width, "SILU": activation == "silu", "RANK": rank, "NEXT_RANK": next_rank}
        ctx.constants["RANKS"] = triton.next_power_of_2(max(16, rank, next_rank))
        grid = triton.cdiv(slots, FORWARD["ROWS"]), triton.cdiv(width, FORWARD["SPAN"])
        output, shares = joined.new_empty(slots, width), down.new_empty(slots, grid[1], next_rank, dtype=torch.float32)
        _forward[grid](*inputs, output, shares, slots, **ctx.constants, **_fitted(FORWARD, ctx.constants, joined))
        return output, shares.sum(1).to(output.dtype)

    @staticmethod
    def backward(ctx: Any, outer: Tensor, low_outer: Tensor) -> tuple[Tensor | None, ...]:
        joined, lows, ups, down = inputs = ctx.saved_tensors
        sizes = [ups.numel(), down.numel(), lows.numel()]
        d_joined, sums = torch.empty_like(joined), joined.new_zeros(sum(sizes), dtype=torch.float32)
        grid = triton.cdiv(down.shape[1], BACKWARD["COLUMNS"]), triton.cdiv(len(joined), BACKWARD["SPAN"])
        outers = outer.contiguous(), low_outer.contiguous()
        tiling = _fitted(BACKWARD, ctx.constants, joined)
        _backward[grid](*inputs, *outers, d_joined, *sums.split(sizes), len(joined), **ctx.constants, **tiling)
        d_ups, d_down, d_lows = sums.to(joined.dtype).split(sizes)
        return d_joined, d_lows.view_as(lows), d_ups.view_as(ups), d_down.view_as(down), None
