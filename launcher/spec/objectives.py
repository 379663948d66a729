"""The `objective` section: one variant for each `objective.type`."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from launcher.spec.section import Positive, Section, with_type


def _as_texts(value: Any) -> Any:
    """YAML reads `0`, `true` and `no` as other things than text."""

    def text(item: Any) -> Any:
        return str(item).lower() if isinstance(item, bool) else str(item) if isinstance(item, int | float) else item

    if isinstance(value, dict):
        return {text(key): text(item) for key, item in value.items()}
    return [text(item) for item in value] if isinstance(value, list) else value


_Word = Annotated[str, Field(pattern=r"\S")]
ByLabel = Annotated[list[_Word] | dict[str, _Word] | None, BeforeValidator(_as_texts)]


class ObjectiveBase(Section):
    metrics: ClassVar[tuple[str, ...]]
    """Those that need no generated answers."""
    sums_over_targets: ClassVar[bool] = True
    """A target's share of the gradient is known without the other targets."""


class SftSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "token_accuracy")

    type: Literal["sft"] = "sft"
    """Cross-entropy on the supervised tokens. Without an `objective`, the first source's format chooses one."""


class DpoSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "margin")
    sums_over_targets: ClassVar[bool] = False

    type: Literal["dpo"] = "dpo"
    """Direct preference optimisation, against the model that the job starts from."""
    beta: Positive = 0.1
    """The higher, the closer the model stays to where it started."""


class ClassificationSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "macro_f1")

    type: Literal["classification"] = "classification"
    """One label for each text, or for each pair of texts."""
    scorer: Literal["auto", "head", "likelihood", "generation"] = "auto"
    """How the label is found. `auto` is `likelihood` with verbalizers or an encoder-decoder, and else `head`."""
    labels: ByLabel = None
    """The classes' names: `{"0": "negative", "1": "positive"}`, or a list in that order. By default, the data's."""
    verbalizers: ByLabel = None
    """The answer that stands for each label, written as `labels` is. By default, the names."""
    list_labels: bool = False
    """Start the prompt with a list of the verbalizers."""

    @property
    def names(self) -> list[str]:
        assert isinstance(self.labels, dict), "the labels have not been resolved"
        return list(self.labels.values())

    @property
    def words(self) -> list[str]:
        return list(self.verbalizers.values()) if isinstance(self.verbalizers, dict) else self.names


AnyObjective = SftSpec | DpoSpec | ClassificationSpec
ObjectiveSpec = Annotated[AnyObjective, Field(discriminator="type"), BeforeValidator(partial(with_type, "sft"))]


def head_labels(objective: AnyObjective) -> list[str] | None:
    """The classes' names, if the model is to have a head for them."""
    return objective.names if isinstance(objective, ClassificationSpec) and objective.scorer == "head" else None
