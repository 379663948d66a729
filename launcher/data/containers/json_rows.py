"""JSON: an array of objects, or one object after another. The content decides, not the file's name."""

import json
import re
from itertools import chain
from typing import Any, TextIO

from launcher.data.containers.base import DataFile, Rows
from launcher.data.example import Origin
from launcher.data.rows import JSON, MOST_ROW_CHARACTERS, Row, RowError, check_depth, too_deep
from launcher.spec.settings import JSON_RULES

BLOCK_CHARACTERS = 1 << 20
MOST_VALUE_CHARACTERS = 4 * MOST_ROW_CHARACTERS  # a task of Natural Instructions is one object
_SPACE = re.compile(r"\s*")
_OPEN_ENDED = ("{", "[", ",", ":")


def read_json_rows(data: DataFile) -> Rows:
    with data.text() as file:
        number, start = 1, file.readline(BLOCK_CHARACTERS)
        while start.isspace():
            number, start = number + 1, file.readline(BLOCK_CHARACTERS)
        if not start.endswith("\n") and not start.lstrip().startswith("["):
            start += next(data.lines(file, number), "")
        second = next(data.lines(file, number + 1), "") if start.lstrip().startswith("{") else ""
        # An object that is laid out over several lines, as opposed to a first line that is cut short.
        spread = start.strip() == "{" or (start.rstrip().endswith(_OPEN_ENDED) and second[:1] not in "{\n")
        if start.lstrip().startswith("[") or spread:
            yield from _Stream(data, file, start + second, number).rows()
        else:
            lines = (
                chain([start, second], data.lines(file, number + 2))
                if second
                else chain([start], data.lines(file, number + 1))
            )
            yield from (_line(line, data, at) for at, line in enumerate(lines, number) if line.strip())


def _line(line: str, data: DataFile, number: int) -> Row | RowError:
    origin = data.line(number)
    try:
        return _row(JSON.decode(line), line, origin)
    except json.JSONDecodeError as error:
        return _invalid(origin, min(error.pos + 1, len(line)), error.msg)
    except RecursionError:
        return too_deep(origin)


def _row(value: Any, text: str, origin: Origin) -> Row | RowError:
    if not isinstance(value, dict):
        return RowError(
            origin, 'a row must be an object with named columns, such as {"prompt": ..., "completion": ...}.'
        )
    try:
        check_depth(value, text, origin)
    except RowError as error:
        return error
    return Row(value, origin, len(text))


def _invalid(origin: Origin, column: int, cause: str) -> RowError:
    return RowError(origin, f"not valid JSON at column {column} ({cause}). {JSON_RULES}, nor text around it.")


class _Stream:
    """Decodes one value at a time, so that an array is never in memory whole."""

    def __init__(self, data: DataFile, file: TextIO, start: str, line: int) -> None:
        self._data, self._file, self._text, self._place = data, file, start, 0
        self._line, self._column = line, 0  # of the text's first character
        self._rows = 0

    def rows(self) -> Rows:
        while self._peek():
            if not self._takes("["):
                yield self._next_row()
            elif not self._takes("]"):
                yield self._next_row()
                while self._takes(","):
                    yield self._next_row()
                if not self._takes("]"):
                    raise self._error(self._place, "Expecting ',' or ']'")

    def _next_row(self) -> Row | RowError:
        self._peek()
        self._rows += 1
        while True:
            try:
                value, end = JSON.raw_decode(self._text, self._place)
                break
            except json.JSONDecodeError as error:
                place = error.pos - self._place
                # Text that merely ends too early fails at its end, or in its last string.
                cut_short = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if not cut_short or not self._read_more():
                    raise self._error(self._place + place, error.msg) from None
            except RecursionError:
                raise too_deep(self._origin(self._place)) from None
        text, self._place = self._text[self._place : end], end
        return _row(value, text, Origin(str(self._data.path), self._rows))

    def _peek(self) -> str:
        while True:
            self._place = _SPACE.match(self._text, self._place).end()  # type: ignore[union-attr]
            if self._place < len(self._text) or not self._read_more():
                return self._text[self._place : self._place + 1]

    def _takes(self, character: str) -> bool:
        found = self._peek() == character
        self._place += found
        return found

    def _read_more(self) -> bool:
        rest = self._text[self._place :]
        if len(rest) >= MOST_VALUE_CHARACTERS:
            raise RowError(self._origin(self._place), f"the row is longer than {len(rest):,} characters. Split it.")
        more = self._file.read(min(max(BLOCK_CHARACTERS, 3 * len(rest)), MOST_VALUE_CHARACTERS - len(rest)))
        self._line, self._column = self._origin(self._place).row, self._column_of(self._place)
        self._text, self._place = rest + more, 0
        return bool(more)

    def _origin(self, place: int) -> Origin:
        return self._data.line(self._line + self._text.count("\n", 0, place))

    def _column_of(self, place: int) -> int:
        newline = self._text.rfind("\n", 0, place)
        return place - newline - 1 + (self._column if newline < 0 else 0)

    def _error(self, place: int, cause: str) -> RowError:
        return _invalid(self._origin(place), self._column_of(place) + 1, cause)
