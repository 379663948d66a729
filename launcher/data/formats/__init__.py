"""Formats: what a row's columns mean."""

from typing import Any, TypeVar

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
from launcher.spec import plugins
from launcher.spec.data import Source, template_columns
from launcher.spec.objectives import AnyObjective
from launcher.spec.section import unknown

# The first match wins, so a format comes before any whose columns it includes.
FORMATS: dict[str, type[Format]] = {
    format_.name: format_
    for format_ in (Tokens, NaturalInstructions, Alpaca, Completion, Preference, Chat, Classification, Documents)
}
OwnFormat = TypeVar("OwnFormat", bound=type[Format])


class SeveralFormats(RowError):
    pass


def register_format(format_: OwnFormat) -> OwnFormat:
    """Decorates a `Format`. Only a source that names it takes it, so it never changes how other data is read."""
    if not (isinstance(format_, type) and issubclass(format_, Format) and hasattr(format_, "name") and format_.columns):
        raise InputError(
            f"{format_!r} cannot be registered. Derive it from launcher.Format, and give it a `name` and `columns`."
        )
    plugins.add("format", format_.name, format_, ["auto", Templated.name, *FORMATS])
    return format_


def format_named(name: str) -> type[Format]:
    if built_in := (FORMATS | {Templated.name: Templated}).get(name):
        return built_in
    if name not in plugins.registered("format"):
        raise InputError(f"{unknown('format', name, list(FORMATS))}.")
    kind: type[Format] = plugins.registered("format")[name].code
    return kind


def restore_format(form: dict[str, Any], prompter: Prompter, task: AnyObjective | None = None) -> Format:
    settings = {key: value for key, value in form.items() if key != "format"}
    source = Source.model_validate({"path": ".", **settings})
    return format_named(form["format"])(prompter, source, task=task)


def is_usable(source: Source, row: Row) -> bool:
    """Whether the row has the columns that the source's format needs."""
    if source.template:
        return row.has(template_columns(source.template.prompt) + template_columns(source.template.completion))
    kinds = FORMATS.values() if source.format == "auto" else [format_named(source.format)]
    return any(kind.columns_of(row) for kind in kinds)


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
        return format_named(source.format)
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
        raise SeveralFormats(
            first.origin, f'the columns fit both "{kind.name}" and "{rivals[0]}". Set the source\'s "format".'
        )
    return kind
