"""Formats: what a row's columns mean."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from launcher.data.example import UNSUPERVISED, Example, Origin, TokenSequence
from launcher.data.prompter import ChatError, Prompter, Text
from launcher.data.rows import Row, RowError
from launcher.errors import listing
from launcher.spec.data import Source, Template, template_parts

TYPED = Origin("the prompt", 1)


class Format(ABC):
    name: ClassVar[str]
    columns: ClassVar[tuple[tuple[str, ...], ...]] = ()
    """A row with all the columns of one of these groups is in this format."""

    def __init__(self, prompter: Prompter) -> None:
        self.prompter = prompter

    @property
    def chat(self) -> bool:
        return False

    @property
    def form(self) -> dict[str, Any]:
        """What `restore_format` needs to write prompts as this format does."""
        return {"format": self.name}

    @abstractmethod
    def examples(self, rows: list[Row]) -> list[Example]: ...

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        """A typed prompt, or a row's, in the form that was trained."""
        return Text(prompt if isinstance(prompt, str) else prompt.text("prompt"), answer or "")


class TextFormat(Format):
    """Rows that hold a prompt and an answer."""

    @abstractmethod
    def answer(self, row: Row) -> str: ...

    def examples(self, rows: list[Row]) -> list[Example]:
        texts = [self.text(row, self.answer(row)) for row in rows]
        pairs = zip(rows, self.prompter.prompt_ids(texts), self.prompter.answer_ids(texts), strict=True)
        return [Example((TokenSequence.of(prompt, answer),), row.origin) for row, prompt, answer in pairs]


class Completion(TextFormat):
    name = "completion"
    columns = (("prompt", "completion"), ("input", "output"))

    def _names(self, row: Row) -> tuple[str, ...]:
        return max(self.columns, key=lambda names: sum(row.has([name]) for name in names))

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        return super().text(prompt if isinstance(prompt, str) else prompt.text(self._names(prompt)[0]), answer)

    def answer(self, row: Row) -> str:
        if row.optional_text("instruction") and self._names(row) == self.columns[1]:
            raise RowError(row.origin, 'its "instruction" would be left out. Set the source\'s "format" to "alpaca".')
        return row.text(self._names(row)[1])


class Alpaca(TextFormat):
    name = "alpaca"
    columns = (("instruction", "output"),)
    # Stanford Alpaca's two prompts, for tokenizers without a chat template.
    WITH_INPUT = (
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Input:\n{input}\n\n### Response:\n"
    )
    WITHOUT_INPUT = (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request.\n\n"
        "### Instruction:\n{instruction}\n\n### Response:\n"
    )

    @property
    def chat(self) -> bool:
        return self.prompter.has_chat_template

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        row = Row({"instruction": prompt}, TYPED) if isinstance(prompt, str) else prompt
        instruction, context, system = row.text("instruction"), row.optional_text("input"), row.optional_text("system")
        if row.get("history"):
            raise RowError(row.origin, 'it has a "history", and only single turns can be trained. Remove the row.')
        if not self.chat:
            plain = (self.WITH_INPUT if context else self.WITHOUT_INPUT).format(instruction=instruction, input=context)
            return Text(f"{system}\n\n{plain}" if system else plain, answer or "")
        messages = [{"role": "system", "content": system}] if system else []
        messages.append({"role": "user", "content": f"{instruction}\n\n{context}" if context else instruction})
        try:
            return self.prompter.chat(messages, answer)
        except ChatError as error:
            raise RowError(row.origin, f"{error}. Mend the row, or set model.chat_template.") from None

    def answer(self, row: Row) -> str:
        return row.text("output")


class Templated(TextFormat):
    """A source with a `template`."""

    name = "template"

    def __init__(self, prompter: Prompter, template: Template) -> None:
        super().__init__(prompter)
        self.template = template
        self.prompt_parts = template_parts(template.prompt)
        self.answer_parts = template_parts(template.completion)

    @property
    def form(self) -> dict[str, Any]:
        return super().form | {"template": self.template.model_dump()}

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        if isinstance(prompt, str):
            columns = {column for _, column in self.prompt_parts if column}
            # A typed prompt fills a template's only column, unless it is written out in the template's form already.
            pattern = "".join(re.escape(fixed) + (".*" if column else "") for fixed, column in self.prompt_parts)
            if len(columns) != 1 or re.fullmatch(pattern, prompt, re.DOTALL):
                return super().text(prompt, answer)
            prompt = Row({columns.pop(): prompt}, TYPED)
        return super().text(self._fill(self.prompt_parts, prompt, required=False), answer)

    def answer(self, row: Row) -> str:
        return self._fill(self.answer_parts, row, required=True)

    def _fill(self, parts: list[tuple[str, str | None]], row: Row, *, required: bool) -> str:
        def cell(column: str) -> str:
            text = "" if not required and row.has([column]) and row.get(column) is None else row.text(column)
            return text.strip() if column in self.template.strip else text

        return "".join(fixed + (cell(column) if column else "") for fixed, column in parts)


class Tokens(Format):
    """Ready-made ids. Without `labels`, every token is supervised."""

    name = "tokens"
    columns = (("input_ids",),)

    def examples(self, rows: list[Row]) -> list[Example]:
        return [Example((self._sequence(row),), row.origin) for row in rows]

    def _sequence(self, row: Row) -> TokenSequence:
        ids = self._integers(row, "input_ids")
        labels = ids if row.get("labels") is None else self._integers(row, "labels")
        real = np.ones_like(ids) if row.get("attention_mask") is None else self._integers(row, "attention_mask")
        if not len(ids) == len(labels) == len(real):
            raise RowError(row.origin, '"labels" and "attention_mask" must be as long as "input_ids".')
        ids, labels = ids[real != 0], labels[real != 0]
        if (ids < 0).any():
            raise RowError(row.origin, '"input_ids" holds a negative number.')
        if ((labels != ids) & (labels != UNSUPERVISED)).any():
            raise RowError(row.origin, f"each label must be its own token's id or {UNSUPERVISED}. Do not shift them.")
        return TokenSequence(ids, labels != UNSUPERVISED)[:]

    def _integers(self, row: Row, column: str) -> np.ndarray:
        cell = row.require(column)
        try:
            if isinstance(cell, list):
                return np.array([int(str(item)) for item in cell], dtype=np.int32)
        except (ValueError, OverflowError):
            pass
        raise RowError(row.origin, f'"{column}" must be a list of whole numbers.')


# The first match wins, so a format comes before any whose columns it includes.
FORMATS: dict[str, type[Format]] = {format_.name: format_ for format_ in (Tokens, Alpaca, Completion)}


def restore_format(form: dict[str, Any], prompter: Prompter) -> Format:
    if form.get("template"):
        return Templated(prompter, Template.model_validate(form["template"]))
    return FORMATS[form["format"]](prompter)


def choose_format(source: Source, first: Row, prompter: Prompter) -> Format:
    if source.template:
        return Templated(prompter, source.template)
    if source.format != "auto":
        return FORMATS[source.format](prompter)
    matches = [(name, group) for name, format_ in FORMATS.items() for group in format_.columns if first.has(group)]
    if not matches:
        known = "; ".join(f"{' and '.join(group)} ({name})" for name, f in FORMATS.items() for group in f.columns)
        raise RowError(
            first.origin,
            f"the columns ({listing(first.cells)}) match no format. Use {known}; or give the source a "
            '"template", such as {"prompt": "Q: {question}\\nA:", "completion": " {answer}"}.',
        )
    (name, group), *others = matches
    if rivals := [other for other, columns in others if other != name and not set(columns) & set(group)]:
        raise RowError(first.origin, f'the columns fit both "{name}" and "{rivals[0]}". Set the source\'s "format".')
    return FORMATS[name](prompter)
