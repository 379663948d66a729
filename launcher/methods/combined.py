"""Methods that are made of LoRA, the bottleneck adapter and the prefix."""

from launcher.methods.adapter import houlsby
from launcher.methods.base import Method
from launcher.methods.gates import Gates
from launcher.methods.lora import add_lora
from launcher.methods.prefix import add_prefix
from launcher.methods.setup import Setup
from launcher.models.anatomy import Side
from launcher.models.families import Family
from launcher.spec.methods import LoraAdapterSpec, LoraSpec, UniPeltSpec


def _lora_on_queries_and_values(family: Family, setup: Setup, r: int, alpha: float, gates: Gates | None = None) -> None:
    sides: dict[str, Side] = {}
    for block in family.blocks():
        for attention in block.attentions:
            sides |= {attention.query: block.side, attention.value: "encoder" if attention.is_cross else block.side}
    fused = family.qkv_layout(next(iter(sides)))
    # A gate takes the place of alpha / r.
    spec = LoraSpec.model_validate(
        {"r": r, "alpha": r if gates else alpha, "enable_lora": fused and (True, False, True)}
    )
    add_lora(family, spec, list(sides), setup)
    for name, side in sides.items() if gates else ():
        family.part(name).gate = gates and gates.new(side)


class LoraAdapter(Method):
    spec: LoraAdapterSpec
    mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        _lora_on_queries_and_values(family, setup, self.spec.r, self.spec.alpha)
        houlsby(family, self.spec)


class UniPelt(Method):
    spec: UniPeltSpec
    mergeable = False

    def insert(self, family: Family, setup: Setup) -> None:
        spec, gates = self.spec, Gates(family) if self.spec.gates else None
        _lora_on_queries_and_values(family, setup, spec.r, spec.alpha, gates)
        houlsby(family, spec, gates)
        add_prefix(family, spec.length, spec.bottleneck, gates)
        if gates:
            gates.watch()
