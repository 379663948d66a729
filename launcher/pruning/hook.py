"""The hook that scores blocks, fades them, and has the engine rebuilt without them."""

import logging
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from launcher.data.batch import Batch
from launcher.engine.backend import read_whole
from launcher.engine.engine import Engine, Trainable
from launcher.engine.loop import Hook, Progress
from launcher.engine.optimizer import WEIGHT
from launcher.errors import InputError, JobError
from launcher.methods.lora_layer import lora_layers
from launcher.methods.masks import Masks, Shape
from launcher.models.families import Family
from launcher.models.mask_files import write_masks
from launcher.models.network import Network
from launcher.models.probe import probe_batch
from launcher.models.prunable import HIDDEN, Choice
from launcher.models.weights import trainable_parameters
from launcher.plan.timetable import Timetable
from launcher.pruning.baselines import by_place, draws, magnitudes
from launcher.pruning.checks import Pruning
from launcher.pruning.distillation import LayerMap, distilled
from launcher.pruning.growth import grown_ranks, lora_sizes, widened
from launcher.pruning.objective import WhilePruning
from launcher.pruning.salience import Salience, with_outliers
from launcher.pruning.search import Search
from launcher.pruning.teachers import Snapshot, Teacher
from launcher.state import State

log = logging.getLogger(__name__)

SMOOTHING = 0.85
OUTLIER_STEPS = 25  # the term reads every weight of the last projections, and changes slowly


@dataclass(frozen=True)
class Services:
    """What the hook needs of its job. Every rank must make each call."""

    rebuild: Callable[[Engine, Callable[[Trainable], Trainable]], None]
    batches: Callable[[Engine, int], list[Batch]]
    """This rank's, for the step of that number."""
    held_out_loss: Callable[[Engine], float | None]
    base: Callable[[], Family]
    keep_alive: Callable[[], object]


class Prune(Hook):
    """Its tensors have a value for each block that has not been cut out, by group."""

    name = "prune"

    def __init__(
        self,
        pruning: Pruning,
        shape: Shape,
        objective: WhilePruning,
        seed: int,
        teacher_digest: str | None,
        job: Services,
    ) -> None:
        self._pruning, self._shape, self._objective, self._seed, self._job = pruning, shape, objective, seed, job
        self._spec, self._parts, self._timetable = pruning.spec, pruning.parts, pruning.timetable
        self._alive = {group: torch.ones(count, dtype=torch.bool) for group, count in self._parts.counts.items()}
        self._smoothed: dict[str, Tensor] = {}
        self._outliers: dict[str, Tensor] = {}
        self._snapshot, self._first_lora_size = Snapshot(), 0
        self._step = -1  # the last whose pruning is done
        self._adapted: list[str] = []
        self._masks: Masks | None = None
        self._salience: Salience | None = None
        self._other: Teacher | None = None
        self._teacher_digest = teacher_digest
        self._gradient_scale = 1.0

    @property
    def _shares_weights(self) -> bool:
        """The teacher needs the frozen weights whole, so blocks stay masked, and are cut out when it is done."""
        return bool(self._spec.distils) and not self._pruning.teacher and self._step < self._timetable.distill_until

    def equip(self, network: Network) -> None:
        self._masks = self._salience = None
        adapted = lora_layers(network.model).keys()
        self._adapted = [one.group for one in self._parts.sublayers if adapted & {*one.readers, one.writer}]
        if self._step < self._timetable.stop or self._shares_weights:
            hidden = "hidden" in self._spec.blocks or not self._alive[HIDDEN].all()
            self._masks = Masks(network.family, self._parts, hidden=hidden)
            if self._spec.criterion == "salience" and self._step < self._timetable.stop:
                self._salience = Salience(network, self._parts, self._masks)
        if self._spec.distils == "layers" and self._timetable.distillation_weight(self._step + 1):
            network.helper = LayerMap(self._parts.counts[HIDDEN], self._seed)
        self._set_masks(network)

    def before_training(self, progress: Progress, engine: Engine) -> None:
        if self._spec.criterion != "salience" and not self._smoothed:
            parts, is_random = self._parts, self._spec.criterion == "random"
            self._smoothed = by_place(
                draws(parts, self._seed) if is_random else magnitudes(self._job.base(), parts), parts
            )
        if self._step < 0:
            self._prune_first(engine)
        self._ready_next_step(progress, engine)

    def after_step(self, progress: Progress, engine: Engine) -> None:
        step, timetable = progress.step, self._timetable
        self._step = step
        self._score(engine, 1 - SMOOTHING if self._smoothed else 1)
        if self._shares_weights and (step == timetable.start or (step > timetable.start and step in timetable.events)):
            self._offer_as_teacher(engine)
        if (sparsity := timetable.fading_towards(step)) and (self._smoothed or step in timetable.events):
            self._fade(sparsity, 1 if step in timetable.events else 2 / timetable.decay_steps)
        borders = (timetable.start, timetable.distill_until) if self._spec.distils else ()
        if step in timetable.events:
            self._alive = {group: mask > 0 for group, mask in self._shape.masks.items()}
        if step in timetable.events or step in borders:
            self._rebuild(engine)
        progress.metrics["prune/sparsity"] = self._parts.sparsity(self._counts)
        self._ready_next_step(progress, engine)

    @property
    def _counts(self) -> dict[str, int]:
        return {group: int(alive.sum()) for group, alive in self._alive.items()}

    def _prune_first(self, engine: Engine) -> None:
        if self._shares_weights and self._timetable.start == 0:
            self._offer_as_teacher(engine)
        if self._spec.masks:
            self._keep(self._pruning.first_kept)
            self._set_masks(engine.network)
        if 0 in self._timetable.events:
            for number in range(1, self._spec.initial_steps + 1) if self._salience else ():
                self._score_without_learning(engine, number)
            self._keep(self._chosen(self._timetable.sparsities[0]))
        self._step = 0
        if self._shape.masks or self._timetable.distillation_weight(1):
            self._rebuild(engine)

    def _score_without_learning(self, engine: Engine, step: int) -> None:
        while True:
            self._job.keep_alive()
            self._ready_scoring(engine, wants_outliers=not self._outliers)
            update = engine.update(self._objective, self._job.batches(engine, step), lr=0)
            self._score(engine, 1 / step)
            if update.applied or not engine.guard.back_off():
                return

    def _keep(self, kept: Choice) -> None:
        self._alive = {g: torch.zeros_like(alive).index_fill_(0, kept[g], True) for g, alive in self._alive.items()}
        self._shape.masks = {group: alive.float() for group, alive in self._alive.items()}

    def _ready_next_step(self, progress: Progress, engine: Engine) -> None:
        network, objective, step = engine.network, self._objective, progress.step + 1
        progress.is_provisional = progress.step < self._timetable.stop or self._shares_weights
        self._set_masks(network)
        self._ready_scoring(engine, wants_outliers=not self._outliers or step % OUTLIER_STEPS == 0)
        objective.weight, objective.distil = self._timetable.distillation_weight(step), None
        if step > self._timetable.distill_until:
            self._other = None
        elif self._pruning.teacher and not self._other:  # from the first step, so that what is wrong with it shows then
            with engine.ranks.together():
                sample = probe_batch(engine.filler.sequences[0], network.family)
                self._other = self._pruning.teacher.open(network, sample)
        if objective.weight:
            teacher = self._other or self._own_teacher(network)
            objective.distil = partial(distilled, teacher=teacher, alive=self._alive, draw=(self._seed, step))
            network.path.kernels = replace(network.path.kernels, every_slot=True)

    def _ready_scoring(self, engine: Engine, *, wants_outliers: bool) -> None:
        self._objective.salience = self._salience
        self._gradient_scale = engine.ranks.count * engine.guard.loss_scale
        if self._salience:
            self._salience.wants_outliers = wants_outliers and bool(self._spec.outlier_weight)
            engine.network.path.kernels = replace(engine.network.path.kernels, every_slot=True)

    def _own_teacher(self, network: Network) -> Teacher:
        assert self._masks
        return partial(self._snapshot.standing_in, network, self._masks, self._shape.masks)

    def _offer_as_teacher(self, engine: Engine) -> None:
        """The first offer is taken, and a later one if its held-out loss is lower."""
        loss, snapshot = self._job.held_out_loss(engine), self._snapshot
        if not snapshot.weights or (loss is not None and loss < (snapshot.loss or math.inf)):
            weights = {name: read_whole(p).clone() for name, p in trainable_parameters(engine.network.model).items()}
            self._snapshot = Snapshot(weights, dict(self._shape.masks), loss)

    def _set_masks(self, network: Network) -> None:
        if self._masks:
            self._masks.set(self._shape.masks, network.device)

    def _score(self, engine: Engine, share: float) -> None:
        if not self._salience:
            return
        salience, outliers = self._salience.take(engine.ranks, self._gradient_scale)
        if not all(own.isfinite().all() for own in (*salience.values(), *(outliers or {}).values())):
            return
        self._outliers = outliers or self._outliers
        for group, own in salience.items():
            own = with_outliers(own, self._outliers.get(group), self._spec.outlier_weight)
            self._smoothed[group] = self._smoothed.get(group, own).lerp(own, share)

    def _chosen(self, sparsity: float) -> Choice:
        if not self._smoothed:
            raise JobError("No step before pruning had a finite gradient to score by. Raise prune.start, or use bf16.")
        scores = {group: self._smoothed[group].masked_fill(~alive, -torch.inf) for group, alive in self._alive.items()}
        return Search(self._parts, self._spec, self._adapted).choose(scores, sparsity)

    def _fade(self, sparsity: float, rate: float) -> None:
        masks, kept = self._shape.masks, self._chosen(sparsity)
        self._shape.masks = {
            group: (masks.get(group, alive.float()) - rate)
            .index_add(0, kept[group], torch.full((len(kept[group]),), 2.0 * rate))
            .clamp(0, 1)
            for group, alive in self._alive.items()
        }

    def _rebuild(self, engine: Engine) -> None:
        self._objective.salience = self._objective.distil = None
        self._job.rebuild(engine, self._reshape)
        log.info(
            "After step %d, %.1f%% of the layers' parameters are pruned.",
            self._step,
            100 * self._parts.sparsity(self._counts),
        )

    def _reshape(self, trainable: Trainable) -> Trainable:
        """Settle the next shape, and bring the weights and the optimizer's state into it."""
        shape, later = self._shape, [event for event in self._timetable.events if event]
        self._first_lora_size = self._first_lora_size or sum(lora_sizes(trainable).values())
        if self._step == 0:  # scoring has left moments that belong to no step
            trainable = {name: {WEIGHT: own[WEIGHT]} for name, own in trainable.items()}
        if not self._shares_weights:
            kept = self._cut_out()
            trainable = {n: {k: self._parts.cut(n, t, kept) for k, t in own.items()} for n, own in trainable.items()}
        share = (later.index(self._step) + 1) / len(later) if self._step in later else 0
        budget = self._first_lora_size * (1 + (self._spec.rank_growth - 1) * share)
        grows = share and self._spec.rank_growth > 1
        shape.ranks = ranks = grown_ranks(trainable, budget if grows else 0, self._spec.max_rank)
        self._snapshot.weights = {name: widened(name, own, ranks) for name, own in self._snapshot.weights.items()}
        seed = f"{self._seed} {self._step}"
        return {
            name: {key: widened(name, tensor, ranks, seed if key == WEIGHT else None) for key, tensor in own.items()}
            for name, own in trainable.items()
        }

    def _cut_out(self) -> Choice:
        """Drop the removed blocks from all that is kept by block. Returns the others' places."""
        shape, kept = self._shape, {group: alive.nonzero()[:, 0] for group, alive in self._alive.items()}
        shape.kept = {group: shape.kept[group][own] if shape.kept else own for group, own in kept.items()}
        fading = shape.masks if self._step < self._timetable.stop else {}
        shape.masks, self._alive, self._smoothed, self._outliers = (
            {group: own[kept[group]] for group, own in values.items()}
            for values in (fading, self._alive, self._smoothed, self._outliers)
        )
        self._snapshot = Snapshot()
        return kept

    def write_masks(self, path: Path) -> None:
        write_masks(path, self._parts, self._shape.kept)

    def report(self) -> dict[str, Any]:
        counts = self._counts

        def sizes(group: str, each: int = 1) -> dict[str, int]:
            return {"kept": counts[group] * each, "total": self._parts.counts[group] * each}

        layers: dict[str, dict[str, Any]] = {}
        for one in self._parts.sublayers:
            name = one.group.rpartition(".")[0]
            own = sizes(one.group, 1 if one.kind == "ffn" else self._parts.queries_per_key)
            layers.setdefault(name, {"name": name})[one.kind] = own
        summary = {"sparsity": self._parts.sparsity(counts), "shape": self._spec.shape, "hidden": sizes(HIDDEN)}
        return summary | {"layers": list(layers.values()), "lora_ranks": self._shape.ranks}

    def state(self) -> State:
        snapshot = self._snapshot
        held = {"alive": self._alive, "smoothed": self._smoothed, "outliers": self._outliers}
        held |= {"teacher": snapshot.weights, "teacher masks": snapshot.masks}
        values = {"step": self._step, "timetable": asdict(self._timetable), "first_lora_size": self._first_lora_size}
        values |= {"teacher_loss": snapshot.loss, "teacher_digest": self._teacher_digest}
        return State(values, {f"{kind}:{name}": one for kind, own in held.items() for name, one in own.items()})

    def restore(self, state: State) -> None:
        values = state.values
        # The first timetable stands, also where the run has been made longer.
        self._step, self._timetable = values["step"], Timetable(**values["timetable"])
        if values["teacher_digest"] != self._teacher_digest and self._step < self._timetable.distill_until:
            raise InputError("prune.teacher has changed since the run began. Put it back, or add --restart.")
        self._alive, self._smoothed, self._outliers = (
            {group: own[group] for group in self._parts.counts if group in own}
            for own in map(state.under, ("alive:", "smoothed:", "outliers:"))
        )
        self._snapshot = Snapshot(state.under("teacher:"), state.under("teacher masks:"), values["teacher_loss"])
        self._first_lora_size = values["first_lora_size"]
