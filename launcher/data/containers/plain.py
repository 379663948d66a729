"""Plain text: documents, in parts that are small enough to hold."""

import re

from launcher.data.containers.base import DataFile, Rows
from launcher.data.containers.tables import read_table
from launcher.data.rows import Row

PART_CHARACTERS = 1 << 20


class Part(Row):
    """Of a document that goes on in the next row."""


def read_documents(data: DataFile) -> Rows:
    source = data.source
    if source.delimiter or source.columns or source.template or source.format not in ("auto", "text"):
        yield from read_table(data)  # what a spreadsheet saves as "text"
        return
    starts = re.compile(source.document_start) if source.document_start else None
    lines: list[str] = []
    first, size, filled = 1, 0, False
    with data.text() as file:
        for number, line in enumerate(data.lines(file), 1):
            if filled and not line.isspace():
                is_start = starts is not None and starts.match(line.rstrip("\n")) is not None
                if is_start or size >= PART_CHARACTERS:
                    yield (Row if is_start else Part)({"text": "".join(lines)}, data.line(first), size)
                    lines, first, size = [], number, 0
            lines.append(line)
            size, filled = size + len(line), filled or not line.isspace()
    if filled:
        yield Row({"text": "".join(lines)}, data.line(first), size)
