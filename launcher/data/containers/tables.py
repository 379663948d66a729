"""CSV and TSV, as spreadsheets and scripts write them. Every cell stays text."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from launcher.data.containers.base import DataFile, Rows
from launcher.data.rows import MOST_ROW_CHARACTERS, Row, RowError
from launcher.errors import InputError
from launcher.spec.data import plain

DELIMITERS = (",", ";", "\t", "|")
SAMPLE_RECORDS = 50
_ABSENT = "\ud800"  # half of a surrogate pair, which no decoded text holds
# A cell that a CSV writer had a reason to put in quotes.
_QUOTED = re.compile(r'"(?=[^"]*(?:[,;]|""|\s"$)|\s|"$)(?:[^"]|"")*"')


@dataclass(frozen=True)
class _Layout:
    delimiter: str
    names: list[str]
    header_line: int
    """0 where there is no header."""
    merit: tuple[bool, int, int]
    is_padded: bool = False
    """The header has a space after each delimiter, so those in the rows are no part of a cell either."""
    is_list: bool = False
    """It has one column, so nothing shows which delimiter its writer would have put in quotes, and no line is cut."""


def read_table(data: DataFile) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MOST_ROW_CHARACTERS))
    if not (layout := _layout(data)):
        return
    names = layout.names
    if twice := [name for name, count in Counter(map(plain, names)).items() if name and count > 1]:
        raise RowError(data.line(layout.header_line), f'two columns are called "{twice[0]}". Rename one.')
    quoting = layout.delimiter != "\t" or not _quotes_are_text(data, layout)
    header = _trimmed([plain(name) for name in names])
    with data.text() as file:
        lines = islice(data.lines(file), layout.header_line, None)
        for number, cells in _records(data, lines, layout, quoting=quoting):
            if isinstance(cells, RowError):
                yield cells
            elif len(cells := _trimmed(cells)) > len(names):
                yield RowError(
                    data.line(number),
                    f"it has {len(cells)} cells, and the table has {len(names)} columns. Put a cell that holds "
                    f'{layout.delimiter!r} in double quotes, or set the source\'s "delimiter".',
                )
            elif cells and (plain(cells[0]) != header[0] or [*map(plain, cells)] != header):  # files that were joined
                named = zip(names, [*cells, *[""] * len(names)], strict=False)
                yield Row({name: cell or None for name, cell in named if name}, data.line(number), sum(map(len, cells)))


def _trimmed(cells: list[str]) -> list[str]:
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _records(
    data: DataFile, lines: Iterable[str], layout: _Layout, *, quoting: bool
) -> Iterator[tuple[int, list[str] | RowError]]:
    """Those below the header, each with the line on which it starts."""
    reader = csv.reader(
        lines,
        delimiter=_ABSENT if layout.is_list else layout.delimiter,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        skipinitialspace=layout.is_padded,
    )
    while True:
        number = layout.header_line + reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as cause:
            said = str(cause).replace(f"'{_ABSENT}'", "a line break")
            error = RowError(
                data.line(number), f'a quoted cell is broken ({said}). Close it, and write a quote inside it as "".'
            )
            if layout.header_line + reader.line_num > number:  # it has swallowed later lines, which may be rows
                raise error from None
            yield number, error


def _layout(data: DataFile) -> _Layout | None:
    usual = "," if ".csv" in data.path.name.lower() else "\t"
    delimiters = [data.source.delimiter] if data.source.delimiter else dict.fromkeys([usual, *DELIMITERS])
    layouts = [layout for delimiter in delimiters if (layout := _layout_with(data, delimiter))]
    best = max(layouts, key=lambda layout: layout.merit, default=None)
    rivals = [other for other in layouts if best and other is not best and other.merit == best.merit]
    if best and rivals and len(best.names) > 1 and best.merit[2] and best.delimiter != usual:
        raise InputError(
            f'{data.path} can be cut at {best.delimiter!r} or at {rivals[0].delimiter!r}. Set its "delimiter".'
        )
    return best


def _layout_with(data: DataFile, delimiter: str) -> _Layout | None:
    """The header is the first row that names usable columns. What lies above it is a title."""
    with data.text() as file:
        # Line by line, as a title's or another delimiter's quotes must not swallow what follows.
        numbered = ((number, line) for number, line in enumerate(data.lines(file), 1) if line.strip(f' "\n{delimiter}'))
        lines = dict(islice(numbered, SAMPLE_RECORDS))
    if not lines:
        return None
    padded = {number: line.count(delimiter) == line.count(f"{delimiter} ") > 0 for number, line in lines.items()}
    sample = {n: next(csv.reader([line], delimiter=delimiter, skipinitialspace=padded[n])) for n, line in lines.items()}
    widths = {number: sum(bool(cell.strip()) for cell in cells) for number, cells in sample.items()}
    if isinstance(names := data.source.columns, list):
        first = next((n for n in sample if widths[n] == len(names)), 0)
        named = first and (
            [*map(plain, sample[first])] == [*map(plain, names)]
            or data.is_header([c for c in sample[first] if plain(c) != "text"])
        )
        header = first if named else 0
        alike = sum(len(cells) == len(names) for cells in sample.values())
        return _Layout(delimiter, names, header, (bool(header), 0, alike), padded.get(header, False))
    usable = [number for number, cells in sample.items() if data.is_header(cells)]
    if len(usable) > 1 and widths[usable[0]] == 1:  # a title may be a column's name, such as "Text"
        title = {*map(plain, sample[usable[0]])}
        usable = [n for n in usable if data.is_header([c for c in sample[n] if plain(c) not in title])] or usable
    usual_width = Counter(widths.values()).most_common(1)[0][0]
    header = usable[0] if usable else next(number for number in sample if widths[number] >= usual_width)
    alike = sum(len(cells) == len(sample[header]) > 1 for cells in sample.values())
    merit = bool(usable), widths[header] * bool(usable), alike
    is_list = bool(usable) and len(sample[header]) == usual_width == 1 and not data.source.delimiter
    return _Layout(delimiter, sample[header], header, merit, padded[header], is_list)


def _quotes_are_text(data: DataFile, layout: _Layout) -> bool:
    """Many TSV files know no quoting. In those each line is a whole row, and has quotes where no writer puts them."""
    stray = False
    with data.text() as file:
        for number, line in enumerate(data.lines(file), 1):
            if number == layout.header_line and line.startswith('"'):
                return False
            if number > layout.header_line and '"' in line:
                cells = line.rstrip("\n").split("\t")
                if len(cells) != len(layout.names) and any(cell.count('"') % 2 for cell in cells):
                    return False
                stray = stray or any('"' in cell and not _QUOTED.fullmatch(cell) for cell in cells)
    return stray
