"""The fused path: our own decoder block, in place of the model's layers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from launcher.data.batch import Batch
from launcher.data.pieces import Piece, split
from launcher.methods.fused_projections import Projections
from launcher.models.blocks import block_parts, has_fused_blocks, linears_of, rotation_for
from launcher.models.families import Family
from launcher.models.paths import PackedPath
from launcher.models.root import embedded, root_of
from launcher.ops.attention import AttentionOptions
from launcher.ops.block import Block
from launcher.ops.elementwise import Rotation
from launcher.ops.flash import Lengths, flash_attention, lengths_of
from launcher.ops.gradients import GradientSums, with_gradients
from launcher.ops.matrices import PlainMatrix
from launcher.ops.projection import Projection
from launcher.ops.replay import Replays, bucket
from launcher.ops.twins import on_random_adapters
from launcher.plan.kernels import Kernels

MOST_TRUNKS = 3  # examples that each extend the one before would otherwise go one at a time
Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""Takes the layer's number, and its queries, keys and values."""


def can_fuse(family: Family) -> bool:
    """Whether the layers are of a known form, and all that is trained in them hangs on their linear layers."""
    if not has_fused_blocks(family):
        return False
    linears = [linear for layer in family.layers for group in linears_of(layer) for linear in group]
    known = {id(p) for linear in linears for p in linear.parameters() if p is not linear.weight}
    return all(id(p) in known for p in family.layers.parameters() if p.requires_grad)


def _block_type(kernels: Kernels) -> type[Block]:
    if not kernels.triton:
        return Block
    from launcher.ops.gpu.block import TritonBlock

    return TritonBlock


class FusedPath(PackedPath):
    name: ClassVar[str] = "fused"

    def __init__(self, family: Family, kernels: Kernels) -> None:
        super().__init__(family, kernels)
        self._projections = Projections([linears_of(layer) for layer in family.layers], kernels.matrices)
        self._parts = [block_parts(family, layer) for layer in family.layers]
        self._dtype, self._block = self._projections.dtype, _block_type(kernels)
        self._kept: list[list[Projection]] | None = None
        self._outputs: list[Tensor] | None = None
        inside = {id(p) for linear in self._projections.adapters for p in (linear.lora_A, linear.lora_B)}
        self._others = [p for p in family.model.parameters() if p.requires_grad and id(p) not in inside]
        has_caps = any(parts.attention.softcap for parts in self._parts)  # which flash attention does not take
        if not inside or self._projections.has_extras or root_of(family.model) or has_caps or not kernels.flash:
            self.kernels = kernels = replace(kernels, graph_tokens=0, graph_bytes=0)
        self._replays = Replays(family.embedding.weight.device, kernels.graph_bytes) if kernels.graph_tokens else None
        self._pack_head()

    def settle(self) -> None:
        layers = self.family.layers
        weights = {id(linear.weight) for layer in layers for group in linears_of(layer) for linear in group}
        for parameter in self.family.model.parameters():
            if id(parameter) in weights and self.kernels.matrices == "blocked":
                parameter.data = parameter.new_full((), torch.nan).expand(parameter.shape)  # any use of it would show
            elif id(parameter) not in weights and not parameter.requires_grad and parameter.is_cpu:
                parameter.data = parameter.data.clone()  # one weight left in the mapped file keeps all of it in memory
        if self.family.embedding.weight.is_cpu:  # a GPU's graphs go on reading the old ones
            self._parts = [block_parts(self.family, layer) for layer in layers]
        if self.head_matrix:
            self.head_matrix = self.head_matrix[0], PlainMatrix(self.family.head.weight.data.T)

    def twins(self, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        if not self.kernels.triton:
            return []
        parts, (x, rotations) = self._parts[0], self._inputs(batch.tokens, batch.positions, None)
        blocks = [kind(parts.form) for kind in (self._block, Block)]
        return on_random_adapters(blocks, x, rotations[parts.rope], self._projections.by_layer()[0])

    @contextmanager
    def unchanging(self) -> Iterator[None]:
        self._kept = self._projections.by_layer()
        try:
            yield
        finally:
            self._kept = None

    @contextmanager
    def keeping_layers(self) -> Iterator[list[Tensor]]:
        self._outputs = []
        try:
            yield self._outputs
        finally:
            self._outputs = None

    def hidden(self, batch: Batch) -> Tensor:
        if self._replays and self._can_replay(batch):
            return self._replayed(batch, self._replays)
        return self._run(batch, self._kept or self._projections.by_layer(), [])[0]

    def loss(self, batch: Batch, dtype: torch.dtype) -> Tensor:
        if not self.kernels.piece_tokens:
            return super().loss(batch, dtype)
        flat = self._projections.flat()
        sums = GradientSums([flat.detach().to(self._dtype).requires_grad_(flat.requires_grad), *self._others])
        self._add_in_pieces(batch, self.kernels.piece_tokens, sums, [])
        return with_gradients(sums.total, sums.gradients, [flat, *self._others])

    def _add_in_pieces(self, whole: Batch | Piece, size: int, sums: GradientSums, trunks: list[GradientSums]) -> None:
        """`trunks` hold the keys and values of what comes before `whole`, and collect the gradients for them."""

        def forward(piece: Batch | Piece) -> tuple[Tensor, list[Tensor]]:
            layers = self._projections.by_layer(sums.inputs[0])
            hidden, states = self._run(piece, layers, [trunk.inputs for trunk in trunks])
            return self.head_loss(hidden, piece.target_labels, self._dtype), states

        trunk, pieces = split(whole, size) if len(trunks) < MOST_TRUNKS else (None, [])
        if not pieces:
            sums.add(forward(whole)[0], also=trunks)
        elif not trunk:
            for piece in pieces:
                self._add_in_pieces(piece, size, sums, trunks)
        else:
            loss, states = forward(trunk)
            own = GradientSums([tensor.detach().requires_grad_(tensor.requires_grad) for tensor in states])
            for piece in pieces:
                self._add_in_pieces(piece, size, sums, [*trunks, own])
            sums.add(loss + with_gradients(own.total, own.gradients, states), also=trunks)

    def _run(
        self, batch: Batch | Piece, layers: list[list[Projection]], trunks: list[list[Tensor]]
    ) -> tuple[Tensor, list[Tensor]]:
        """The head's input for the targets, and for pieces each layer's keys and values in turn, as `trunks` have."""
        tokens, kernels = batch.tokens, self.kernels
        states: dict[int, tuple[Tensor, Tensor]] = {}
        # A piece behind a trunk, or a step of generation, has no use for the root.
        root = None if tokens.is_cpu and tokens.min() >= 0 else root_of(self.family.model)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
            own = root.keys_and_values(layer, tokens, key, value) if root else (key, value)
            if kernels.piece_tokens:
                states.setdefault(layer, own)
            past = [trunk[2 * layer : 2 * layer + 2] for trunk in trunks]
            key, value = (torch.cat(parts) for parts in zip(*past, own, strict=True)) if past else own
            return batch.attention(query, key, value, batch.tree, options, kernels)

        x, rotations = self._inputs(tokens, batch.positions, root("decoder") if root else batch.supplied)
        x = self._layers(x, layers, rotations, attend, None if kernels.every_slot else batch.target_slots)
        hidden = self.family.model.base_model.norm(x[batch.target_slots] if kernels.every_slot else x)
        none = (x.new_empty(0),) * 2
        return hidden, [tensor for layer in range(len(layers)) for tensor in states.pop(layer, none)]

    def _can_replay(self, batch: Batch) -> bool:
        is_plain = not self.kernels.recompute_layers and batch.supplied is None
        return torch.is_grad_enabled() and is_plain and len(batch.tokens) <= self.kernels.graph_tokens

    def _replayed(self, batch: Batch, replays: Replays) -> Tensor:
        """All layers as one CUDA graph, on a row that is filled up with a sequence that no target reads."""
        slots = bucket(len(batch.tokens))
        tokens, positions = (F.pad(row, (0, slots - len(row))) for row in (batch.tokens, batch.positions))
        (x, rotations), lengths = self._inputs(tokens, positions, None), lengths_of(batch.tree, tokens.device, slots)

        def layers(x: Tensor, flat: Tensor, starts: Tensor, key_rows: Tensor, *tables: Tensor) -> Tensor:
            own = Lengths(lengths.longest_query, lengths.longest_key, starts, key_rows)
            pairs = zip(rotations.items(), tables[::2], tables[1::2], strict=True)

            def attend(_: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
                return flash_attention(query, key, value, own, options.scale, options.window, causal=True)

            turns = {rope: (cos, sin, by[2]) for (rope, by), cos, sin in pairs}
            return self._layers(x, self._projections.by_layer(flat), turns, attend, None)

        key = lengths.longest_query, lengths.longest_key, self._projections.dropout
        tables = [table for by in rotations.values() for table in by[:2]]
        with torch.autocast(x.device.type, enabled=False):
            x = replays(key, layers, x, self._projections.flat().to(x.dtype), lengths.starts, lengths.key_rows, *tables)
        return self.family.model.base_model.norm(x[batch.target_slots])

    def _inputs(
        self, tokens: Tensor, positions: Tensor, supplied: Tensor | None
    ) -> tuple[Tensor, dict[str | None, Rotation]]:
        x = embedded(self.family.embedding, tokens, supplied).to(self._dtype)
        ropes = dict.fromkeys(parts.rope for parts in self._parts)
        return x, {rope: rotation_for(self.family, rope, x, positions) for rope in ropes}

    def _layers(
        self,
        x: Tensor,
        layers: list[list[Projection]],
        rotations: dict[str | None, Rotation],
        attend: Attend,
        wanted: Tensor | None,
    ) -> Tensor:
        """The last layer's output, at the `wanted` slots or at all."""

        def layer(index: int, x: Tensor) -> Tensor:
            parts, (qkv, *others) = self._parts[index], layers[index]
            block, attended = self._block(parts.form), x.new_empty(len(x), 0)
            if parts.form.heads:
                attended = attend(index, *block.before(x, qkv, rotations[parts.rope]), parts.attention).flatten(1)
            if wanted is not None and index == len(layers) - 1:
                x, attended = x[wanted], attended[wanted]
            return block.after(x, attended, *others)

        with torch.autocast(x.device.type, enabled=False):
            for index in range(len(layers)):
                recomputed = index < self.kernels.recompute_layers and torch.is_grad_enabled()
                x = checkpoint(partial(layer, index), x, use_reentrant=False) if recomputed else layer(index, x)
                if self._outputs is not None:
                    self._outputs.append(x)
        return x
