"""What can be removed from a model: its heads, FFN neurons and hidden dimensions, and the tensors that they span."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from launcher.errors import InputError
from launcher.models.anatomy import Block
from launcher.models.families import Family
from launcher.models.linear import linear_sizes
from launcher.models.weights import whole_shape

PRUNABLE = ("llama", "mistral", "qwen2", "qwen3", "bert", "roberta", "xlm-roberta", "t5", "mt5")
HIDDEN = "hidden"
_PARTNERS = {"gate_proj": "up_proj", "wi_0": "wi_1"}

Axis = tuple[str, int] | None
"""The group of blocks that a tensor's dimension runs over, and how many of its entries one block has."""
Choice = Mapping[str, Tensor]
"""By group, the numbers of some of its blocks."""


@dataclass(frozen=True)
class Sublayer:
    """An attention, whose blocks are its key heads with their query heads, or an FFN, whose blocks are neurons."""

    kind: Literal["heads", "cross_heads", "ffn"]
    block: Block
    count: int
    readers: dict[str, int]
    """The linear layers that it starts with, and how many outputs each has for one block."""
    writer: str
    """The one that it ends in. It has as many inputs as the first reader has outputs."""

    @property
    def group(self) -> str:
        return f"{self.block.side}.{self.block.index}.{self.kind}"

    @property
    def channels(self) -> int:
        return next(iter(self.readers.values()))

    @property
    def attention(self) -> str:
        """The module that holds the readers."""
        return next(iter(self.readers)).rpartition(".")[0]


class Prunable:
    """Read from a model that has no method applied. It needs no weights, and keeps no hold on the model."""

    def __init__(self, family: Family) -> None:
        config = family.config
        if config.model_type not in PRUNABLE or not family.has_anatomy:
            raise InputError(f"prune: a {config.model_type} model cannot be pruned. These can: {', '.join(PRUNABLE)}.")
        self.kind, self.head_size = family.kind, int(getattr(config, "d_kv", None) or family.head_size)
        self.is_pruned, heads = family.is_pruned, config.num_attention_heads
        self.queries_per_key: int = heads // (getattr(config, "num_key_value_heads", None) or heads)
        self.sublayers = [one for block in family.blocks() for one in self._sublayers(family, block)]
        self.counts = {HIDDEN: whole_shape(family.embedding.weight)[1]} | {s.group: s.count for s in self.sublayers}
        self._modules = self._module_axes(family)
        # By group, one block's parameters for each hidden dimension and apart from those.
        self.costs = {group: [0, 0] for group in self.counts}
        self._fixed, inside = 0, {id(parameter) for parameter in family.layers.parameters()}
        for name, parameter in family.model.named_parameters():
            if id(parameter) in inside:
                spans = dict(filter(None, self.axes(name)))
                if group := next((group for group in spans if group != HIDDEN), None):
                    self.costs[group][HIDDEN not in spans] += spans[group]
                elif spans:
                    self.costs[HIDDEN][1] += 1
                else:
                    self._fixed += whole_shape(parameter).numel()

    def _sublayers(self, family: Family, block: Block) -> list[Sublayer]:
        size, found = self.head_size, []
        for parts in block.attentions:
            readers = {parts.query: size * self.queries_per_key, parts.key: size, parts.value: size}
            count = linear_sizes(family.part(parts.key))[1] // size
            found.append(Sublayer("cross_heads" if parts.is_cross else "heads", block, count, readers, parts.output))
        owner, _, first = str(block.ffn_input).rpartition(".")
        readers = {f"{owner}.{name}": 1 for name in (first, _PARTNERS.get(first)) if name}
        count = linear_sizes(family.part(block.ffn_input))[1]
        return [*found, Sublayer("ffn", block, count, readers, str(block.ffn_output))]

    def _module_axes(self, family: Family) -> dict[str, tuple[Axis, Axis]]:
        """Those of each module's outputs and inputs."""
        hidden, found = (HIDDEN, 1), dict[str, tuple[Axis, Axis]]()
        for name, module in family.model.named_modules(remove_duplicate=False):
            if module is family.head or (isinstance(module, nn.Embedding) and "attention_bias" not in name):
                found[name] = None, hidden
            elif isinstance(module, nn.Linear) or ("Norm" in type(module).__name__ and name[-6:] not in _HEAD_NORMS):
                found[name] = hidden, hidden  # a class head's inner layer too, as stock models want it square
        for one in self.sublayers:
            found |= {name: ((one.group, size), hidden) for name, size in one.readers.items()}
            found[one.writer] = hidden, (one.group, one.channels)
        return found

    def axes(self, parameter: str) -> tuple[Axis, ...]:
        owner, _, name = parameter.rpartition(".")
        outputs, inputs = self._modules.get(owner, (None, None))
        if name == "bias" or "norm" in owner.rpartition(".")[2].lower():
            return (outputs,)
        return (None if name in ("lora_A", "token_rows") else outputs), (None if name == "lora_B" else inputs)

    def cut(self, parameter: str, tensor: Tensor, kept: Choice) -> Tensor:
        """A parameter, or a tensor of its shape, with only the kept blocks. Groups that are left out stay whole."""
        for dimension, axis in enumerate(self.axes(parameter) if tensor.ndim else ()):
            if axis and axis[0] in kept and len(kept[axis[0]]) * axis[1] != tensor.shape[dimension]:
                entries = kept[axis[0]][:, None] * axis[1] + torch.arange(axis[1], device="cpu")
                tensor = tensor.index_select(dimension, entries.flatten().to(tensor.device))
        return tensor

    def size(self, counts: Mapping[str, Any]) -> Any:
        """The layers' parameters with so many blocks in each group."""
        costs = self.costs.items()
        return self._fixed + sum(counts[group] * (wide * counts[HIDDEN] + own) for group, (wide, own) in costs)

    def sparsity(self, counts: Mapping[str, int]) -> float:
        return float(1 - self.size(counts) / self.size(self.counts))


_HEAD_NORMS = ("q_norm", "k_norm")
