"""Tokenising a few hundred rows into the arrays that the cache stores."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import get_args

import numpy as np
from xxhash import xxh3_64_intdigest

from launcher.data.example import Example, Unit
from launcher.data.formats.base import Format
from launcher.data.limits import Limits
from launcher.data.rows import Row, RowError

UNITS: tuple[Unit, ...] = get_args(Unit)
INDEX = np.dtype(
    [
        ("prompt_key", np.uint64),  # a hash of its conversation's first prompt
        ("whole_key", np.uint64),  # and of all of it
        ("row", np.int64),
        ("file", np.int32),
        ("tokens", np.int32),
        ("targets", np.int32),
        ("unit", np.uint8),
        ("follows", np.bool_),
        ("was_cut", np.bool_),
    ]
)
"""What is known of each example without reading its tokens."""
# Each cell is a list. An example's sequences lie one after the other, and its notes are JSON.
COLUMNS = {"ids": np.int32, "supervised": np.uint8, "lengths": np.int32, "notes": np.uint8}


@dataclass
class Chunk:
    index: np.ndarray
    rejected: list[RowError]
    size: int
    """Of the rows that it was made from."""
    columns: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """For each of COLUMNS: the values, and where each cell starts."""
    content: bytes = b""
    """All that training sees of it, for the digest."""
    read_ids: list[int] = field(default_factory=list)
    predicted_ids: list[int] = field(default_factory=list)
    stop_ids: list[int] = field(default_factory=list)
    """These three list the tokenizer's added tokens only."""
    largest_id: int = 0


@dataclass(frozen=True)
class Chunker:
    format: Format
    limits: Limits
    files: dict[str, int]
    added_ids: np.ndarray

    def __call__(self, rows: Sequence[Row | RowError]) -> Chunk:
        examples: list[Example] = []
        rejected: list[RowError] = []
        for row in rows:
            try:
                if isinstance(row, RowError):
                    raise row
                found = self.format.examples(row)
                fitted = [one if isinstance(one, RowError) else self.limits.fitted(one) for one in found]
            except RowError as error:
                rejected.append(error)
                continue
            failed = [one for one in fitted if isinstance(one, RowError)]
            if failed and any(isinstance(one, Example) and one.follows for one in found):
                rejected.append(failed[-1])  # a conversation stays or goes as a whole
            else:
                rejected += failed
                examples += [one for one in fitted if isinstance(one, Example)]
        chunk = Chunk(self._index(examples), rejected, sum(row.size for row in rows if isinstance(row, Row)))
        if examples:
            self._fill(chunk, examples)
        return chunk

    def _index(self, examples: list[Example]) -> np.ndarray:
        entries = []
        for example in examples:
            first, origin = example.sequences[0], example.origin
            whole = xxh3_64_intdigest(b"".join([sequence.ids.data for sequence in example.sequences]))
            prompt = xxh3_64_intdigest(first.ids[:start].data) if (start := first.answer_start) > 1 else whole
            targets = sum(np.count_nonzero(sequence.supervised) for sequence in example.sequences)
            place = origin.row, self.files[origin.file]
            entries.append(
                (
                    prompt,
                    whole,
                    *place,
                    example.tokens,
                    targets,
                    UNITS.index(origin.unit),
                    example.follows,
                    example.was_cut,
                )
            )
        index = np.array(entries, INDEX)
        starts = np.flatnonzero(~index["follows"])
        conversation = np.cumsum(~index["follows"]) - 1
        index["prompt_key"] = index["prompt_key"][starts[conversation]]
        index["whole_key"] = index["whole_key"][np.r_[starts[1:], len(index)][conversation] - 1]
        return index

    def _fill(self, chunk: Chunk, examples: list[Example]) -> None:
        sequences = [sequence for example in examples for sequence in example.sequences]
        ids = np.concatenate([sequence.ids for sequence in sequences])
        supervised = np.concatenate([sequence.supervised for sequence in sequences])
        lengths = np.array([len(sequence.ids) for sequence in sequences], np.int32)
        notes = [json.dumps(example.notes).encode() for example in examples]
        starts, firsts, note_starts = (
            np.r_[0, np.cumsum(sizes, dtype=np.int64)]
            for sizes in (chunk.index["tokens"], [len(one.sequences) for one in examples], [*map(len, notes)])
        )
        note_bytes = np.frombuffer(b"".join(notes), np.uint8)
        chunk.columns = [
            (ids, starts),
            (supervised.view(np.uint8), starts),
            (lengths, firsts),
            (note_bytes, note_starts),
        ]
        cuts = zip(starts.tolist(), starts[1:].tolist(), firsts.tolist(), firsts[1:].tolist(), strict=False)
        chunk.content = b"".join(part.data for a, b, c, d in cuts for part in (lengths[c:d], ids[a:b], supervised[a:b]))

        def added(used: np.ndarray) -> list[int]:
            counts = np.bincount(used, minlength=self.limits.vocabulary)
            return [id_ for id_ in self.added_ids.tolist() if counts[id_]]

        chunk.read_ids, chunk.predicted_ids = added(np.delete(ids, starts[1:] - 1)), added(ids[supervised])
        whole = starts[1:][~chunk.index["was_cut"]] - 1
        ends = np.r_[np.flatnonzero(supervised[:-1] & ~supervised[1:]), whole]
        chunk.stop_ids = (
            added(ids[np.setdiff1d(ends, starts[1:][chunk.index["was_cut"]] - 1)]) if self.format.chat else []
        )
        chunk.largest_id = int((np.delete(ids, starts[1:] - 1) if self.limits.layout == "class" else ids).max())
