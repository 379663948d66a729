"""A text, or a pair of texts, and its label."""

from functools import cached_property
from typing import Any

from launcher.data.chat_template import Text
from launcher.data.example import Example, TokenSequence
from launcher.data.formats.base import TYPED, Format, notes_of
from launcher.data.formats.completion import Templated
from launcher.data.labels import label_key
from launcher.data.limits import TooLong
from launcher.data.rows import Row, RowError
from launcher.errors import listing
from launcher.spec.data import Source, template_columns, template_parts
from launcher.spec.objectives import ClassificationSpec

LABEL = "label"
PAIRS = (
    *((f"{name}1", f"{name}2") for name in ("sentence", "text", "question")),
    *(("premise", "hypothesis"), ("question", "passage"), ("question", "sentence"), ("text", "text_pair")),
    *(("title", name) for name in ("text", "description", "content")),
)


def label_of(source: Source, row: Row) -> str:
    if not source.template:
        return row.text(LABEL)
    return "".join(
        fixed + (row.text(column) if column else "") for fixed, column in template_parts(source.template.completion)
    )


class Classification(Format):
    """For a head, the class's number follows the text as if it were a token. Otherwise its verbalizer does."""

    name = objective = "classification"
    columns = tuple((*texts, LABEL) for texts in (*PAIRS, ("text",), ("sentence",)))

    @classmethod
    def claims(cls, row: Row) -> bool:
        return not isinstance(row.get(LABEL), list)

    @cached_property
    def _spec(self) -> ClassificationSpec:
        assert isinstance(self.task, ClassificationSpec)
        return self.task

    @cached_property
    def _classes(self) -> dict[str, int]:
        """By label, and by name too."""
        return {
            label_key(key): index
            for keys in (self._spec.names, self._spec.labels or ())
            for index, key in enumerate(keys)
        }

    @cached_property
    def _templated(self) -> Templated | None:
        return Templated(self.prompter, self.source) if self.source.template else None

    @property
    def has_answers(self) -> bool:
        return self._spec.scorer != "head"

    @property
    def form(self) -> dict[str, Any]:
        return super().form | ({"template": self.source.template.model_dump()} if self.source.template else {})

    def form_for(self, first: Row) -> dict[str, Any]:
        return self.form | ({} if self._templated else {"columns": list(self._names(first))})

    def has_prompt(self, row: Row) -> bool:
        return (
            self._templated.has_prompt(row) if self._templated else any(row.has(group[:-1]) for group in self.columns)
        )

    def class_of(self, label: str, row: Row) -> int:
        if (index := self._classes.get(label_key(label))) is None:
            known = listing(self._spec.labels or ())
            raise RowError(
                row.origin, f'the label "{label}" is not one of {known}. Mend it, or add it to objective.labels.'
            )
        return index

    def examples(self, row: Row) -> list[Example]:
        return [self.fitted(row, self.class_of(label_of(self.source, row), row))]

    def fitted(self, row: Row, index: int) -> Example:
        most, was_cut = self.limits.max_length, False
        # Scoring tries each verbalizer, so there must be room for the longest.
        most = most and most - (self._longest_answer if self.limits.layout == "joined" else 0)
        while True:
            sequence = self.labelled(row, index)
            excess = sequence.answer_start - most if most and self.limits.overflow == "truncate" else 0
            if excess <= 0:
                notes = notes_of(row, self._spec.words[index]) if self.has_answers else {"references": []}
                return Example((sequence,), row.origin, notes, was_cut=was_cut)
            row, was_cut = self._shortened(row, excess), True

    @cached_property
    def _longest_answer(self) -> int:
        texts = (Text(":", space + word) for word in self._spec.words for space in ("", " "))
        return max(len(self.prompter.answer_ids(text)) for text in texts)

    def row_of(self, prompt: str | Row) -> Row:
        """Typed text fills the one column that was trained on."""
        if isinstance(prompt, str) and len(self._trained) > 1:
            raise RowError(TYPED, f"this model reads several texts. Give it a row with {' and '.join(self._trained)}.")
        return Row({self._trained[0]: prompt}, TYPED) if isinstance(prompt, str) else prompt

    def checked(self, prompt: str | Row) -> Row:
        """A row with as many texts as the model was trained on."""
        row = self.row_of(prompt)
        if not self._templated and len(self._names(row)) != len(self._trained):
            raise RowError(row.origin, f"this model reads {' and '.join(self._trained)}. Give it those columns.")
        return row

    def labelled(self, prompt: Row, index: int) -> TokenSequence:
        if self.has_answers:
            return self.prompter.sequence(self.text(prompt, self._spec.words[index]))
        texts = [self._templated.text(prompt).prompt] if self._templated else list(self._texts(prompt).values())
        if self.prompter.kind == "decoder":
            ids = self.prompter.prompt_ids(Text("\n".join(texts)))
        else:
            ids = self.prompter.encode_pair(*texts) if texts[1:] else self.prompter.prompt_ids(Text(texts[0]))
        return TokenSequence.of(ids, [index])

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        if self._templated:
            asked = self._templated.text(prompt).prompt
        else:
            texts = self._texts(self.row_of(prompt))
            labels = ["Text"] if len(texts) == 1 else [name.capitalize() for name in texts]
            asked = "".join(f"{label}: {text}\n" for label, text in zip(labels, texts.values(), strict=True)) + "Label:"
        listed = f"Labels: {', '.join(self._spec.words)}\n" * self._spec.list_labels
        space = " " * (self.prompter.kind == "decoder" and not asked[-1:].isspace())
        return Text(listed + asked, space + answer.strip() if answer else "")

    def sample(self) -> TokenSequence:
        return self.labelled(Row(dict.fromkeys(self._trained, "Two and two are four."), TYPED), 0)

    @property
    def _trained(self) -> list[str]:
        """The template's columns, or those of the first training row where this format has been restored from a run."""
        if self.source.template:
            return template_columns(self.source.template.prompt)
        return self.source.columns if isinstance(self.source.columns, list) else ["text"]

    def _names(self, row: Row) -> tuple[str, ...]:
        return next((group[:-1] for group in self.columns if row.has(group[:-1])), ("text",))

    def _texts(self, row: Row) -> dict[str, str]:
        *first, last = self._names(row)
        return {name: row.optional_text(name) for name in first} | {last: row.text(last)}

    def _shortened(self, row: Row, excess: int) -> Row:
        """The longest text loses its end, so that the cue and the closing tokens stay."""
        names = self._trained if self._templated else self._names(row)
        name = max(names, key=lambda name: len(row.optional_text(name)), default="")
        if not (text := row.optional_text(name)):
            raise TooLong(row.origin, "the prompt is longer than data.max_length even without its texts. Raise that.")
        tokens = max(1, len(self.prompter.encode(text)))
        kept = text[: max(len(text) // 2 if len(names) > 1 else 0, len(text) * (tokens - excess) // tokens)]
        return Row(row.cells | {str(row.name_of(name)): kept}, row.origin)
