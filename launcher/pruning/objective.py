"""A job's objective while it prunes: its passes are scored, and may carry distillation's terms."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from launcher.data.batch import Batch, pack
from launcher.data.cutting import Cutter
from launcher.models.network import Forward, Network
from launcher.objectives.base import Loss, Objective, Workload
from launcher.pruning.distillation import WEIGHTS
from launcher.pruning.salience import Salience


class WhilePruning(Objective):
    """The hook sets `salience`, `distil` and `weight` for each step."""

    def __init__(self, task: Objective, *, with_layers: bool) -> None:
        self.spec = task.spec
        self._task, self._terms = task, [term for term in WEIGHTS if with_layers or term != "distill_layers"]
        self.salience: Salience | None = None
        self.distil: Callable[[Network, Batch], Tensor] | None = None
        self.weight = 0.0

    def cutter(self, cutter: Cutter) -> Cutter:
        return replace(cutter, shares=False)

    def workload(self, batches: Sequence[Batch]) -> Workload:
        work = self._task.workload(batches)
        if not self.distil:
            return work
        tokens, targets = sum(len(one.inputs) for batch in batches for one in batch.sequences), work.counts["loss"]
        counts = {"task": targets} | {term: tokens if term == "distill_layers" else targets for term in self._terms}
        weights = {"task": 1 - self.weight} | {term: self.weight * WEIGHTS[term] for term in self._terms}
        return Workload(counts, work.passes, weights=weights)

    def losses(self, forward: Forward, batch: Batch) -> Iterator[Loss]:
        if self.salience or self.distil:  # a shared token would count once in sums over tokens
            batch = replace(pack(batch.sequences, shares=False), is_made_up=batch.is_made_up)
        with self.salience.observing(counted=not batch.is_made_up) if self.salience else nullcontext():
            if not (distil := self.distil):
                yield from self._task.losses(forward, batch)
                return
            totals = forward(lambda network: distil(network, batch))
            first, *others = map(Loss, ("task", *self._terms), totals)
            yield replace(first, beside=tuple(others))
