"""The `data` section."""

from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from launcher.spec.section import AbsolutePath, Count, Names, Section, as_list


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


class Source(Section):
    path: AbsolutePath | None = None
    """A JSON or JSONL file."""
    hub: str | None = None
    """A data set on the Hugging Face hub, in place of `path`."""
    split: str = "train"
    """The split of a hub data set."""
    name: str | None = Field(None, pattern=r"^[^/]+$")
    """The name in logs and scores. By default, the file's name without its ending."""
    format: Literal["auto", "completion", "alpaca", "tokens"] = "auto"
    """How a row becomes an example. `auto` goes by the first row's columns."""
    template: Template | None = None
    """Builds the prompt and the answer from any columns, in place of a format."""
    where: dict[str, bool | int | float | str] = {}
    """Keep only the rows with these values: `{"reward": 1.0}`."""
    limit: Count | None = None
    """Use only the first rows."""
    encoding: str = "utf-8"
    """The file's text encoding."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"path": value} if isinstance(value, str | Path) else value

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            "a".encode(encoding)
        except LookupError:
            raise ValueError('is not a text encoding. Examples: "utf-8", "utf-16", "cp1252"') from None
        return encoding

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.hub is None):
            raise ValueError('needs either "path" or "hub"')
        if self.template and self.format not in ("auto", "completion"):
            raise ValueError(f'has both a template and format "{self.format}". Remove one')
        return self

    @property
    def location(self) -> str:
        return self.path or str(self.hub)

    @property
    def label(self) -> str:
        return self.name or Path(self.location).stem


Sources = Annotated[list[Source], BeforeValidator(as_list)]


class DataSpec(Section):
    train: Sources = Field(min_length=1)
    """What to train on: a source or a list of them. A plain path is a source."""
    eval: Sources = []
    """Held-out sources. Each is scored on its own, before and after training."""
    max_length: Annotated[Count, Field(ge=2)] | None = None
    """The most tokens in one example. By default, the model's context."""
    overflow: Literal["error", "drop", "truncate"] = "error"
    """What happens to a longer example."""

    @field_validator("eval")
    @classmethod
    def _distinct_names(cls, sources: list[Source]) -> list[Source]:
        labels = [source.label for source in sources]
        if repeated := [label for label in labels if labels.count(label) > 1]:
            raise ValueError(f'two sources are called "{repeated[0]}". Give each its own "name"')
        return sources
