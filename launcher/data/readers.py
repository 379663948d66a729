"""Containers: each reader turns a source into rows."""

import codecs
import json
from collections.abc import Callable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

from launcher.data.example import Origin
from launcher.data.rows import Number, Row, RowError
from launcher.errors import InputError
from launcher.files import file_digest
from launcher.spec.data import Source
from launcher.spec.settings import JSON_RULES

Reader = Callable[[TextIO, str], Iterator[Row]]
MOST_LINE_CHARACTERS = 1 << 26
# pandas writes a missing cell as NaN.
_JSON = json.JSONDecoder(
    parse_int=Number, parse_float=Number, parse_constant=lambda name: None if name == "NaN" else Number(name)
)


def _row(value: Any, origin: Origin) -> Row:
    if not isinstance(value, dict):
        raise RowError(
            origin, 'a row must be an object with named columns, such as {"prompt": ..., "completion": ...}.'
        )
    return Row(value, origin)


def _decode(text: str, path: str, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        origin = Origin(path, first_line + error.lineno - 1, "line")
        raise RowError(
            origin, f"not valid JSON at column {error.colno} ({error.msg}). {JSON_RULES}, nor text around it."
        ) from None
    except RecursionError:
        raise RowError(Origin(path, first_line, "line"), "the values are nested too deeply.") from None


def read_json_rows(file: TextIO, path: str) -> Iterator[Row]:
    """One array of objects, or one object on each line. The content decides, not the file's name."""
    numbered = enumerate(iter(lambda: file.readline(MOST_LINE_CHARACTERS), ""), 1)
    lines = ((number, line) for number, line in numbered if line.strip())
    if not (first := next(lines, None)):
        return
    if first[1].lstrip().startswith("[") or first[1].strip() == "{":
        whole = _decode(first[1] + file.read(), path, first[0])
        for number, value in enumerate(whole if isinstance(whole, list) else [whole], 1):
            yield _row(value, Origin(path, number))
        return
    for number, line in chain([first], lines):
        origin = Origin(path, number, "line")
        if len(line) == MOST_LINE_CHARACTERS:
            raise RowError(origin, f"the line is longer than {MOST_LINE_CHARACTERS:,} characters. Split the row.")
        yield _row(_decode(line.rstrip(), path, number), origin)


READERS: dict[str, Reader] = {
    ".json": read_json_rows,
    ".jsonl": read_json_rows,
    ".ndjson": read_json_rows,
}


def _file_rows(source: Source, reader: Reader | None = None) -> Iterator[Row]:
    path = Path(source.location)
    # A byte order mark is optional, and never part of the text.
    encoding = "utf-8-sig" if codecs.lookup(source.encoding).name == "utf-8" else source.encoding
    if not (reader := reader or READERS.get(path.suffix.lower())):
        raise InputError(f"{path}: a source must be a file that ends in {', '.join(READERS)}.")
    try:
        with path.open(encoding=encoding) as file:
            yield from reader(file, str(path))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None
    except UnicodeError as error:
        raise InputError(
            f"{path} is not {source.encoding} text ({getattr(error, 'reason', error)}). Save it as UTF-8, or set the "
            'source\'s "encoding", such as "cp1252" or "utf-16".'
        ) from None


def _hub_dataset(source: Source) -> Any:
    import datasets

    try:
        return datasets.load_dataset(source.hub, split=source.split)
    except (OSError, ValueError) as error:
        raise InputError(f'The hub data set "{source.hub}" cannot be loaded: {error}') from None


def source_digest(source: Source) -> str:
    """Changes whenever the source's content does."""
    if source.hub:
        return str(_hub_dataset(source)._fingerprint)
    path = Path(source.location)
    try:
        return file_digest(path)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}.") from None


def read_rows(source: Source) -> Iterator[Row]:
    """The rows that the source's `where` and `limit` keep, less those whose cells are all empty."""
    if source.hub:
        rows = (Row(cells, Origin(source.hub, number)) for number, cells in enumerate(_hub_dataset(source), 1))
    else:
        rows = (row for row in _file_rows(source))
    filled = (row for row in rows if any(cell not in (None, "") for cell in row.cells.values()))
    kept = (row for row in filled if all(row.matches(column, value) for column, value in source.where.items()))
    return islice(kept, source.limit)


def read_prompts(path: Path) -> list[str] | list[Row]:
    """The lines of a text file, or the rows of any other."""

    def lines(file: TextIO, name: str) -> Iterator[Row]:
        return (Row({"line": line.rstrip("\n")}, Origin(name, number)) for number, line in enumerate(file, 1))

    source = Source(path=str(path))
    if path.suffix.lower() == ".txt":
        return [text for row in _file_rows(source, lines) if (text := row.optional_text("line"))]
    return list(read_rows(source))
