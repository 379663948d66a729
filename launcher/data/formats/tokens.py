"""Ready-made ids. Without `labels`, every token is supervised."""

import numpy as np

from launcher.data.example import UNSUPERVISED, Example, TokenSequence
from launcher.data.formats.base import Format
from launcher.data.rows import Row, RowError

MASKS = ("completion_mask", "assistant_masks")  # as TRL writes them


class Tokens(Format):
    name = "tokens"
    columns = telling = (("input_ids",),)

    def examples(self, row: Row) -> list[Example]:
        ids = _integers(row, "input_ids")
        if self.prompter.kind == "encoder_decoder":  # whose labels are the answer alone
            mask = _integers(row, "attention_mask") if row.get("attention_mask") else np.ones_like(ids)
            source, labels = ids[: len(mask)][mask[: len(ids)] != 0], _integers(row, "labels")
            ids = np.r_[source, labels[labels != UNSUPERVISED]]
            labels = np.where(np.arange(len(ids)) < len(source), UNSUPERVISED, ids)
            row = Row({"labels": labels.tolist()}, row.origin)
        labels = ids if row.get("labels") is None else _integers(row, "labels")
        real = np.ones_like(ids) if row.get("attention_mask") is None else _integers(row, "attention_mask")
        if not len(ids) == len(labels) == len(real):
            raise RowError(row.origin, '"labels" and "attention_mask" must be as long as "input_ids".')
        for column in (column for column in MASKS if row.get(column) is not None):
            if len(mask := _integers(row, column)) != len(ids):
                raise RowError(row.origin, f'"{column}" must be as long as "input_ids".')
            labels = np.where(mask != 0, labels, UNSUPERVISED)
        ids, labels = ids[real != 0], labels[real != 0]
        if (ids < 0).any():
            raise RowError(row.origin, '"input_ids" holds a negative number.')
        if ((labels != ids) & (labels != UNSUPERVISED)).any():
            raise RowError(row.origin, f"each label must be its own token's id or {UNSUPERVISED}. Do not shift them.")
        return [Example((TokenSequence(ids, labels != UNSUPERVISED)[:],), row.origin)]


def _integers(row: Row, column: str) -> np.ndarray:
    row.require(column)
    items = row.nested(column)
    try:
        return np.array(items if set(map(type, items)) <= {int} else [int(str(item)) for item in items], np.int32)
    except (ValueError, OverflowError):
        raise RowError(row.origin, f'"{column}" must be a list of whole numbers.') from None
