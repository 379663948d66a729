"""RMS norms and rotary positions. Both work on rows that may be the heads of a wider tensor."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from launcher.ops.elementwise import Rotation

TILE_VALUES = 2048


def _launch(kernel: Callable[..., None], x: Tensor, *arguments: object, **constants: object) -> Tensor:
    """`x: [slots, (heads,) width]` has whole slots apart by any stride. The result is contiguous."""
    if len(x) and not x[0].is_contiguous():
        x = x.contiguous()
    output, width = x.new_empty(x.shape), x.shape[-1]
    rows, block = x.numel() // width, triton.next_power_of_2(width)
    tile = max(1, TILE_VALUES // block)
    sizes = {"HEADS": x.shape[1] if x.ndim == 3 else 1, "WIDTH": width, "ROWS": tile, "BLOCK": block}
    launch = kernel[(triton.cdiv(rows, tile),)]  # type: ignore[index]
    launch(x, x.stride(0), rows, output, *arguments, **sizes, **constants, num_warps=min(16, max(4, block // 512)))
    return output


@triton.jit
def _tile(
    stride: int, count: int, HEADS: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows and columns, where each row starts in the strided tensor, and what lies inside."""
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    return rows, columns, rows // HEADS * stride + rows % HEADS * WIDTH, (rows < count) & (columns < WIDTH)


@triton.jit(do_not_specialize=["count"])
def _norm(
    inputs: tl.tensor,
    stride: int,
    count: int,
    output: tl.tensor,
    gains: tl.tensor,
    outers: tl.tensor,
    eps: float,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """With `outers`, the gradient for the inputs."""
    rows, columns, starts, inside = _tile(stride, count, HEADS, WIDTH, ROWS, BLOCK)
    x = tl.load(inputs + starts + columns, inside, 0).to(tl.float32)
    gain = tl.load(gains + columns, columns < WIDTH, 0).to(tl.float32)
    if outers is not None:
        outer = tl.load(outers + rows * WIDTH + columns, inside, 0).to(tl.float32) * gain
    scale = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    unit = x * scale
    if outers is None:
        result = unit * gain
    else:
        result = (outer - unit * (tl.sum(outer * unit, 1, keep_dims=True) / WIDTH)) * scale
    tl.store(output + rows * WIDTH + columns, result, inside)


class RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        ctx.save_for_backward(x, gain)
        ctx.eps = eps
        return _launch(_norm, x, gain, None, eps)

    @staticmethod
    def backward(ctx: Any, outer: Tensor) -> tuple[Tensor, None, None]:
        x, gain = ctx.saved_tensors
        return _launch(_norm, x, gain, outer.contiguous(), ctx.eps), None, None


@triton.jit(do_not_specialize=["count"])
def _turn(
    inputs: tl.tensor,
    stride: int,
    count: int,
    output: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    sign: float,
    HALF: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    rows, columns, starts, inside = _tile(stride, count, HEADS, WIDTH, ROWS, BLOCK)
    x = tl.load(inputs + starts + columns, inside, 0).to(tl.float32)
    # Two loads of whole runs, which are vectorised where one of scattered columns would not be.
    later = tl.load(inputs + starts + columns + HALF, inside & (columns < HALF), 0)
    earlier = tl.load(inputs + starts + columns - HALF, inside & (columns >= HALF) & (columns < 2 * HALF), 0)
    angles = rows // HEADS * WIDTH + columns
    turned = (later + earlier).to(tl.float32) * tl.load(sin + angles, inside, 0) * sign
    tl.store(output + rows * WIDTH + columns, x * tl.load(cos + angles, inside, 0) + turned, inside)


def turned(x: Tensor, by: Rotation, sign: int) -> Tensor:
    return _launch(_turn, x, by[0].contiguous(), by[1].contiguous(), float(sign), HALF=by[2])
