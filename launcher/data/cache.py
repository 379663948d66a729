"""Tokenising a source once, into a memory-mapped Arrow file that is keyed by content."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from filelock import FileLock

from launcher.data.example import Example, Origin, TokenSequence
from launcher.data.formats import choose_format
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.data.readers import read_rows, source_digest
from launcher.errors import InputError
from launcher.files import cache_folder, drafting, file_digest, json_digest, read_json, write_json
from launcher.spec.data import Source

ROWS_AT_ONCE = 1000
# Each cell is a list. An example's sequences lie one after the other, and `row` has one item.
_COLUMNS: dict[str, Any] = {"ids": np.int32, "supervised": np.uint8, "lengths": np.int32, "row": np.int64}
_SCHEMA = pa.schema([(name, pa.large_list(pa.from_numpy_dtype(dtype))) for name, dtype in _COLUMNS.items()])


def _as_column(cells: Sequence[np.ndarray], dtype: Any) -> Any:
    """Straight from and to buffers: Arrow's own conversions import pandas, which costs more than a small job's data."""
    values, offsets = np.concatenate(cells).astype(dtype, copy=False), np.cumsum([0, *map(len, cells)], dtype=np.int64)
    items = pa.Array.from_buffers(pa.from_numpy_dtype(dtype), len(values), [None, pa.py_buffer(values)])
    return pa.Array.from_buffers(pa.large_list(items.type), len(cells), [None, pa.py_buffer(offsets)], children=[items])


def _cell(column: Any, index: int, dtype: Any) -> np.ndarray:
    items = column[index].values
    return np.frombuffer(items.buffers()[1], dtype)[items.offset : items.offset + len(items)]


class CachedSource:
    """A source's examples, in file order."""

    def __init__(self, folder: Path, source: Source) -> None:
        self.source = source
        self.summary: dict[str, Any] = read_json(folder / "summary.json")
        self._table = pa.ipc.open_file(pa.memory_map(str(folder / "tokens.arrow"))).read_all()

    def __len__(self) -> int:
        return int(self._table.num_rows)

    def __getitem__(self, index: int) -> Example:
        ids, supervised, lengths, row = (_cell(self._table[name], index, dtype) for name, dtype in _COLUMNS.items())
        cuts = [slice(*ends) for ends in pairwise([0, *accumulate(lengths.tolist())])]
        sequences = (TokenSequence(ids[cut], supervised[cut].view(np.bool_)) for cut in cuts)
        origin = Origin(self.source.location, int(row[0]), self.summary["unit"])
        return Example(tuple(sequences), origin)


class ExampleSet:
    """Several sources, one after the other."""

    def __init__(self, sources: Sequence[CachedSource]) -> None:
        self.sources = sources
        self._starts = np.cumsum([0, *map(len, sources)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Example:
        which = int(np.searchsorted(self._starts, index, side="right")) - 1
        return self.sources[which][int(index - self._starts[which])]

    def __iter__(self) -> Iterator[Example]:
        return (self[index] for index in range(len(self)))

    def each(self, fact: str) -> list[Any]:
        return [source.summary[fact] for source in self.sources]

    def longest(self) -> Example:
        return max((source[source.summary["longest_index"]] for source in self.sources), key=lambda e: e.tokens)

    @property
    def digest(self) -> str:
        return json_digest(self.each("digest"))


def cached_source(source: Source, prompter: Prompter, limits: Limits) -> CachedSource:
    """Of several processes, one tokenises and the others wait on a file lock."""
    code = [file_digest(path) for path in sorted(Path(__file__).parent.glob("*.py"))]
    settings = source.model_dump(mode="json", exclude={"path", "name"})
    folder = cache_folder("tokens") / json_digest(
        [source_digest(source), settings, prompter.digest, asdict(limits), code]
    )
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not folder.exists():
                with drafting(folder) as draft:
                    draft.mkdir()
                    write_json(draft / "summary.json", _tokenise(source, prompter, limits, draft / "tokens.arrow"))
    return CachedSource(folder, source)


class _Summary:
    """What the planner and the checks need to know of a source, so that they never read it all again."""

    def __init__(self, added_ids: set[int]) -> None:
        names = ("examples", "tokens", "supervised_tokens", "longest", "longest_index", "largest_id")
        self.counts = dict.fromkeys((*names, "dropped", "truncated"), 0)
        self._digest = xxhash.xxh3_128()
        self._added = added_ids
        self._read: set[int] = set()
        self._predicted: set[int] = set()

    def cells_of(self, example: Example) -> tuple[np.ndarray, ...]:
        """Count an example in, and return it as a row of the table."""
        ids = np.concatenate([sequence.ids for sequence in example.sequences])
        supervised = np.concatenate([sequence.supervised for sequence in example.sequences])
        lengths = np.array([len(sequence) for sequence in example.sequences], dtype=np.int32)
        self._digest.update(lengths.tobytes() + ids.tobytes() + supervised.tobytes())
        self._read |= self._added.intersection(ids[:-1].tolist())
        self._predicted |= self._added.intersection(targets := ids[supervised].tolist())
        counts = self.counts
        if len(ids) > counts["longest"]:
            counts["longest"], counts["longest_index"] = len(ids), counts["examples"]
        counts["examples"] += 1
        counts["tokens"] += len(ids)
        counts["supervised_tokens"] += len(targets)
        counts["largest_id"] = max(counts["largest_id"], int(ids.max()))
        return ids, supervised.view(np.uint8), lengths, np.array([example.origin.row])

    def to_json(self) -> dict[str, Any]:
        added = {"added_ids_read": sorted(self._read), "added_ids_predicted": sorted(self._predicted)}
        return self.counts | added | {"digest": self._digest.hexdigest()}


def _tokenise(source: Source, prompter: Prompter, limits: Limits, path: Path) -> dict[str, Any]:
    rows = read_rows(source)
    if not (first := next(rows, None)):
        cause = f'no row matches "where" ({source.where})' if source.where else "it is empty"
        raise InputError(f"{source.location} gives no examples: {cause}.")
    format_, rows = choose_format(source, first, prompter), chain([first], rows)
    summary = _Summary(set(prompter.tokenizer.added_tokens_decoder))
    with pa.ipc.new_file(str(path), _SCHEMA) as writer:
        while chunk := list(islice(rows, ROWS_AT_ONCE)):
            pairs = [(whole, limits.apply(whole)) for whole in format_.examples(chunk)]
            summary.counts["dropped"] += sum(kept is None for _, kept in pairs)
            summary.counts["truncated"] += sum(kept not in (None, whole) for whole, kept in pairs)
            if examples := [kept for _, kept in pairs if kept]:
                columns = zip(*map(summary.cells_of, examples), strict=True)
                writer.write_batch(pa.record_batch(list(map(_as_column, columns, _COLUMNS.values())), schema=_SCHEMA))
    counts = summary.counts
    if not counts["tokens"]:
        raise InputError(
            f"{source.location} gives no examples: all {counts['dropped']} are longer than data.max_length "
            f'({limits.max_length}). Raise it, or set data.overflow to "truncate".'
        )
    return summary.to_json() | {"form": format_.form, "unit": first.origin.unit}
