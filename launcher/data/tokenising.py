"""Reading a source once, and writing its examples into a cache folder."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

from launcher.data.chunks import COLUMNS, Chunk, Chunker
from launcher.data.formats import choose_format, restore_format
from launcher.data.formats.base import Format
from launcher.data.limits import Limits, TooLong
from launcher.data.prompter import Prompter
from launcher.data.readers import Reader
from launcher.data.rows import Row, RowError
from launcher.data.workers import in_chunks
from launcher.errors import InputError
from launcher.files import write_json
from launcher.reports.logs import PLAIN_LINE_SECONDS, console
from launcher.spec.data import NaturalInstructionsSpec, plain
from launcher.spec.objectives import AnyObjective

SUMMARY, TOKENS, INDEX_FILE, REJECTED = "summary.json", "tokens.arrow", "index.bin", "rejected.jsonl"
MOST_ERRORS = 1000  # then the rest of the file is not read
_SCHEMA = pa.schema([(name, pa.large_list(pa.from_numpy_dtype(dtype))) for name, dtype in COLUMNS.items()])


def tokenise(reader: Reader, prompter: Prompter, limits: Limits, task: AnyObjective, folder: Path) -> None:
    """Bad rows are stored too, so that every rank reports them without reading the source again."""
    source, rows, broken = reader.source, reader.rows(), []
    for first in rows:
        if isinstance(first, Row):
            break
        broken.append(first)
        if len(broken) == MOST_ERRORS:
            raise InputError(f"{broken[0]} So it goes on for {MOST_ERRORS:,} rows.")
    else:
        cause = f'no row matches "where" ({source.where})' if source.where else "it is empty"
        raise broken[0] if broken else InputError(f"{source.location} gives no examples: {cause}.")
    found = source.model_copy(update={"split": reader.split})
    format_ = choose_format(source, first, task.type)(prompter, found, limits, task)
    _check_options(format_)
    added = np.array(sorted(id_ for id_ in prompter.tokenizer.added_tokens_decoder if id_ < limits.vocabulary), np.intp)
    files = {name: number for number, name in enumerate(reader.files)}
    most = source.limit if format_.limit_counts_examples else None
    summary = _Summary(limits)
    with (
        pa.ipc.new_file(str(folder / TOKENS), _SCHEMA) as table,
        (folder / INDEX_FILE).open("wb") as index,
        (folder / REJECTED).open("w", encoding="utf-8") as rejected,
        closing(in_chunks(Chunker(format_, limits, files, added), chain(broken, [first], rows))) as chunks,  # type: ignore[type-var]
        _progress(source.label, reader.size) as show,
    ):
        for chunk in chunks:
            summary.add(chunk)
            index.write(chunk.index.tobytes())
            if len(chunk.index):
                table.write_batch(pa.record_batch([_as_column(*column) for column in chunk.columns], schema=_SCHEMA))
            for error in chunk.rejected:
                entry = [files[error.origin.file], *error.origin[1:], error.problem, summary.is_error(error)]
                print(json.dumps(entry), file=rejected)
            show(chunk.size, summary.counts["examples"])
            if summary.counts["errors"] >= MOST_ERRORS or (most and summary.counts["examples"] >= most):
                break
    form = format_.form_for(first)
    facts = {"form": form, "format": format_.name, "chat": restore_format(form, prompter, task).chat}
    facts |= {"has_answers": format_.has_answers, "unused_columns": _unused(format_, first)}
    kept = {"examples": min(most or summary.counts["examples"], summary.counts["examples"])}
    write_json(folder / SUMMARY, summary.to_json() | facts | kept)


def _check_options(format_: Format) -> None:
    source = format_.source
    if (
        source.natural_instructions != NaturalInstructionsSpec.model_validate({})
        and "natural_instructions" not in format_.form
    ):
        raise InputError(f'{source.location} is in the format "{format_.name}". Remove its "natural_instructions".')


class _Summary:
    """What the planner and the checks need to know of a source, so that they never read it all again."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.counts = dict.fromkeys(("examples", "errors", "too_long", "invalid", "largest_id"), 0)
        self._digest = xxhash.xxh3_128()
        self._ids: dict[str, set[int]] = {name: set() for name in ("read_ids", "predicted_ids", "stop_ids")}

    def is_error(self, error: RowError) -> bool:
        return (self._limits.overflow if isinstance(error, TooLong) else self._limits.on_invalid) != "drop"

    def add(self, chunk: Chunk) -> None:
        counts = self.counts
        self._digest.update(chunk.content)
        counts["examples"] += len(chunk.index)
        counts["largest_id"] = max(counts["largest_id"], chunk.largest_id)
        for error in chunk.rejected:
            counts["errors" if self.is_error(error) else "too_long" if isinstance(error, TooLong) else "invalid"] += 1
        for name, ids in self._ids.items():
            ids.update(getattr(chunk, name))

    def to_json(self) -> dict[str, Any]:
        return (
            self.counts | {name: sorted(ids) for name, ids in self._ids.items()} | {"digest": self._digest.hexdigest()}
        )


def _as_column(values: np.ndarray, starts: np.ndarray) -> Any:
    """Straight from buffers: Arrow's own conversions import pandas, which costs more than a small job's data."""
    items = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, pa.py_buffer(values)])
    return pa.Array.from_buffers(
        pa.large_list(items.type), len(starts) - 1, [None, pa.py_buffer(starts)], children=[items]
    )


def _unused(format_: Format, first: Row) -> list[str]:
    """The first row's columns that the format never looks at."""
    filters = {*map(plain, format_.source.where)}
    unread = dict.fromkeys(name for name, cell in first.cells.items() if cell and plain(name) not in filters)

    class Watched(Row):
        def get(self, column: str) -> Any:
            unread.pop(self.name_of(column) or "", None)
            return super().get(column)

    with suppress(RowError):
        if not format_.limit_counts_examples:
            format_.examples(Watched(first.cells, first.origin))
            return list(unread)
    return []


@contextmanager
def _progress(label: str, total: int | None) -> Iterator[Callable[[int, int], None]]:
    """A bar on a terminal. A batch job's output gets a plain line now and then."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=not console.is_terminal)
    task, last_line = bar.add_task("", total=total), time.monotonic()

    def show(size: int, examples: int) -> None:
        nonlocal last_line
        bar.update(task, advance=size, description=(text := f"Tokenising {label}: {examples:,} examples"), refresh=True)
        if bar.disable and time.monotonic() - last_line >= PLAIN_LINE_SECONDS:
            console.print(text)
            last_line = time.monotonic()

    bar.start()
    try:
        yield show
    finally:
        if not bar.disable:
            bar.stop()
