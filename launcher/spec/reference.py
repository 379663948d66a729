"""`docs/spec.md`, written from the models."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_args

from pydantic.fields import FieldInfo

from launcher.spec.job import JobSpec
from launcher.spec.section import Section, choices

INTRODUCTION = """# The spec

A job is one JSON or YAML file. `model.name`, `data.train` and `output_dir` are required, and an unknown key is an
error. Relative paths start at the working directory. `--set field=value` overrides a field on any command: the value
is JSON or plain text, and a list's item is named by its number, as in `--set data.train.0.limit=100`.
In YAML, `no`, `007` and `12:00:00` are text where the field takes text.
`zerolora schema` prints the JSON schema.

`make generated` writes this page.
"""


def _sections(annotation: Any) -> list[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [annotation]
    return [section for part in get_args(annotation) for section in _sections(part)]


def _row(name: str, field: FieldInfo) -> str:
    default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
    options = [f"`{choice}`" for choice in choices(field.annotation)]
    takes = f" Takes {', '.join(options)}." if len(options) > 1 else ""
    return f"| `{name}` | {default} | {field.description}{takes} |"


def _tables(title: str, section: type[Section], seen: set[type[Section]]) -> Iterator[str]:
    seen.add(section)
    # A field that variants inherit is listed with the first of them.
    listed = {(name, field.description) for other in seen - {section} for name, field in other.model_fields.items()}
    own = {name: field for name, field in section.model_fields.items() if field.description}
    fields = sorted(own.items(), key=lambda item: item[0] != "type")
    rows = [
        _row(n, f)
        for n, f in fields
        if not (str(f.description).startswith("For every") and (n, f.description) in listed)
    ]
    yield "\n".join([f"## {title}", "", "| Field | Default | Meaning |", "|---|---|---|", *rows, ""])
    for name, field in section.model_fields.items():
        variants = _sections(field.annotation)
        for inner in (variant for variant in variants if variant not in seen):
            path = name if section is JobSpec else f"{title}.{name}"
            kind = f" ({inner.model_fields['type'].default})" if len(variants) > 1 else ""
            yield from _tables(path + kind, inner, seen)


def spec_reference() -> str:
    return "\n".join([INTRODUCTION, *_tables("Top level", JobSpec, set())])


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(spec_reference(), encoding="utf-8")
