"""The Format seam."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

from launcher.data.chat_template import Text
from launcher.data.example import Example, Origin, TokenSequence
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.data.rows import Row, RowError
from launcher.spec.data import Source
from launcher.spec.objectives import AnyObjective

TYPED = Origin("the prompt", 1)
NO_LIMITS = Limits(0, None, "error")
Columns = tuple[str, ...]


class Format(ABC):
    name: ClassVar[str]
    columns: ClassVar[tuple[Columns, ...]] = ()
    """A row with all the columns of one of these groups can be read in this format."""
    telling: ClassVar[tuple[Columns, ...]] = ()
    """The groups that leave no doubt. The others also turn up as extras, and count only where none of these fits."""
    limit_counts_examples: ClassVar[bool] = False
    objective: ClassVar[str] = "sft"
    """The one that its examples are for."""

    def __init__(
        self, prompter: Prompter, source: Source, limits: Limits = NO_LIMITS, task: AnyObjective | None = None
    ) -> None:
        """`source.split` is the split that was found, and `task` is the job's objective."""
        self.prompter, self.source, self.limits, self.task = prompter, source, limits, task

    @property
    def has_answers(self) -> bool:
        """Whether there is something to generate."""
        return True

    @classmethod
    def columns_of(cls, row: Row) -> Columns | None:
        return next((group for group in cls.columns if row.has(group)), None)

    @classmethod
    def claims(cls, row: Row) -> bool:
        """Whether a first row with the format's columns is enough to choose it."""
        return True

    def nearest_columns(self, row: Row) -> Columns:
        return self.columns_of(row) or max(self.columns, key=lambda group: sum(row.has([name]) for name in group))

    def has_prompt(self, row: Row) -> bool:
        """Whether `text` would find its columns."""
        return any(row.has(group[:1]) for group in self.columns)

    @property
    def chat(self) -> bool:
        """Whether prompts go through the chat template."""
        return False

    @property
    def form(self) -> dict[str, Any]:
        """What `restore_format` needs to write prompts as this format does: its name, and fields of the source."""
        return {"format": self.name}

    def form_for(self, first: Row) -> dict[str, Any]:
        """As `form`, with what only the rows can tell."""
        return self.form

    def sample(self) -> TokenSequence:
        """A made-up example, for checks."""
        return self.prompter.sequence(self.text("What is two and two?", "Two and two are four."))

    @abstractmethod
    def examples(self, row: Row) -> Sequence[Example | RowError]:
        """Raises the error of a bad row. Where a row holds many, it lists the error of each bad one instead."""

    def text(self, prompt: str | Row, answer: str | None = None) -> Text:
        """A typed prompt, or a row's, in the form that was trained."""
        return Text(prompt if isinstance(prompt, str) else prompt.text("prompt"), answer or "")


def notes_of(row: Row, answer: str) -> dict[str, Any]:
    """What scoring needs beyond the tokens: every right answer, and the groups that the row belongs to."""
    if len(row.cells) == 1:
        return {"references": [answer]}
    cell = row.get("references")
    more = row.nested("references") if isinstance(cell, str) and cell.lstrip().startswith("[") else cell
    texts = [str(item) for item in (more if isinstance(more, list) else [more]) if isinstance(item, str | int | float)]
    notes: dict[str, Any] = {"references": list(dict.fromkeys([answer, *texts]))}
    for name in ("id", "task", "category"):
        if isinstance(cell := row.get(name), str | int | float):
            notes[name] = str(cell)
    return notes
