"""Formats: what a row's columns mean."""

from typing import Any

from launcher.data.formats.alpaca import Alpaca
from launcher.data.formats.base import Format
from launcher.data.formats.chat import Chat
from launcher.data.formats.classification import Classification
from launcher.data.formats.completion import Completion, Templated
from launcher.data.formats.documents import Documents
from launcher.data.formats.natural_instructions import NaturalInstructions
from launcher.data.formats.preference import Preference
from launcher.data.formats.tokens import Tokens
from launcher.data.prompter import Prompter
from launcher.data.rows import Row, RowError
from launcher.errors import InputError, listing
from launcher.spec.data import Source, template_parts
from launcher.spec.objectives import AnyObjective

# The first match wins, so a format comes before any whose columns it includes.
FORMATS: dict[str, type[Format]] = {
    format_.name: format_
    for format_ in (Tokens, NaturalInstructions, Alpaca, Completion, Preference, Chat, Classification, Documents)
}


def restore_format(form: dict[str, Any], prompter: Prompter, task: AnyObjective | None = None) -> Format:
    settings = {key: value for key, value in form.items() if key != "format"}
    source = Source.model_validate({"path": ".", **settings})
    return (Templated if form["format"] == Templated.name else FORMATS[form["format"]])(prompter, source, task=task)


def is_usable(source: Source, row: Row) -> bool:
    """Whether the row has the columns that the source's format needs."""
    if source.template:
        parts = template_parts(source.template.prompt) + template_parts(source.template.completion)
        return row.has(column for _, column in parts if column)
    return any(kind.columns_of(row) for name, kind in FORMATS.items() if source.format in ("auto", name))


def choose_format(source: Source, first: Row, objective: str | None) -> type[Format]:
    """One that serves the objective, if that is given."""
    kind = _by_columns(source, first, objective)
    if objective not in (None, kind.objective):
        raise InputError(
            f'{source.location} is in the format "{kind.name}", which is for objective.type "{kind.objective}" and '
            f'not "{objective}". Change the objective, or give the source other "columns" or a "template".'
        )
    return kind


def _by_columns(source: Source, first: Row, objective: str | None) -> type[Format]:
    if source.format not in ("auto", "completion"):
        return FORMATS[source.format]
    if source.template:
        return Classification if objective == Classification.objective else Templated
    if source.format == "completion":
        return Completion
    matches = [
        (kind, columns) for kind in FORMATS.values() if (columns := kind.columns_of(first)) and kind.claims(first)
    ]
    matches = [match for match in matches if match[0].objective == objective] or matches
    if not matches:
        known = "; ".join(
            f"{' and '.join(kind.columns[-2 if kind is Classification else 0])} ({name})"
            for name, kind in FORMATS.items()
        )
        raise RowError(
            first.origin,
            f'the columns ({listing(first.cells)}) match no format. Use {known}. The source\'s "columns" renames '
            'them, or names those of a table without a header. A "template" takes any: '
            '{"prompt": "Q: {question}\\nA:", "completion": " {answer}"}.',
        )
    (kind, columns), *others = sorted(
        matches, key=lambda match: (match[1] not in match[0].telling, match[0] is not Chat)
    )
    if rivals := [
        other.name
        for other, own in others
        if own in other.telling and other.objective == kind.objective and not set(own) & set(columns)
    ]:
        raise RowError(
            first.origin, f'the columns fit both "{kind.name}" and "{rivals[0]}". Set the source\'s "format".'
        )
    return kind
