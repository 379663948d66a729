"""Which of a table's columns hold the prompt and the answer, when their names are not those of a format."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean
from typing import Any

from launcher.data.formats import FORMATS, SeveralFormats, choose_format, is_usable
from launcher.data.formats.documents import Documents
from launcher.data.readers import Reader
from launcher.data.rows import Row
from launcher.errors import InputError, listing, suggest
from launcher.spec.data import Source, plain

SAMPLED_ROWS, SHOWN_COLUMNS, SHOWN_CHARACTERS = 500, 40, 60
FEWEST_WORDS = 3  # on average, in running text. A person's name has two
# Words in a column's name, from the most telling to the least.
_ANSWER = ("answer|reply|response|completion|output|resolution|solution", "agent|assistant|target|summary")
_PROMPT = (
    "question|prompt|instruction|query|inquiry|enquiry",
    "message|request|body|description|text|input|review|comment|content|article|sentence",
    "customer|user|issue|problem|subject|title",
)
_LABEL = ("label|class", "sentiment|intent|category|topic|tag")
_ABOUT = "id|no|number|name|date|time|at|url|link|address|phone|score|rating|count|status|type|by"
# The alpaca format would read these too, whatever they mean in this table.
_EXTRAS = ("input", "system", "history", "tools", "references")


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[str]
    """Those of the sample that are not blank."""

    def rank(self, kinds: Sequence[str]) -> int | None:
        words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name).lower())
        if not self.cells or (words and re.fullmatch(_ABOUT, words[-1])):
            return None
        return next((n for n, kind in enumerate(kinds) if any(re.fullmatch(f"({kind})s?", w) for w in words)), None)

    @property
    def is_prose(self) -> bool:
        word = r"[\u0e00-\u0eff\u3040-\u9fff]|(?<!\S)\S*?[^\W\d_]\S*"  # some scripts have no spaces
        return bool(self.cells) and fmean(len(re.findall(word, cell[:200])) for cell in self.cells) >= FEWEST_WORDS

    @property
    def could_be_cell(self) -> bool:
        """A table may lack its header, and its first row then passes for one."""
        return len(self.name.split()) > FEWEST_WORDS or self.name.rstrip().endswith((".", "?", "!"))


@dataclass(frozen=True)
class Roles:
    prompt: Sequence[str] = ()
    """One column, or two."""
    answer: str | None = None
    label: str | None = None


def source_settings(source: Source, given: Roles, *, classifying: bool) -> dict[str, Any]:
    """The fields that make the source readable. There are none if it is as it stands, and no role is given."""
    rows = _sample(source, given)
    columns = [
        Column(name, [str(cell) for row in rows if (cell := row.cells.get(name)) is not None and str(cell).strip()])
        for name in dict.fromkeys(name for row in rows for name in row.cells)
    ]
    if given == Roles() and _is_known(source, rows[0], columns, classifying=classifying):
        return {}
    roles = _completed(source, _as_spelt(source, given, columns), columns, classifying=classifying)
    names = ["text", "text_pair"] if roles.label else ["instruction", "input"]
    renamed = dict(zip(roles.prompt, names, strict=False))
    renamed |= {roles.label: "label"} if roles.label else {str(roles.answer): "output"}
    others = [column.name for column in columns if column.name not in renamed]
    misread = {name for group in FORMATS["classification"].columns for name in group} if roles.label else _EXTRAS
    renamed |= {name: f"unused {name}" for name in others if plain(name) in misread}
    return {"format": "classification" if roles.label else "alpaca", "columns": renamed}


def _sample(source: Source, given: Roles) -> list[Row]:
    named = [name for name in (*given.prompt, given.answer, given.label) if name]

    def is_header(row: Row) -> bool:
        """So that a title above it, or the wrong delimiter, is not taken for one."""
        if len(named) > 1:
            return row.has(named)
        names = [column for name in row.cells if not (column := Column(name, [name])).could_be_cell]
        telling = [one for one in names if one.rank((*_PROMPT, *_ANSWER, *_LABEL)) is not None]
        return row.has(named) and (len(telling) + len(named) > 1 or is_usable(source, row))

    found = list(islice(Reader(source, is_header).rows(), SAMPLED_ROWS))
    if not (rows := [row for row in found if isinstance(row, Row)]):
        raise found[0] if found else InputError(f"{source.location} holds no rows.")  # type: ignore[misc]
    return rows


def _is_known(source: Source, first: Row, columns: list[Column], *, classifying: bool) -> bool:
    if source.template or source.format != "auto":
        return True
    try:
        kind = choose_format(source, first, "classification" if classifying else None)
    except SeveralFormats:
        raise
    except InputError:
        return False
    return kind is not Documents or not any(column.rank((_ANSWER[0], *_LABEL[:1])) is not None for column in columns)


def _as_spelt(source: Source, given: Roles, columns: list[Column]) -> Roles:
    names = {plain(column.name): column.name for column in columns}
    named = [plain(name) for name in (*given.prompt, given.answer, given.label) if name]
    if missing := next((name for name in named if name not in names), None):
        raise InputError(f'{source.location} has no column "{missing}". {suggest(missing, names)}')
    if len(set(named)) < len(named) or len(given.prompt) > 2 or (given.answer and given.label):
        raise InputError("Give --prompt once or twice, and either --answer or --label, each with a column of its own.")
    answer, label = (name and names[plain(name)] for name in (given.answer, given.label))
    return Roles([names[plain(name)] for name in given.prompt], answer, label)


def _completed(source: Source, given: Roles, columns: list[Column], *, classifying: bool) -> Roles:
    """Where two columns are as likely as each other, the user must choose."""

    def unclear(what: str) -> InputError:
        shown = (
            f"  {one.name[:SHOWN_CHARACTERS]!r}: {one.cells[0][:SHOWN_CHARACTERS] if one.cells else ''!r}"
            for one in columns[:SHOWN_COLUMNS]
        )
        return InputError(
            f"{source.location}: it is not clear which column holds {what}. They are, with a cell of each:\n"
            + "\n".join(shown)
            + "\nName them with --prompt, and --answer or --label. If the table has no header, add one."
        )

    def likeliest(kinds: Sequence[str], among: list[Column], what: str) -> str | None:
        ranks = {column.name: rank for column in among if (rank := column.rank(kinds)) is not None}
        best = [name for name, rank in ranks.items() if rank == min(ranks.values())]
        if len(best) > 1:
            raise unclear(f"{what}: {listing(best)} all could")
        return next(iter(best), None)

    free = [column for column in columns if column.name not in (*given.prompt, given.answer, given.label)]
    answer, label = given.answer, given.label
    if not (answer or label or classifying):
        answer = likeliest(_ANSWER, [one for one in free if one.is_prose], "the answer")
        answer = answer or likeliest(_ANSWER[:1], free, "the answer")
    prose = [column for column in free if column.is_prose and column.name != answer]
    if not (answer or label):
        if not classifying and len(prose) + len(given.prompt) == len(columns) == 2 and prose:
            answer = None if any(column.could_be_cell for column in prose) else prose.pop().name
        elif classifying or len(prose) <= (not given.prompt):
            label = likeliest(_LABEL, [column for column in free if column not in prose], "the label")
    if not (answer or label):
        raise unclear("the label" if classifying else "the answer")
    asked = None if given.prompt else likeliest(_PROMPT, prose, "the prompt")
    if not (prompt := given.prompt or ([asked] if asked else [column.name for column in prose if len(prose) == 1])):
        raise unclear("the prompt")
    return Roles(prompt, answer, label)
