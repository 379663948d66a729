"""Scores of generated answers against their references."""

import logging
import re
import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal, InvalidOperation
from functools import cache, cached_property, partial
from itertools import zip_longest
from statistics import fmean
from types import SimpleNamespace
from typing import Any, get_args

import regex

from launcher.errors import InputError
from launcher.reports.metrics import is_overall
from launcher.spec import plugins
from launcher.spec.evaluate import EvaluateSpec, Metric, spelt_like

log = logging.getLogger(__name__)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNICODE_WORD = regex.compile(rf"[{_UNSPACED}]|[\w--{_UNSPACED}_]+", regex.V1)
FOREIGN_SHARE = 0.2  # of the references' letters


@dataclass(frozen=True)
class Answer:
    prediction: str
    references: Sequence[str]


class Judge:
    """Scores the answers of one set. Where a metric is per answer, the best reference counts."""

    def __init__(self, spec: EvaluateSpec, references: Sequence[str]) -> None:
        self._spec = spec
        letters = "".join(regex.findall(r"\p{L}+", "".join(references)))
        foreign, unspaced = (len(regex.findall(kind, letters)) for kind in (r"\P{Latin}", f"[{_UNSPACED}]"))
        self._is_foreign, self._is_unspaced = (count > FOREIGN_SHARE * len(letters) for count in (foreign, unspaced))

    def each(self, answer: Answer) -> dict[str, float]:
        return {name: self._best(name, answer) for name in self._spec.answer_metrics if name not in PER_SET}

    def _best(self, name: str, answer: Answer) -> float:
        if name in PER_ANSWER:
            score, best = partial(PER_ANSWER[name], self), max
        else:
            own = plugins.registered("metric")[name]
            score, best = own.code, min if own.settings["lower_is_better"] else max
        return best(float(score(answer.prediction, reference)) for reference in answer.references)

    def over(self, answers: Sequence[Answer], scores: Sequence[dict[str, float]]) -> dict[str, float]:
        """`scores` are what `each` gave for the answers."""
        return {
            name: PER_SET[name](self, answers) if name in PER_SET else fmean(one[name] for one in scores)
            for name in self._spec.answer_metrics
        }

    def exact_match(self, prediction: str, reference: str) -> float:
        first, second = (text.lower().translate(_NO_PUNCTUATION).split() for text in (prediction, reference))
        return first == second

    def rouge(self, kind: str, prediction: str, reference: str) -> float:
        return float(self._rouge[kind].score(reference, prediction)[kind].fmeasure)

    def final_answer(self, prediction: str, reference: str) -> float:
        """A reference that the pattern does not match is the final answer itself, and a prediction may be, too."""
        found, wanted = self._picked(prediction), self._picked(reference)
        if wanted is None:
            found, wanted = prediction if found is None else found, reference
        return found is not None and _value(found) == _value(wanted)

    def bleu(self, answers: Sequence[Answer]) -> float:
        from sacrebleu.metrics import BLEU

        streams = list(zip_longest(*(answer.references for answer in answers)))
        # `force` only silences a warning about text that looks tokenised.
        scorer = BLEU(tokenize="zh" if self._is_unspaced else None, force=True)
        return float(scorer.corpus_score([answer.prediction for answer in answers], streams).score)

    def _picked(self, text: str) -> str | None:
        match = re.search(self._spec.answer_pattern, text)
        return match and next((group for group in match.groups() if group is not None), match[0])

    @cached_property
    def _rouge(self) -> dict[str, Any]:
        from rouge_score import rouge_scorer

        name = self._spec.rouge_tokenizer
        if name == "auto":
            name = "unicode" if self._is_foreign else "english"
            if self._is_foreign:
                log.info("rouge-score sees only a to z and digits, so these references are cut into Unicode words.")
        tokenizer = SimpleNamespace(tokenize=cache(rouge_tokenizer(name)))
        return {kind: rouge_scorer.RougeScorer([kind], tokenizer=tokenizer) for kind in ("rouge1", "rougeL")}


def rouge_tokenizer(name: str) -> Callable[[str], list[str]]:
    if name == "english":
        from rouge_score.tokenizers import DefaultTokenizer

        return DefaultTokenizer(use_stemmer=True).tokenize
    if name == "unicode":
        return lambda text: _UNICODE_WORD.findall(text.lower())
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError):
        raise InputError(f'evaluate.rouge_tokenizer: "{name}" is not english, unicode or a model\'s name.') from None
    return lambda text: [token.lstrip("Ġ▁") for token in tokenizer.tokenize(text)]


def _value(text: str) -> Decimal | str:
    """`$1,000.0` is `1000`."""
    text = text.strip().rstrip(".")
    try:
        number = Decimal(re.sub(r",(?=\d{3}\b)", "", text.removeprefix("$")))
    except InvalidOperation:
        return " ".join(text.lower().split())
    return number if number.is_finite() else text.lower()


PER_ANSWER: dict[str, Callable[[Judge, str, str], float]] = {
    "exact_match": Judge.exact_match,
    "rouge1": lambda judge, *texts: judge.rouge("rouge1", *texts),
    "rougeL": lambda judge, *texts: judge.rouge("rougeL", *texts),
    "final_answer": Judge.final_answer,
}
PER_SET: dict[str, Callable[[Judge, Sequence[Answer]], float]] = {"bleu": Judge.bleu}
OwnMetric = Callable[[str, str], float]


def register_metric(name: str, *, lower_is_better: bool = False) -> Callable[[OwnMetric], OwnMetric]:
    """Decorates a function of a generated answer and one reference. A set's score is the mean over its answers."""
    if not isinstance(name, str):
        raise InputError('register_metric needs the name that specs will use: @register_metric("my_metric").')
    if not is_overall(name):
        raise InputError(
            f'"{name}" would read as the score of one group or segment. Name it without "_for_" or "substep_".'
        )

    def register(score: OwnMetric) -> OwnMetric:
        taken = [name] * bool(spelt_like(name, [*get_args(Metric), "gen_len"]))
        plugins.add("metric", name, score, taken, lower_is_better=lower_is_better)
        return score

    return register
