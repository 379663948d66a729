"""Scoring sets of examples: by the objective, and by the answers that the model generates."""

import json
import logging
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, TextIO

from launcher.data.example import Example
from launcher.data.prompter import Prompter
from launcher.data.sets import ExampleSet
from launcher.errors import InputError
from launcher.evaluation.generation import Ids, generate
from launcher.evaluation.metrics import Answer, Judge, rouge_tokenizer
from launcher.evaluation.runner import Runner
from launcher.export.description import own_stop_ids
from launcher.files import drafting
from launcher.objectives.base import Task
from launcher.spec.evaluate import EvaluateSpec
from launcher.spec.objectives import AnyObjective

log = logging.getLogger(__name__)

Scores = dict[str, dict[str, float]]
EXAMPLES_PER_RANK = 256  # cut at once: enough for common prefixes to meet
DEFAULT_NEW_TOKENS, VERBALIZER_TOKENS = 256, 16
MOST_GROUPS = 1000  # a column with more values is no grouping


def check_scorable(
    spec: EvaluateSpec, objective: AnyObjective, sets: Mapping[str, ExampleSet], watched: ExampleSet | None
) -> None:
    """Before any weights are loaded."""
    for field, metric in [
        *(("metrics", name) for name in spec.metrics),
        *[("best", spec.best_metric)] * bool(spec.best),
    ]:
        if metric not in (*objective.metrics, *spec.answer_metrics):
            own = ", ".join(objective.metrics)
            raise InputError(f'evaluate.{field}: objective.type "{objective.type}" has no {metric}. It has {own}.')
    answered = [all(examples.each("has_answers")) for examples in sets.values()]
    if spec.answer_metrics and sets and not any(answered):
        raise InputError(f"evaluate.metrics: {spec.answer_metrics[0]} scores answers, and no set has any. Remove it.")
    if watched and spec.best_metric in spec.answer_metrics and not all(watched.each("has_answers")):
        raise InputError(f"evaluate.best: {spec.best_metric} scores answers, and that set has none. Use loss.")
    if spec.rouge_tokenizer != "auto":
        rouge_tokenizer(spec.rouge_tokenizer)


@dataclass(frozen=True)
class Evaluator:
    spec: EvaluateSpec
    objective: Task
    prompter: Prompter
    stop_ids: Callable[[ExampleSet], list[int]]

    def score(self, sets: Mapping[str, ExampleSet], runner: Runner, predictions: Path | None = None) -> Scores:
        """Each example counts once. Every rank must make the call, and gets the same scores."""
        scores = {name: self.by_objective(examples, runner) for name, examples in sets.items()}
        asked = {
            name: examples
            for name, examples in sets.items()
            if (self.spec.answer_metrics or self.objective.generates) and any(examples.each("has_answers"))
        }
        answers = {name: self._answers(examples, runner) for name, examples in asked.items()}

        def judged() -> Scores:
            with ExitStack() as stack:
                draft = stack.enter_context(drafting(predictions)) if predictions else None
                file = stack.enter_context(draft.open("w", encoding="utf-8", errors="replace")) if draft else None
                return {name: self._judged(name, sets[name], pairs, file) for name, pairs in answers.items()}

        for name, more in runner.ranks.on_first(judged).items() if answers else ():
            scores[name] |= more
        return scores

    def by_objective(self, examples: ExampleSet, runner: Runner) -> dict[str, float]:
        sums: Counter[str] = Counter()
        remaining, started, cutter = iter(examples), time.monotonic(), self.objective.cutter(runner.cutter)
        with runner.passes(partial(self.objective.one_pass, runner.forward)) as forward:
            while chunk := list(islice(remaining, EXAMPLES_PER_RANK * runner.ranks.count)):
                for batch in cutter.micro_batches(cutter.share(chunk)):
                    sums.update(self.objective.measure(forward, batch))
        totals: Counter[str] = Counter()
        for share in runner.ranks.gather(sums):
            totals.update(share)
        log.info("Read %d examples in %.2f s.", len(examples), time.monotonic() - started)
        return self.objective.scores(totals)

    def _answers(self, examples: ExampleSet, runner: Runner) -> list[tuple[Example, Ids]]:
        """For each conversation's last answer."""
        asked = [example for example in examples if example.notes.get("references") != []]
        answers = (example.sequences[0].last_answer for example in asked)
        usual = VERBALIZER_TOKENS if self.objective.generates else DEFAULT_NEW_TOKENS
        most = self.spec.max_new_tokens or max([usual, *(one.stop - one.start for one in answers)])
        stop_ids = [*self.stop_ids(examples), *own_stop_ids(runner.network.model)]
        started = time.monotonic()
        found = generate(runner, [*map(_prompt, asked)], stop_ids, most) if asked else []
        log.info("Generated %d answers in %.2f s.", len(found), time.monotonic() - started)
        return list(zip(asked, found, strict=True))

    def _judged(
        self, name: str, examples: ExampleSet, pairs: Sequence[tuple[Example, Ids]], file: TextIO | None
    ) -> dict[str, float]:
        if not pairs:
            return {}
        generated = [self.prompter.decode(ids, after=_prompt(example)) for example, ids in pairs]
        spoken = self.prompter.template.spoken if any(examples.each("chat")) else str
        answers = [
            Answer(spoken(text), [*map(spoken, self._references(example))])
            for text, (example, _) in zip(generated, pairs, strict=True)
        ]
        judge = Judge(self.spec, [answer.references[0] for answer in answers])
        each = [judge.each(answer) for answer in answers]
        scores = judge.over(answers, each) | {"gen_len": fmean(len(ids) for _, ids in pairs)}
        scores |= self.objective.judge(
            [(one.sequences[0], text) for (one, _), text in zip(pairs, generated, strict=True)]
        )
        for kind in ("task", "category") if self.spec.answer_metrics else ():
            groups: dict[str, list[int]] = {}
            for place, (example, _) in enumerate(pairs):
                if group := example.notes.get(kind):
                    groups.setdefault(group, []).append(place)
            for group, places in groups.items() if len(groups) <= MOST_GROUPS else ():
                own = judge.over([answers[place] for place in places], [each[place] for place in places])
                taken = f"{next(iter(own))}_for_{group}" in scores  # by a task of the same name
                scores |= {f"{metric}_for_{f'{kind}_' * taken}{group}": value for metric, value in own.items()}
        for (example, _), text, answer, own in zip(pairs, generated, answers, each, strict=True) if file else ():
            line: dict[str, Any] = {"set": name, "file": example.origin.file, example.origin.unit: example.origin.row}
            line |= {key: example.notes[key] for key in ("id", "task", "category") if key in example.notes}
            line |= {"prompt": self.prompter.decode(_prompt(example), after=[]), **vars(answer), **own}
            line |= {"generated": text} if text.strip() != answer.prediction.strip() else {}
            print(json.dumps(line, ensure_ascii=False), file=file)
        return scores

    def _references(self, example: Example) -> list[str]:
        if references := example.notes.get("references"):
            return list(references)
        sequence = example.sequences[0]
        ids = sequence.ids[sequence.last_answer].tolist()
        is_closed = ids[-1] in self.prompter.tokenizer.all_special_ids
        return [self.prompter.decode(ids[: len(ids) - is_closed], after=_prompt(example))]


def _prompt(example: Example) -> Ids:
    sequence = example.sequences[0]
    return list(example.notes.get("prompt_ids") or sequence.ids[: sequence.last_answer.start].tolist())
