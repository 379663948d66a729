"""Building a job's network, choosing its path, and correcting the plan by what the loaded model shows."""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from launcher.engine.backend import read_whole, sharded_loading
from launcher.engine.device import survives_out_of_memory
from launcher.engine.engine import Engine, Trainable
from launcher.engine.loop import Hook
from launcher.engine.ranks import Ranks
from launcher.engine.trial import fit_layout
from launcher.errors import InputError, JobError
from launcher.export.trained import Blueprint
from launcher.methods.base import Method
from launcher.methods.token_rows import untrained_ids
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.probe import Probe, probe_batch
from launcher.models.reshaping import cut_model
from launcher.models.source import ModelSource
from launcher.objectives.base import Objective
from launcher.plan.planner import Plan
from launcher.preflight import Inputs
from launcher.spawn.signals import StopRequest

log = logging.getLogger(__name__)


@dataclass
class Builder:
    """Every rank must call each method."""

    inputs: Inputs
    plan: Plan
    method: Method
    blueprint: Blueprint
    device: torch.device
    ranks: Ranks
    stop: StopRequest
    check_stop: Callable[[], None]
    hooks: Sequence[Hook] = ()

    def load(self, source: ModelSource) -> nn.Module:
        """In shards, where the plan allows that. A request to stop ends it."""
        dtype = self._base_dtype
        if self.plan.layout.stage < 3 or source.is_built_whole or self.inputs.pruning:
            with self.ranks.together(), self.stop.interruptible():
                model = source.load(dtype)
        else:  # a chain of collectives: a rank can neither stop in it by itself, nor tell the others why it failed
            try:
                with sharded_loading(self.plan.zero_config, dtype):
                    model = source.load(dtype, read_whole)
            except JobError as error:
                error.on_all_ranks = False
                raise
        self.check_stop()
        return model

    def first(self) -> Network:
        network = self._network(self.load(self.inputs.source))
        if untrained := self.inputs.source.token_names(self.blueprint.untrained_ids or ()):
            log.info("The model has not learnt %s, so their embeddings are trained too.", ", ".join(untrained.values()))
        return network

    def rebuild(self, objective: Objective, engine: Engine, reshape: Callable[[Trainable], Trainable]) -> None:
        """Between steps, in the blueprint's new shape. A request to stop waits for the step's checkpoint."""

        def build() -> Network:
            with self.ranks.together():
                model = self.inputs.source.load(self._base_dtype)
            return self._network(model)

        engine.rebuild(reshape, build, lambda: self._choose_path(engine), objective)

    def settle(self, engine: Engine, objective: Objective) -> None:
        """Correct the plan by what only the loaded model can show."""
        self._choose_path(engine)
        plan, inputs = self.plan, self.inputs
        if self.ranks.all(survives_out_of_memory(self.device)):
            share = 1 if plan.packing == "single" else math.ceil(inputs.spec.train.batch_size / self.ranks.count)
            plan = replace(plan, layout=fit_layout(engine, objective, plan, inputs.train.longest(), share))
            engine.micro_batch_tokens = plan.layout.micro_batch_tokens
        self.plan = replace(plan, kernels=engine.network.path.kernels)
        self.check_stop()

    @property
    def _base_dtype(self) -> torch.dtype | None:
        return self.method.base_dtype(DTYPES[self.plan.precision])

    def _network(self, base: nn.Module) -> Network:
        inputs, blueprint, family = self.inputs, self.blueprint, family_of(base)
        known = inputs.grow(family, read_whole)
        if blueprint.untrained_ids is None:
            found = untrained_ids(family, inputs.added_ids("read"), inputs.added_ids("predicted"), read_whole)
            blueprint.untrained_ids = self.ranks.gather(sorted(known.union(found)))[0]
        if (shape := blueprint.shape).kept:
            cut_model(family, shape.kept)
        self.method.apply(family, replace(inputs.setup(blueprint.untrained_ids or (), read_whole), ranks=shape.ranks))
        if inputs.start and not shape.ranks:
            inputs.start.load_into(family.model)
        network = Network(family.model, DTYPES[self.plan.precision], self.device, dropout=inputs.spec.model.dropout)
        network.recompute(self.plan.layout.recompute_layers)
        for hook in self.hooks:
            hook.equip(network)
        return network

    def _choose_path(self, engine: Engine) -> None:
        network, plan, sample = engine.network, self.plan, self.inputs.train[0].sequences[0]
        probe = Probe(network, engine.forward, probe_batch(sample, network.family), self.ranks.all)
        if reason := probe.choose_path(plan.packing, plan.kernels, self.method.fused_path(network.family)):
            if self.inputs.pruning:
                raise InputError(f"prune needs packed examples, but {reason}.")
            if self.inputs.spec.train.packing != "auto":
                raise InputError(f'train.packing is "{plan.packing}", but {reason}. Set it to "auto".')
            self.plan = replace(plan, packing=network.path.packing, reasons=plan.reasons | {"packing": reason})
