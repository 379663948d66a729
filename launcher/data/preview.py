"""How `preview` shows an example. Given a class head's `labels`, a sequence's last id is its class's number."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from rich.text import Text

from launcher.data.example import Origin, TokenSequence
from launcher.data.prompter import Prompter
from launcher.errors import inert


def as_record(sequence: TokenSequence, labels: Sequence[str] | None) -> dict[str, Any]:
    ids = sequence.ids.tolist()
    if labels:
        return {"input_ids": ids[:-1], "label": ids[-1], "label_name": labels[ids[-1]]}
    return {"input_ids": ids, "labels": sequence.labels.tolist()}


def marked(
    sequence: TokenSequence, origin: Origin, prompter: Prompter, labels: Sequence[str] | None, *, coloured: bool
) -> Text:
    """Without colours, what is supervised stands in double brackets."""
    ids, start = sequence.ids.tolist(), 0
    if labels:
        *ids, index = ids
        return Text(inert(f"{origin}: {len(ids)} tokens\n{prompter.decode(ids, after=[])} [[{labels[index]}]]"))
    shown = Text.styled(inert(f"{origin}: {len(ids)} tokens, {sequence.supervised.sum()} supervised\n"), "bold")
    for supervised, run in groupby(sequence.supervised):
        stop = start + len(list(run))
        text = inert(prompter.decode(ids[start:stop], after=ids[:start]))
        shown.append(f"[[{text}]]" if supervised and not coloured else text, "green" if supervised else "dim")
        start = stop
    return shown
