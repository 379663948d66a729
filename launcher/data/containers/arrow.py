"""Typed tables: Parquet, and the Arrow files of `datasets`."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from itertools import count
from typing import Any

import pyarrow as pa

from launcher.data.containers.base import DataFile, Rows
from launcher.data.example import Origin
from launcher.data.rows import MOST_ROW_CHARACTERS, Row, RowError
from launcher.errors import InputError

ROWS_AT_ONCE = 256


def read_parquet(data: DataFile) -> Rows:
    import pyarrow.parquet

    with _explained(data, "Parquet"), pyarrow.parquet.ParquetFile(data.path) as file:
        yield from rows_of(file.iter_batches(ROWS_AT_ONCE), str(data.path))


def read_arrow(data: DataFile) -> Rows:
    with _explained(data, "an Arrow stream"), pa.memory_map(str(data.path)) as file:
        yield from rows_of(pa.ipc.open_stream(file), str(data.path))


@contextmanager
def _explained(data: DataFile, kind: str) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{data.path} cannot be read as {kind}: {error}") from None


def rows_of(batches: Iterable[Any], name: str) -> Rows:
    numbers = count(1)
    for whole in batches:
        for start in range(0, len(whole), ROWS_AT_ONCE):
            batch = whole.slice(start, ROWS_AT_ONCE)
            size = batch.nbytes // len(batch)
            for index, cells in enumerate(zip(*map(_cells, batch.columns), strict=True)):
                origin = Origin(name, next(numbers))
                if batch.nbytes > MOST_ROW_CHARACTERS and batch.slice(index, 1).nbytes > 4 * MOST_ROW_CHARACTERS:
                    raise RowError(origin, f"the row is larger than {4 * MOST_ROW_CHARACTERS:,} bytes. Split it.")
                yield Row(dict(zip(batch.schema.names, cells, strict=True)), origin, size)


def _cells(column: Any) -> list[Any]:
    if pa.types.is_floating(column.type):  # as the shortest text that gives the number: 42, and 0.1 also in fp32
        texts = column.cast(pa.string()).to_pylist()
        return [None if text in (None, "nan") else format(Decimal(text), "f") for text in texts]
    cells: list[Any] = column.to_pylist()
    return [_without_nulls(cell) for cell in cells] if "struct<" in str(column.type) else cells


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all the others in its column."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
