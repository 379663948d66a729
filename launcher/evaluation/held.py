"""A trained model that stays loaded between calls, and the fastest path through it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from launcher.data.example import TokenSequence
from launcher.engine.device import describe_hardware, limit_kept_kernels
from launcher.evaluation.runner import Runner
from launcher.methods.base import Method
from launcher.methods.fixed import FixedPath
from launcher.methods.fused import FusedPath
from launcher.models.blocks import has_fused_blocks
from launcher.models.families import Family, family_of
from launcher.models.network import Network
from launcher.models.paths import Path, SinglePath
from launcher.models.probe import Probe, probe_batch
from launcher.plan.kernels import Kernels


class HeldModel:
    def __init__(self, model: Any, method: Method, sample: Callable[[], TokenSequence]) -> None:
        self.model, self._method, self._sample = model, method, sample
        self._is_lent = False
        self._fixed: Network | None = None
        self._fastest: tuple[type[Path], Kernels] | None = None

    def lend(self) -> Any:
        """The model, to a caller who may change it at any time. From now on, no copy or path outlasts a call."""
        if not self._is_lent:
            self._is_lent, self._fixed, self._fastest = True, None, None
            self._part_weights()
        return self.model

    @property
    def is_fixed(self) -> bool:
        """The fastest path costs nothing to take."""
        return self._fixed is not None

    def fix(self) -> None:
        """Set up the fixed path now, if it can serve the model."""
        if self._fused_path(family_of(self.model)) is FixedPath:
            with self.runner(fast=True):
                pass

    @contextmanager
    def runner(self, *, fast: bool) -> Iterator[Runner]:
        """Without `fast`, the work is too little to repay setting up a path. The model stays as callable as it was."""
        network = self._fixed or Network(self.model, self.model.dtype, self.model.device)
        try:
            if fast and not self._fixed:
                self._speed_up(network)
            yield Runner.alone(network)
        finally:
            if isinstance(network.path, FixedPath):
                self._fixed = network
            else:
                network.take(SinglePath(network.family))
            if fast and self._is_lent:
                self._part_weights()

    def _part_weights(self) -> None:
        """A fused path leaves some as views of one matrix, which safetensors refuses to save."""
        for weight in self.model.parameters():
            if weight.untyped_storage().nbytes() > weight.nbytes:
                weight.data = weight.data.clone()

    def _speed_up(self, network: Network) -> None:
        family = network.family
        if self._fastest:
            network.take(self._fastest[0](family, self._fastest[1]))
            return
        limit_kept_kernels()
        flash = describe_hardware(network.device, 1, 1).has_flash and network.dtype != torch.float32
        best = (family.packing_limit(0) or ("packed",))[0]
        fused = self._fused_path(family)
        # Its families take any tokens. A user's format may write no sample, and its run must open all the same.
        sample = TokenSequence.of([*range(3, 13)], [*range(13, 17)]) if fused is FixedPath else self._sample()
        probe = Probe(network, network, probe_batch(sample, family), training=False)
        probe.choose_path(best, Kernels(True, flash=flash), fused)
        if not self._is_lent and not isinstance(network.path, FixedPath):
            self._fastest = type(network.path), network.path.kernels

    def _fused_path(self, family: Family) -> type[Path] | None:
        model = self.model
        is_whole = all(parameter.requires_grad for parameter in model.parameters())  # so no method is attached
        fused = FusedPath if is_whole and has_fused_blocks(family) else self._method.fused_path(family)
        can_fix = not self._is_lent and model.device.type == "cpu" and model.dtype == torch.float32
        return FixedPath if fused is FusedPath and can_fix else fused
