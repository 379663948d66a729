"""The `data` section."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, ValidationInfo, WrapValidator, field_validator, model_validator

from launcher.spec.in_memory import is_dataset, stored
from launcher.spec.plugins import registered
from launcher.spec.section import (
    AbsolutePath,
    Count,
    Names,
    Natural,
    Pattern,
    Positive,
    Section,
    Share,
    as_list,
    unknown,
)

HELD_OUT = "held_out"
ANY_HELD_OUT = "auto"
"""The split of an evaluation source that names none."""
Cell = bool | int | float | str
BuiltInFormat = Literal[
    "auto", "completion", "alpaca", "chat", "text", "tokens", "natural_instructions", "classification", "preference"
]


def plain(column: str) -> str:
    """A column is found whatever its letter case and the spaces around it."""
    return column.strip().lower()


def template_parts(template: str) -> list[tuple[str, str | None]]:
    """Split a template into (fixed text, the column that follows it)."""
    remedy = "Write a column as {name}, and a literal brace twice: {{ or }}"
    try:
        parts = list(Formatter().parse(template))
    except ValueError as error:
        raise ValueError(f"{error}. {remedy}") from None
    if any(column == "" or layout or conversion for _, column, layout, conversion in parts):
        raise ValueError(f"the braces hold something other than a column's name. {remedy}")
    return [(text, column) for text, column, _, _ in parts]


def template_columns(template: str) -> list[str]:
    """Each once."""
    return list(dict.fromkeys(column for _, column in template_parts(template) if column))


class Template(Section):
    prompt: str
    """The prompt, with columns in braces: `Q: {question}\\nA:`."""
    completion: str
    """The answer, which carries the loss: ` {answer}`."""
    strip: Names = []
    """Columns whose cells lose the white space around them."""

    @field_validator("prompt", "completion")
    @classmethod
    def _parses(cls, template: str) -> str:
        template_parts(template)
        return template


class NaturalInstructionsSpec(Section):
    add_task_name: bool = False
    """Start the prompt with the task's name."""
    add_task_definition: bool = True
    """Put the task's definition into the prompt."""
    num_pos_examples: Natural = 0
    """Positive examples in the prompt, as far as they fit."""
    num_neg_examples: Natural = 0
    """Negative examples in the prompt, as far as they fit."""
    add_explanation: bool = False
    """Add each example's explanation."""
    tk_instruct: bool = False
    """Draw one of Tk-Instruct's five prompt forms for each instance, in place of the five settings above."""
    max_num_instances_per_task: Count | None = 100
    """Instances drawn from each training task."""
    max_num_instances_per_eval_task: Count | None = 100
    """Instances drawn from each held-out task."""
    max_source_length: Count = 1024
    """A longer prompt is cut from the right."""
    max_target_length: Annotated[Count, Field(ge=2)] = 128
    """A longer answer is cut from the right. Its end token counts."""


def _or_registered(name: Any, built_in: Callable[[Any], str]) -> str:
    if not isinstance(name, str) or name in get_args(BuiltInFormat):
        return built_in(name)
    if plain(name) not in registered("format"):
        raise ValueError(unknown("format", name, get_args(BuiltInFormat)))
    return plain(name)


class Source(Section):
    path: AbsolutePath | None = None
    """A file, a glob or a folder. See [Data](data.md)."""
    hub: str | None = None
    """A data set on the Hugging Face hub, in place of `path`."""
    config: str | None = None
    """The configuration of a hub data set."""
    revision: str | None = None
    """A branch, tag or commit of a hub data set."""
    split: str = "train"
    """Of data that has splits. In `eval` the default is `validation`, or else `test`. In `test` it is `test`."""
    name: str | None = Field(None, pattern=r"^[^/]+$")
    """The name in logs and scores. By default, the file's name without its ending."""
    format: Annotated[BuiltInFormat, WrapValidator(_or_registered)] = "auto"
    """How a row becomes an example. `auto` goes by the first row's columns."""
    template: Template | None = None
    """Builds the prompt and the answer from any columns, in place of a format."""
    columns: dict[str, str] | Names = {}
    """New names for columns, as in `{"title": "prompt"}`. A list names the columns of a table without a header."""
    where: dict[str, Cell | list[Cell]] = {}
    """Keep only the rows with these values: `{"reward": 1.0}`. A list allows several."""
    limit: Count | None = None
    """Use only the first rows. For `text` and `natural_instructions`, the first blocks or instances."""
    weight: Annotated[Positive, Field(le=1000)] = 1
    """How often each example is trained in an epoch. With 0.5, each epoch takes half of them."""
    encoding: str = "utf-8"
    """The file's text encoding."""
    delimiter: str | None = Field(None, pattern=r'^[^\r\n"]$')
    """Between a table's cells. By default, the one of comma, semicolon, tab and bar that gives the header."""
    turns: Literal["all", "last"] = "all"
    """The assistant's turns that carry the loss."""
    document_start: Pattern | None = None
    """In a plain text file, a line that matches this starts a new document. By default, a file is one document."""
    natural_instructions: NaturalInstructionsSpec = Field(default_factory=NaturalInstructionsSpec)

    @classmethod
    def expand(cls, value: Any) -> Any:
        if isinstance(value, str | Path) or is_dataset(value):
            value = {"path": value}
        if isinstance(value, dict) and is_dataset(value.get("path")):
            return value | {"path": stored(value["path"])}
        return value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError('is not a text encoding. Examples: "utf-8", "utf-16", "cp1252"') from None
        return encoding

    @field_validator("columns")
    @classmethod
    def _distinct_columns(cls, columns: dict[str, str] | list[str]) -> dict[str, str] | list[str]:
        if twice := _repeated([plain(name) for name in (columns.values() if isinstance(columns, dict) else columns)]):
            raise ValueError(f'two columns would be called "{twice}". Give each its own name')
        return columns

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError('needs either "path" or "hub"')
        if self.path and (self.config or self.revision):
            raise ValueError('"config" and "revision" are for a "hub" data set. Remove them')
        if self.template and self.format not in ("auto", "completion", "classification"):
            raise ValueError(f'has both a template and format "{self.format}". Remove one')
        return self

    @property
    def renamed(self) -> dict[str, str]:
        """New names by those in the file."""
        return self.columns if isinstance(self.columns, dict) else {}

    @property
    def location(self) -> str:
        return self.path or str(self.hub)

    @property
    def label(self) -> str:
        path = Path(self.location)
        return self.name or (path.with_suffix("") if path.suffix.lower() == ".gz" else path).stem


def _repeated(names: list[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


Sources = Annotated[list[Source], BeforeValidator(as_list)]


class DataSpec(Section):
    train: Sources = Field(min_length=1)
    """What to train on: a source or a list of them. A plain path is a source."""
    eval: Sources = []
    """Held-out sources. Each is scored on its own, before and after training."""
    test: Sources = []
    """Sources that are scored once, on the result. They never choose the best checkpoint."""
    eval_fraction: Share = 0
    """Hold out this share of the training rows, and score it as `held_out`."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in one example. By default, the model's context."""
    overflow: Literal["error", "drop", "truncate"] = "error"
    """What happens to a longer example."""
    on_invalid: Literal["error", "drop"] = "error"
    """What happens to rows that cannot be read. Dropped ones are listed in `dropped_rows.jsonl`."""

    @field_validator("eval", "test")
    @classmethod
    def _for_scoring(cls, sources: list[Source], info: ValidationInfo) -> list[Source]:
        if twice := _repeated([source.label for source in sources]):
            raise ValueError(f'two sources are called "{twice}". Give each its own "name"')
        if any(source.weight != 1 for source in sources):
            raise ValueError('"weight" is for training sources, as each row is scored once. Remove it')
        split = ANY_HELD_OUT if info.field_name == "eval" else "test"
        return [s if "split" in s.model_fields_set else s.model_copy(update={"split": split}) for s in sources]

    @model_validator(mode="after")
    def _held_out_is_free(self) -> Self:
        if _repeated(self.eval_names):
            raise ValueError(f'eval_fraction is scored as "{HELD_OUT}", so give that source another "name"')
        return self

    @property
    def eval_names(self) -> list[str]:
        return [*(source.label for source in self.eval), *[HELD_OUT] * bool(self.eval_fraction)]

    @property
    def sources(self) -> dict[str, Source]:
        """By field."""
        parts = {"train": self.train, "eval": self.eval, "test": self.test}
        return {f"data.{part}.{index}": one for part, sources in parts.items() for index, one in enumerate(sources)}
