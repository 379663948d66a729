"""A pre-norm decoder block with a gated FFN, as the two halves on either side of attention."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from launcher.ops.elementwise import Activation, Rotation, gated, rotate, unit_rms, weighed
from launcher.ops.projection import Projection
from launcher.plan.kernels import Compiling


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return weighed(unit_rms(x, self.eps), self.weight)

    def into(self, projection: Projection, x: Tensor) -> Tensor:
        """The projection applies the weight, so that both keep the same tensor for the backward pass."""
        return projection(unit_rms(x, self.eps), gain=self.weight)


@dataclass(frozen=True)
class BlockForm:
    """A block's frozen parts, less its projections."""

    heads: int
    key_heads: int
    activation: Activation
    before_attention: Norm
    before_ffn: Norm
    head_norms: tuple[Norm, Norm] | None = None  # on each query and key
    output_norms: tuple[Norm, Norm] | None = None  # on the outputs of attention and the FFN


def attention_inputs(x: Tensor, form: BlockForm, qkv: Projection, by: Rotation) -> tuple[Tensor, Tensor, Tensor]:
    """From `[slots, width]` to queries, keys and values, each `[slots, heads, dim]`."""
    states = form.before_attention.into(qkv, x).unflatten(1, (form.heads + 2 * form.key_heads, -1))
    query, key, value = states.split([form.heads, form.key_heads, form.key_heads], 1)
    if form.head_norms:
        query, key = form.head_norms[0](query), form.head_norms[1](key)
    return rotate(query, by), rotate(key, by), value.contiguous()  # a view would keep all of `states` alive


def block_output(
    x: Tensor, attended: Tensor, form: BlockForm, out: Projection, gate_up: Projection, down: Projection
) -> Tensor:
    x = x + form.output_norms[0](out(attended)) if form.output_norms else out(attended, x)
    inner = gated(form.before_ffn.into(gate_up, x), form.activation)
    return x + form.output_norms[1](down(inner)) if form.output_norms else down(inner, x)


@cache
def halves(compiling: Compiling, **options: Any) -> tuple[Callable[..., tuple[Tensor, ...]], Callable[..., Tensor]]:
    """Compiled, one graph serves every layer and every number of slots, so the probe tests what training runs."""
    if compiling == "off":
        return attention_inputs, block_output
    options = options or {"mode": "reduce-overhead" if compiling == "graphs" else None}
    before, after = torch.compile(attention_inputs, **options), torch.compile(block_output, **options)

    def any_length(*tensors: Tensor) -> None:
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def compiled_before(x: Tensor, form: BlockForm, qkv: Projection, by: Rotation) -> tuple[Tensor, ...]:
        any_length(x, by[0], by[1])
        return before(x, form, qkv, by)

    def compiled_after(x: Tensor, attended: Tensor, form: BlockForm, *projections: Projection) -> Tensor:
        any_length(x, attended)
        return after(x, attended, form, *projections)

    return compiled_before, compiled_after


def bucket(slots: int) -> int:
    """The next of a few sizes, at most an eighth larger or a multiple of 64, so that recorded graphs are reused."""
    step = max(64, 1 << max(0, slots.bit_length() - 4))
    return -(-slots // step) * step
