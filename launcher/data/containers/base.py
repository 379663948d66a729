"""What all containers share."""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

from launcher.data.example import Origin
from launcher.data.rows import MOST_ROW_CHARACTERS, Row, RowError
from launcher.errors import InputError
from launcher.spec.data import Source


@dataclass(frozen=True)
class DataFile:
    path: Path
    source: Source
    is_header: Callable[[Sequence[str]], bool]
    """Whether these are columns that the source can use."""

    def line(self, number: int) -> Origin:
        return Origin(str(self.path), number, "line")

    @contextmanager
    def text(self) -> Iterator[TextIO]:
        path, named = self.path, self.source.encoding
        # A byte order mark is optional, and never part of the text.
        encoding = "utf-8-sig" if codecs.lookup(named).name == "utf-8" else named
        try:
            with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rt", encoding=encoding) as file:
                yield file
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}. Check the file.") from None
        except UnicodeError as error:
            raise InputError(
                f"{path} is not {named} text ({getattr(error, 'reason', error)}). Save it as UTF-8 (in Excel, "
                '"CSV UTF-8"). A spec\'s source may name its "encoding", as with --set data.train.0.encoding=cp1252.'
            ) from None

    def lines(self, file: TextIO, first: int = 1) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: file.readline(MOST_ROW_CHARACTERS), ""), first):
            if len(line) == MOST_ROW_CHARACTERS:
                raise RowError(self.line(number), f"the line is longer than {len(line):,} characters. Split the row.")
            if number <= 2 and "\0" in line:
                raise UnicodeError("it holds NUL characters")
            yield line


Rows = Iterator[Row | RowError]
Container = Callable[[DataFile], Rows]
"""Yields the error of a row that it can read past, and raises any other."""
