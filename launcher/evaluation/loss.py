"""The loss on held-out examples, during a job or apart from one."""

import logging
import math
from collections.abc import Mapping
from itertools import islice

from launcher.data.batch import Batch
from launcher.data.cache import ExampleSet
from launcher.data.cutting import Cutter
from launcher.engine.engine import Engine
from launcher.engine.loop import Hook, Progress
from launcher.engine.ranks import Ranks
from launcher.models.network import Forward
from launcher.objectives.base import Objective
from launcher.state import State

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, float]]
EXAMPLES_PER_RANK = 64  # cut at once: enough for common prefixes to meet


def score(
    examples: ExampleSet, objective: Objective, forward: Forward, cutter: Cutter, ranks: Ranks, filler: Batch | None
) -> dict[str, float]:
    """Each example counts once. With `filler`, all ranks make equally many passes, as sharded weights need."""
    totals = dict.fromkeys(objective.workload([]).counts, 0.0)
    counts = dict(totals)
    remaining = iter(examples)
    while chunk := list(islice(remaining, EXAMPLES_PER_RANK * ranks.count)):
        batches = cutter.micro_batches(cutter.share(chunk))
        work = objective.workload(batches)
        most_passes = int(ranks.table([work.passes]).max())
        for term, count in work.counts.items():
            counts[term] += count
        for loss in [loss for batch in batches for loss in objective.losses(forward, batch)]:
            totals[loss.term] += float(loss.total)
        for _ in range(most_passes - work.passes):
            if filler:
                next(objective.losses(forward, filler))
    sums = ranks.table([*totals.values(), *counts.values()]).sum(0).view(2, -1)
    mean = float((sums[0] / sums[1]).sum())
    return {"loss": mean, "perplexity": math.exp(mean) if mean < 700 else math.inf}


class Evaluate(Hook):
    """Scores each set before the first step, after the last, and every so often between."""

    name = "evaluation"

    def __init__(
        self, sets: Mapping[str, ExampleSet], every_steps: int | None, objective: Objective, budget: int
    ) -> None:
        self._sets, self._every_steps, self._objective, self._budget = sets, every_steps, objective, budget
        self.before: Scores = {}
        self.final: Scores = {}

    def before_training(self, progress: Progress, engine: Engine) -> None:
        if progress.step == 0:
            self.before = self._score(progress, engine)
        elif progress.finished:  # the job ended between its last checkpoint and its report
            self.final = self._score(progress, engine)

    def after_step(self, progress: Progress, engine: Engine) -> None:
        if progress.finished or (self._every_steps and progress.step % self._every_steps == 0):
            self.final = self._score(progress, engine)
            for name, scores in self.final.items():
                progress.metrics |= {f"eval/{name}/{metric}": value for metric, value in scores.items()}

    def _score(self, progress: Progress, engine: Engine) -> Scores:
        scores = {}
        filler = engine.filler if engine.stage == 3 else None
        cutter = Cutter(engine.network.path.packing, self._budget, engine.ranks.rank, engine.ranks.count)
        with engine.network.evaluating():
            for name, examples in self._sets.items():
                scores[name] = score(examples, self._objective, engine.forward, cutter, engine.ranks, filler)
                log.info("Loss on %s after %d steps: %.4f", name, progress.step, scores[name]["loss"])
        return scores

    def state(self) -> State:
        return State({"before": self.before})

    def restore(self, state: State) -> None:
        self.before = state.values["before"]
