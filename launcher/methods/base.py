"""The Method seam."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from launcher.models.families import Family
from launcher.models.paths import Path
from launcher.models.weights import ReadWhole
from launcher.state import Stateful


@dataclass(frozen=True)
class Setup:
    seed: int = 0
    untrained_tokens: dict[int, str] = field(default_factory=dict)
    """By id, the tokens whose embeddings mean nothing yet. The method must train them, or refuse."""
    read: ReadWhole = Tensor.detach


class Method(Stateful, ABC):
    name = "method"

    def __init__(self, spec: Any) -> None:
        self.spec = spec

    def base_dtype(self, compute: torch.dtype | None) -> torch.dtype | None:
        """What the model is loaded in. None is the precision that it is stored in."""
        return compute

    def fused_path(self, family: Family) -> type[Path] | None:
        """A faster path than the general ones, if the method has one for this model. Asked after `apply`."""
        return None

    @abstractmethod
    def apply(self, family: Family, setup: Setup) -> None:
        """Change the model so that exactly its trainable parameters, all in fp32, require a gradient.

        It is also called on a model without weights, so that bad settings are refused before any are loaded.
        """
