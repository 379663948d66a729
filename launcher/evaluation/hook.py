"""Scoring during a job, and choosing its best step."""

import logging
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from launcher.data.cache import ExampleSet
from launcher.engine.engine import Engine
from launcher.engine.loop import Hook, Progress
from launcher.errors import Stopped
from launcher.evaluation.loss import Scores, score
from launcher.objectives.base import Objective
from launcher.spec.job import EvaluateSpec
from launcher.state import State

log = logging.getLogger(__name__)


class Evaluate(Hook):
    """Scores each set before the first step, after the last, and every so often between."""

    name = "evaluation"

    def __init__(
        self, sets: Mapping[str, ExampleSet], spec: EvaluateSpec, objective: Objective, check_stop: Callable[[], None]
    ) -> None:
        self._sets, self._spec, self._objective, self._check_stop = sets, spec, objective, check_stop
        self._watched, _, self._metric = (spec.best or "").rpartition("/")
        self._watched = self._watched or next(iter(sets), "")
        # Scores that were measured on other examples, or by another metric, cannot be compared with new ones.
        self._measure = [self._metric, sets[self._watched].digest] if spec.best else None
        self._best: dict[str, Any] | None = None
        self._earlier_best: list[int] = []
        self._interrupted = False
        self.before: Scores = {}
        self._latest: Scores = {}

    @property
    def of_result(self) -> Scores:
        return self._best["scores"] if self._best else self._latest

    def before_training(self, progress: Progress, engine: Engine) -> None:
        progress.best_step = self._best["step"] if self._best else None
        progress.kept_steps = self._earlier_best
        if progress.step == 0 or progress.finished or self._interrupted:
            self._evaluate(progress, engine)

    def after_step(self, progress: Progress, engine: Engine) -> None:
        if progress.finished or (self._spec.every_steps and progress.step % self._spec.every_steps == 0):
            self._evaluate(progress, engine)

    def _evaluate(self, progress: Progress, engine: Engine) -> None:
        self._interrupted, scores = True, {}
        filler = engine.filler if engine.stage == 3 else None
        # The request to stop still stands afterwards, so the step is saved, and a resumed job scores it.
        with suppress(Stopped), engine.network.evaluating():
            for name, examples in self._sets.items():
                arguments = (self._objective, engine.forward, engine.cutter, engine.ranks, filler, self._check_stop)
                scores[name] = score(examples, *arguments)
                log.info("Loss on %s after %d steps: %.4f", name, progress.step, scores[name]["loss"])
            self._interrupted = False
        if self._interrupted:
            return
        if progress.step == 0:
            self.before = scores
            return
        self._latest = scores
        progress.metrics |= {f"eval/{name}/{key}": value for name in scores for key, value in scores[name].items()}
        if self._measure and scores[self._watched][self._metric] < (self._best["value"] if self._best else math.inf):
            value = scores[self._watched][self._metric]
            self._best = {"step": progress.step, "value": value, "scores": scores, "measure": self._measure}
            progress.best_step = progress.step

    def state(self) -> State:
        values = {"best": self._best, "earlier_best": self._earlier_best, "interrupted": self._interrupted}
        return State({"before": self.before, **values})

    def restore(self, state: State) -> None:
        self.before, self._interrupted = state.values["before"], state.values["interrupted"]
        self._best, self._earlier_best = state.values["best"], state.values["earlier_best"]
        if self._best and self._best["measure"] != self._measure:
            self._earlier_best.append(step := self._best["step"])
            self._best = None
            log.warning("The evaluation has changed, so step %d is no longer the best. Its checkpoint is kept.", step)
