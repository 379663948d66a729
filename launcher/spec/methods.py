"""The `method` section: one variant for each `method.type`."""

import re
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from launcher.spec.section import AbsolutePath, Count, Names, Positive, Section, Share

MOST_LAYERS = 10_000


def parse_layers(ranges: str) -> set[int]:
    """`"0-2,5"` gives {0, 1, 2, 5}."""
    layers: set[int] = set()
    for part in ranges.split(","):
        match = re.fullmatch(r"\s*(\d+)\s*(?:-\s*(\d+)\s*)?", part)
        if not match or not int(match[1]) <= int(match[2] or match[1]) < MOST_LAYERS:
            raise ValueError('needs layer numbers from 0, or rising ranges of them, such as "0-3,7"')
        layers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return layers


class LoraSpec(Section):
    default_lr: ClassVar[float] = 2e-4

    type: Literal["lora"] = "lora"
    """Train a low-rank update beside each target's frozen weight."""
    r: Count = 16
    """The rank."""
    alpha: Positive = 32
    """The update is scaled by `alpha / r`."""
    dropout: Share = 0.0
    """Dropout on the update's input."""
    targets: Names = Field(["all-linear"], min_length=1)
    """`all-linear`, or module names (`q_proj`), globs (`*.mlp.*`) or regular expressions."""
    layers: str | None = None
    """Adapt only these layers, counted from 0: `"0-3,7"`."""
    enable_lora: tuple[bool, bool, bool] | None = None
    """For a fused QKV layer: which of Q, K and V get a pair of their own. By default the layer gets one pair."""
    qkv_layout: Literal["auto", "contiguous", "per_head", "thirds"] = "auto"
    """Where Q, K and V lie in a fused layer. `thirds` is how `loralib.MergedLinear` cuts any model."""
    modules_to_save: Names = []
    """Modules to train in full beside the adapters."""
    init_from: AbsolutePath | None = None
    """Continue from a PEFT folder or a loralib file."""

    @field_validator("layers", mode="before")
    @classmethod
    def _layer_ranges(cls, layers: Any) -> Any:
        if layers is None:
            return None
        ranges = ",".join(map(str, layers)) if isinstance(layers, list) else str(layers)
        parse_layers(ranges)
        return ranges

    @field_validator("enable_lora")
    @classmethod
    def _some_part(cls, flags: tuple[bool, bool, bool] | None) -> tuple[bool, bool, bool] | None:
        if flags and not any(flags):
            raise ValueError("needs at least one of Q, K and V to be true")
        return flags


class FullSpec(Section):
    default_lr: ClassVar[float] = 2e-5

    type: Literal["full"] = "full"
    """Train every weight."""


def _with_type(value: Any) -> Any:
    if isinstance(value, str):
        value = {"type": value}
    if isinstance(value, dict):
        return value | {"type": str(value.get("type", "lora")).strip().lower()}
    return value


MethodSpec = Annotated[LoraSpec | FullSpec, Field(discriminator="type"), BeforeValidator(_with_type)]
