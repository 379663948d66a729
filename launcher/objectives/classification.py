"""Classification: by a head, or by verbalizers that are scored by their likelihood or generated."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from statistics import fmean

import torch
import torch.nn.functional as F
from torch import Tensor

from launcher.data.batch import Batch, pack
from launcher.data.chat_template import Text
from launcher.data.example import TokenSequence
from launcher.data.prompter import Prompter
from launcher.errors import InputError
from launcher.models.network import Forward
from launcher.objectives.sft import Sft
from launcher.spec.objectives import ClassificationSpec

CLASSES_AT_ONCE = 32  # behind a shared prompt


class Classify(Sft):
    """Training is cross-entropy in each case: on the class, or on the verbalizer's tokens."""

    spec: ClassificationSpec

    def __init__(self, spec: ClassificationSpec, prompter: Prompter) -> None:
        super().__init__(spec, prompter)
        self.generates = spec.scorer == "generation"
        # A verbalizer has a space before it, unless its prompt ends in one.
        self._answers: dict[tuple[int, ...], tuple[list[list[int]], int]] = {}
        for space in () if spec.scorer == "head" else ("", " "):
            options = [prompter.answer_ids(Text(":", space + word.strip())) for word in spec.words]
            if len({*map(tuple, options)}) < len(options):
                raise InputError(
                    "objective.verbalizers: this model's tokenizer cannot tell two of them apart. Change one."
                )
            self._answers |= {tuple(ids): (options, index) for index, ids in enumerate(options)}

    def one_pass(self, forward: Forward, batch: Batch) -> Tensor:
        if self.spec.scorer == "head":
            return forward(lambda network: network.logits(batch))
        return super().one_pass(forward, batch)

    def measure(self, forward: Forward, batch: Batch) -> dict[str, float]:
        if self.generates:
            return super().measure(forward, batch)
        right = torch.tensor([*map(self._class_of, batch.sequences)])
        merits, whole = self.log_likelihoods(forward, batch)
        outcomes = Counter(
            f"{truth} {found}" for truth, found in zip(right.tolist(), merits.argmax(1).tolist(), strict=True)
        )
        return {
            "loss": float(F.nll_loss(whole.double(), right, reduction="sum")),
            "targets": len(batch.target_labels),
            **outcomes,
        }

    def log_likelihoods(self, forward: Forward, batch: Batch) -> tuple[Tensor, Tensor]:
        """Both `[sequences, classes]`: what decides the class, and the log-probability of the whole answer.

        The end token does not decide, unless one verbalizer starts with another: an untuned model rarely expects it.
        """
        if self.spec.scorer == "head":
            return (found := self.one_pass(forward, batch).float().log_softmax(1).cpu()), found
        classes, parts = range(len(self.spec.words)), []
        size = CLASSES_AT_ONCE if self.prompter.kind == "decoder" else 1
        for group in (classes[start : start + size] for start in classes[::size]):
            options = pack(self._with_answer(sequence, index) for sequence in batch.sequences for index in group)
            each = self.one_pass(forward, options)[0].cpu()
            ends = torch.bincount(options.target_sequences).cumsum(0) - 1
            whole = torch.zeros(len(ends)).index_add(0, options.target_sequences, each)
            parts.append(torch.stack([whole - each[ends] * (not self._nested), whole]).view(2, -1, len(group)))
        merits, whole = torch.cat(parts, 2)
        return merits, whole

    def judge(self, answers: Sequence[tuple[TokenSequence, str]]) -> dict[str, float]:
        return self._by_class(
            Counter(f"{self._class_of(sequence)} {self.class_in(text)}" for sequence, text in answers)
        )

    def class_in(self, text: str) -> int:
        """That of the one verbalizer which the text holds as whole words. -1 if it has none, or several."""
        found = {match.lastindex for match in self._words.finditer(text)}
        return self._longest_first[int(found.pop() or 0) - 1] if len(found) == 1 else -1

    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        outcomes = {key: count for key, count in sums.items() if " " in key}
        return {"loss": sums["loss"] / sums["targets"]} | (self._by_class(outcomes) if outcomes else {})

    def _by_class(self, outcomes: Mapping[str, float]) -> dict[str, float]:
        """`outcomes` count pairs of the right class and the one found. As in scikit-learn, macro-F1 leaves out the
        classes that are neither."""
        wanted, found, hits = ([0.0] * (len(self.spec.names) + 1) for _ in range(3))
        for key, count in outcomes.items():
            truth, guess = map(int, key.split())
            wanted[truth] += count
            found[guess] += count
            hits[truth] += count * (truth == guess)
        own = {
            name: {
                "precision": hits[index] / max(1, found[index]),
                "recall": hits[index] / max(1, wanted[index]),
                "f1": 2 * hits[index] / (wanted[index] + found[index]),
            }
            for index, name in enumerate(self.spec.names)
            if wanted[index] + found[index]
        }
        overall = {"accuracy": sum(hits) / sum(wanted), "macro_f1": fmean(one["f1"] for one in own.values())}
        return overall | {f"{metric}_for_{name}": value for name, one in own.items() for metric, value in one.items()}

    def _class_of(self, sequence: TokenSequence) -> int:
        return int(sequence.ids[-1]) if self.spec.scorer == "head" else self._options(sequence)[1]

    def _options(self, sequence: TokenSequence) -> tuple[list[list[int]], int]:
        return self._answers[tuple(sequence.ids[sequence.answer_start :].tolist())]

    def _with_answer(self, sequence: TokenSequence, index: int) -> TokenSequence:
        return TokenSequence.of(sequence.ids[: sequence.answer_start].tolist(), self._options(sequence)[0][index])

    @cached_property
    def _nested(self) -> bool:
        bare = {ids[:-1] for ids in self._answers}
        return any(ids[:length] in bare for ids in bare for length in range(1, len(ids)))

    @cached_property
    def _longest_first(self) -> list[int]:
        return sorted(range(len(self.spec.words)), key=lambda index: -len(self.spec.words[index]))

    @cached_property
    def _words(self) -> re.Pattern[str]:
        options = "|".join(f"({re.escape(self.spec.words[index].strip())})" for index in self._longest_first)
        return re.compile(rf"(?<![a-z0-9])(?:{options})(?![a-z0-9])", re.IGNORECASE)
