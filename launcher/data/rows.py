"""One row of a user's data, before it is given a meaning."""

from collections.abc import Iterable
from typing import Any

from launcher.data.example import Origin
from launcher.errors import InputError, listing


class Number(str):
    """A JSON number as it was written, so that `1.10` and `42` are never trained as `1.1` and `42.0`."""


class RowError(InputError):
    def __init__(self, origin: Origin, problem: str) -> None:
        super().__init__(f"{origin}: {problem}")


def _plain(column: str) -> str:
    return column.strip().lower()


class Row:
    """Cells by column. A column is found whatever its letter case and the spaces around it."""

    def __init__(self, cells: dict[str, Any], origin: Origin) -> None:
        self.cells = cells
        self.origin = origin

    def has(self, columns: Iterable[str]) -> bool:
        return {_plain(column) for column in columns} <= {_plain(column) for column in self.cells}

    def get(self, column: str) -> Any:
        if column in self.cells:
            return self.cells[column]
        matches = [name for name in self.cells if _plain(name) == _plain(column)]
        if len(matches) > 1:
            raise RowError(self.origin, f'the columns {matches} could each be "{column}". Rename all but one.')
        return self.cells[matches[0]] if matches else None

    def require(self, column: str) -> Any:
        cell = self.get(column)
        if cell is None:
            state = "is null" if self.has([column]) else f"is missing (the row has {listing(self.cells) or 'nothing'})"
            raise RowError(self.origin, f'"{column}" {state}. Give it a value, or remove the row.')
        return cell

    def text(self, column: str) -> str:
        cell = self.require(column)
        if isinstance(cell, list | dict):
            kind = "a list" if isinstance(cell, list) else "an object"
            raise RowError(self.origin, f'"{column}" holds {kind}, where text is needed. Write it as a string.')
        text = str(cell).lower() if isinstance(cell, bool) else str(cell)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RowError(self.origin, f'"{column}" holds half of a \\u surrogate pair. Mend or remove it.') from None
        return text

    def optional_text(self, column: str) -> str:
        """Empty for a cell that is absent, null or blank."""
        text = "" if self.get(column) is None else self.text(column)
        return text if text.strip() else ""

    def matches(self, column: str, wanted: bool | float | str) -> bool:
        if not self.has([column]):
            raise RowError(self.origin, f'"where" asks for "{column}", but the row has {listing(self.cells)}.')
        text = self.optional_text(column)
        if isinstance(wanted, bool):
            return _plain(text) == str(wanted).lower()
        if isinstance(wanted, str):
            return text == wanted
        try:
            return float(text) == wanted
        except ValueError:
            return False
