"""Super-NaturalInstructions: a row is a whole task, and its prompts are those of Tk-Instruct."""

import random
import string
from pathlib import Path
from typing import Any

from launcher.data.chat_template import Text
from launcher.data.example import Example, Origin, TokenSequence
from launcher.data.formats.base import Format
from launcher.data.rows import Row, RowError
from launcher.spec.data import ANY_HELD_OUT, NaturalInstructionsSpec

TEST_INSTANCES = 100  # the benchmark's test set is the first of each task, which are balanced by label
_PLAIN = {"add_task_name": False, "add_task_definition": True, "num_pos_examples": 0, "num_neg_examples": 0}
TK_INSTRUCT = [
    _PLAIN | {"add_explanation": False} | changes
    for changes in (
        {},
        {"add_task_definition": False, "num_pos_examples": 2},
        {"num_pos_examples": 2},
        {"num_pos_examples": 2, "num_neg_examples": 2},
        {"num_pos_examples": 2, "add_explanation": True},
    )
]


def _field(label: str, text: str) -> str:
    line = f"{label}: {text.strip()}"
    return line if line[-1] in string.punctuation else f"{line}."


def _texts(row: Row, column: str) -> list[str]:
    cell = row.get(column)
    return [
        row.as_text(item, f'"{column}"') for item in (cell if isinstance(cell, list) else [cell]) if item is not None
    ]


class NaturalInstructions(Format):
    name = "natural_instructions"
    columns = telling = (("Definition", "Instances"),)
    limit_counts_examples = True

    @property
    def form(self) -> dict[str, Any]:
        return super().form | {"natural_instructions": self.source.natural_instructions.model_dump()}

    def examples(self, row: Row) -> list[Example | RowError]:
        options, split = self.source.natural_instructions, self.source.split
        row.require("Instances")
        instances = row.objects("Instances")[: TEST_INSTANCES if split in ("test", ANY_HELD_OUT) else None]
        most = options.max_num_instances_per_task if split == "train" else options.max_num_instances_per_eval_task
        # By random() alone, which is the one stream that Python promises to keep.
        draws = random.Random(_task_name(row))
        drawn = sorted(sorted(range(len(instances)), key=lambda _: draws.random())[:most])
        examples: list[Example | RowError] = []
        for place in drawn:
            try:
                examples.append(
                    self._example(row, Row(instances[place].cells, Origin(row.origin.file, place + 1, "instance")))
                )
            except RowError as error:
                if error.origin == row.origin:
                    raise
                examples.append(error)
        return examples

    def _example(self, task: Row, instance: Row) -> Example:
        if not (references := _texts(instance, "output")):
            raise RowError(instance.origin, '"output" is empty. Give it an answer, or remove the instance.')
        options, draws = self.source.natural_instructions, random.Random(f"{_task_name(task)} {instance.origin.row}")
        answer = references[int(draws.random() * len(references))]
        if options.tk_instruct:
            options = options.model_copy(update=TK_INSTRUCT[int(draws.random() * len(TK_INSTRUCT))])
        text, prompt = self._prompt(task, instance.text("input"), options)
        *target, end = self.prompter.answer_ids(Text(text, answer))
        kept = TokenSequence.of(prompt[: options.max_source_length], [*target[: options.max_target_length - 1], end])
        category = "_".join("".join(_texts(task, "Categories")[:1]).lower().split())
        notes = {
            "references": references,
            "id": instance.optional_text("id"),
            "task": _task_name(task),
            "category": category,
        }
        return Example((kept,), instance.origin, notes, was_cut=len(kept) <= len(prompt) + len(target))

    def has_prompt(self, row: Row) -> bool:
        return row.has(["input"])

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        """Typed text is a whole prompt. A row has an `input` beside its task's columns."""
        if isinstance(prompt, Row):
            prompt = self._prompt(prompt, prompt.text("input"), self.source.natural_instructions)[0]
        return Text(prompt, answer or "")

    def _prompt(self, task: Row, input_: str, options: NaturalInstructionsSpec) -> tuple[str, list[int]]:
        """With as many of the examples as fit."""
        start = f"{_task_name(task)}. " if options.add_task_name else ""
        if options.add_task_definition:
            task.require("Definition")
            start += _field("Definition", "".join(_texts(task, "Definition")[:1])) + "\n\n"
        end = f"Now complete the following example -\n{_field('Input', input_)}\nOutput: "
        kinds = [
            [
                _shown(kind, number, one, options)
                for number, one in enumerate(task.objects(f"{kind} Examples")[:count], 1)
            ]
            for kind, count in (("Positive", options.num_pos_examples), ("Negative", options.num_neg_examples))
        ]

        def with_examples(shown: list[str]) -> tuple[str, list[int]]:
            text = start + "".join(shown) + end
            return text, self.prompter.prompt_ids(Text(text))

        if len((whole := with_examples(kinds[0] + kinds[1]))[1]) <= options.max_source_length:
            return whole
        kept: list[str] = []
        for kind in kinds:
            for shown in kind:
                if len(with_examples([*kept, shown])[1]) > options.max_source_length:
                    break
                kept.append(shown)
        return with_examples(kept)


def _task_name(task: Row) -> str:
    return task.optional_text("Task") or Path(task.origin.file.removesuffix(".gz")).stem


def _shown(kind: str, number: int, example: Row, options: NaturalInstructionsSpec) -> str:
    lines = [
        f" {kind} Example {number} -",
        _field("Input", example.text("input")),
        _field(" Output", example.text("output")),
    ]
    if options.add_explanation and example.get("explanation") is not None:
        lines.append(_field(" Explanation", example.text("explanation")))
    return "\n".join(lines) + "\n\n"
