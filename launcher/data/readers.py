"""From a source to the rows that it keeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from launcher.data.containers import container_of
from launcher.data.containers.arrow import ROWS_AT_ONCE, rows_of
from launcher.data.containers.base import DataFile, Rows
from launcher.data.example import Origin
from launcher.data.locate import choose_split, locate
from launcher.data.rows import Row, RowError
from launcher.errors import InputError, listing
from launcher.files import file_digest
from launcher.spec.data import Source, plain


class Reader:
    def __init__(self, source: Source, usable: Callable[[Row], bool] = lambda _: False) -> None:
        """`usable` tells whether a row has columns that the source can use, so that a table's header is found."""
        self.source, self._usable = source, usable
        self._hub: Any = None
        if source.hub:
            self.split, self._hub = _hub_dataset(source)
            self.files = [source.hub]
        else:
            located = locate(source)
            self.split, self.files = located.split, [str(path) for path in located.files]
        self._renamed = source.renamed

    @property
    def digest(self) -> list[str]:
        """Changes whenever the source's content does. A name counts too: it tells the container, and names a task."""
        if self._hub is not None:
            return [self._hub._fingerprint]
        try:
            return [self.split, *(f"{path.name} {file_digest(path)}" for path in map(Path, self.files))]
        except OSError as error:
            raise InputError(f"{error.filename}: {error.strerror}.") from None

    @property
    def size(self) -> int | None:
        """About the sum of the rows' sizes, if that can be known."""
        packed = self._hub is not None or any(name.lower().endswith((".gz", ".parquet")) for name in self.files)
        return None if packed or self.source.limit or self.source.where else sum(map(os.path.getsize, self.files))

    def rows(self) -> Rows:
        """Those that `where` and `limit` keep, less those whose cells are all empty."""
        source, kept = self.source, 0
        for row in self._all_rows():
            if isinstance(row, Row):
                if row.is_empty:
                    continue
                try:
                    if self._renamed:
                        self._rename(row, checking=not kept)
                    if not all(row.matches(column, value) for column, value in source.where.items()):
                        continue
                    kept += 1
                except RowError as error:
                    row = error
            yield row
            if kept == source.limit:
                return

    def _all_rows(self) -> Rows:
        if self._hub is not None:
            yield from rows_of(self._hub.with_format("arrow").iter(ROWS_AT_ONCE), self.source.location)
            return
        for path in map(Path, self.files):
            container = container_of(path)
            assert container is not None
            yield from container(DataFile(path, self.source, self._is_header))

    def _is_header(self, names: Sequence[str]) -> bool:
        row = Row(dict.fromkeys(map(plain, names)), Origin("", 0))
        return row.has(self._renamed) if self._renamed else self._usable(row)

    def _rename(self, row: Row, *, checking: bool) -> None:
        missing = [new for old, new in self._renamed.items() if checking and not row.has([old])]
        if len(missing) == len(self._renamed) or any(row.has([new]) for new in missing):
            raise InputError(
                f'{row.origin}: "columns" renames {listing(self._renamed)}, but the row has {listing(row.cells)}. '
                'Write each as "the name in the file": "the new name".'
            )
        row.rename(self._renamed)


def _hub_dataset(source: Source) -> tuple[str, Any]:
    import datasets

    def load(split: str | None) -> Any:
        return datasets.load_dataset(source.hub, source.config, split=split, revision=source.revision)

    try:
        if not source.split.replace("_", "").isalnum():  # a slice or a sum, such as train[:10%]
            return source.split, load(source.split)
        splits = load(None)
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f'The hub data set "{source.hub}" cannot be loaded: {error}') from None
    split = choose_split(source, splits)
    return split, splits[split]


def read_prompts(path: Path, usable: Callable[[Row], bool], renamed: Mapping[str, str]) -> list[str] | list[Row]:
    """The lines of a text file, or the rows of any other. Those may have the training file's columns, or the new."""
    source = Source(path=str(path))
    if path.name.lower().removesuffix(".gz").endswith(".txt"):
        with (data := DataFile(path, source, bool)).text() as file:
            return [line.rstrip("\n") for line in data.lines(file) if line.strip()]

    def as_trained(row: Row) -> Row:
        found = Row({new: None for old, new in renamed.items() if row.has([old])}, row.origin)
        if usable(found) or not usable(row):
            row.rename(renamed)
        return row

    rows = []
    for row in Reader(source, lambda header: usable(as_trained(header))).rows():
        if isinstance(row, RowError):
            raise row
        rows.append(as_trained(row))
    return rows
