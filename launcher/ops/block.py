"""A pre-norm decoder block with a gated FFN, as the two halves on either side of attention."""

from dataclasses import dataclass

from torch import Tensor

from launcher.ops.elementwise import Activation, Rotation, gated, rotate, unit_rms, weighed
from launcher.ops.projection import Projection


@dataclass(frozen=True)
class Norm:
    weight: Tensor
    eps: float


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


@dataclass(frozen=True)
class Block:
    form: BlockForm

    def before(self, x: Tensor, qkv: Projection, by: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        """From `[slots, width]` to queries, keys and values, each `[slots, heads, dim]`."""
        form = self.form
        states = self.projected(x, form.before_attention, qkv).unflatten(1, (form.heads + 2 * form.key_heads, -1))
        query, key, value = states.split([form.heads, form.key_heads, form.key_heads], 1)
        if form.head_norms:
            query, key = self.normed(query, form.head_norms[0]), self.normed(key, form.head_norms[1])
        return self.rotated(query, by), self.rotated(key, by), value.contiguous()  # a view would keep `states` alive

    def after(self, x: Tensor, attended: Tensor, out: Projection, gate_up: Projection, down: Projection) -> Tensor:
        if not (norms := self.form.output_norms):
            x = out(attended, x)
            return self.ffn(x, gate_up, down, x)
        x = x + self.normed(out(attended), norms[0])
        return x + self.normed(self.ffn(x, gate_up, down, None), norms[1])

    def normed(self, x: Tensor, norm: Norm) -> Tensor:
        return weighed(unit_rms(x, norm.eps), norm.weight)

    def projected(self, x: Tensor, norm: Norm, projection: Projection) -> Tensor:
        """The projection applies the norm's weight, so that both keep the same tensor for the backward pass."""
        return projection(unit_rms(x, norm.eps), gain=norm.weight)

    def rotated(self, x: Tensor, by: Rotation) -> Tensor:
        return rotate(x, by)

    def ffn(self, x: Tensor, gate_up: Projection, down: Projection, residual: Tensor | None) -> Tensor:
        return down(gated(self.projected(x, self.form.before_ffn, gate_up), self.form.activation), residual)
