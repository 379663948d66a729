"""A prompt and an answer that are taken verbatim: from two columns, or from a template over any."""

import re
from functools import cached_property
from typing import Any

from launcher.data.chat_template import Text
from launcher.data.example import Example
from launcher.data.formats.base import TYPED, Format, notes_of
from launcher.data.rows import Row, RowError
from launcher.spec.data import Template, plain, template_columns, template_parts

Parts = list[tuple[str, str | None]]


class Completion(Format):
    name = "completion"
    columns = (("prompt", "completion"), ("input", "output"), ("prompt", "response"))
    telling = columns[:2]

    @classmethod
    def claims(cls, row: Row) -> bool:
        return not isinstance(row.get("prompt"), list)  # of messages

    def examples(self, row: Row) -> list[Example]:
        text = self.text(row, self.answer(row))
        return [Example((self.prompter.sequence(text),), row.origin, notes_of(row, text.answer))]

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        return Text(prompt if isinstance(prompt, str) else prompt.text(self.nearest_columns(prompt)[0]), answer or "")

    def answer(self, row: Row) -> str:
        names = self.nearest_columns(row)
        if names == self.columns[1] and row.optional_text("instruction"):
            raise RowError(row.origin, 'its "instruction" would be left out. Set the source\'s "format" to "alpaca".')
        return row.text(names[1])


class Templated(Completion):
    """A source with a `template`."""

    name = "template"

    @cached_property
    def _template(self) -> Template:
        assert self.source.template is not None
        return self.source.template

    @cached_property
    def _parts(self) -> tuple[Parts, Parts]:
        return template_parts(self._template.prompt), template_parts(self._template.completion)

    @property
    def form(self) -> dict[str, Any]:
        return super().form | {"template": self._template.model_dump()}

    def has_prompt(self, row: Row) -> bool:
        return row.has(template_columns(self._template.prompt))

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        parts = self._parts[0]
        if isinstance(prompt, str):
            columns = template_columns(self._template.prompt)
            # A typed prompt fills a template's only column, unless it is written out in the template's form already.
            pattern = "".join(re.escape(fixed) + (".*" if column else "") for fixed, column in parts)
            if len(columns) != 1 or re.fullmatch(pattern, prompt, re.DOTALL):
                return Text(prompt, answer or "")
            prompt = Row({columns[0]: prompt}, TYPED)
        return Text(self._fill(parts, prompt, required=False), answer or "")

    def answer(self, row: Row) -> str:
        return self._fill(self._parts[1], row, required=True)

    def _fill(self, parts: Parts, row: Row, *, required: bool) -> str:
        def cell(column: str) -> str:
            text = "" if not required and row.has([column]) and row.get(column) is None else row.text(column)
            return text.strip() if plain(column) in map(plain, self._template.strip) else text

        return "".join(fixed + (cell(column) if column else "") for fixed, column in parts)
