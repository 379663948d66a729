"""The `objective` section: one variant for each `objective.type`."""

from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from launcher.spec.section import Count, Natural, Positive, Section, as_list, with_type


def _as_texts(value: Any) -> Any:
    """A label may be written as a number or a flag."""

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
    reads_in_segments: ClassVar[bool] = False
    """No prefixes are shared, and the model's context does not limit an example."""
    free_in_eval: ClassVar[tuple[str, ...]] = ()
    """The fields that may differ from training when a result is scored."""

    @property
    def scored_setting(self) -> str | None:
        """A name for the settings, if scores are kept for each."""
        return None

    @property
    def calls_in_a_pass(self) -> int:
        """How often one pass goes through the model."""
        return 1

    def held_tokens(self, length: int) -> int:
        """The most slots that one pass holds for a sequence of this length."""
        return length


class SftSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = ("loss", "perplexity", "token_accuracy")

    type: Literal["sft"] = "sft"
    """Cross-entropy on the supervised tokens. Without an `objective`, the first source's format chooses one."""


class DpoSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = ("loss", "accuracy", "margin")
    sums_over_targets: ClassVar[bool] = False
    free_in_eval: ClassVar[tuple[str, ...]] = ("beta",)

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


class AutoCompressorSpec(ObjectiveBase):
    metrics: ClassVar[tuple[str, ...]] = SftSpec.metrics
    reads_in_segments: ClassVar[bool] = True
    sums_over_targets: ClassVar[bool] = False
    free_in_eval: ClassVar[tuple[str, ...]] = (
        *("segment_lengths", "segments_per_substep", "accumulate_summary"),
        *("randomize_segments", "longest_segment", "recompute_segments"),
    )

    type: Literal["autocompressor"] = "autocompressor"
    """Learn to [compress each segment](context-compression.md) of a document into a few vectors."""
    summary_length: Natural = 50
    """Summary vectors for each segment. With 0, each segment is read alone."""
    init_text: str | None = None
    """The summary tokens start as the embeddings of this text, repeated as needed. By default, as the end token's."""
    segment_lengths: Annotated[list[Count], BeforeValidator(as_list)] = Field([512], min_length=1, max_length=1000)
    """Tokens in each segment. The list repeats to the document's end."""
    segments_per_substep: Annotated[Count, Field(le=1000)] | None = None
    """The gradient is stopped after this many. By default, as many as `segment_lengths` lists, and at least 2."""
    accumulate_summary: bool = True
    """A segment reads the summaries of all before it. Otherwise, only the latest."""
    randomize_segments: bool = False
    """In training, cut each substep's tokens at random places."""
    longest_segment: Count | None = None
    """The limit for a random length, unless `segment_lengths` has a longer one. By default, the model's context."""
    recompute_segments: Literal["auto"] | bool = "auto"
    """Compute all but a substep's last segment again in the backward pass. `auto` does under a long soft prompt."""

    @property
    def substep_segments(self) -> int:
        return self.segments_per_substep or max(2, len(self.segment_lengths))

    @property
    def calls_in_a_pass(self) -> int:
        return self.substep_segments

    @property
    def scored_setting(self) -> str | None:
        count = self.substep_segments
        lengths = self.segment_lengths if count % len(self.segment_lengths) else self.substep_lengths(0)
        return (
            "-".join(map(str, lengths))
            + f"_by{count}" * (count != len(lengths))
            + "_latest" * (not self.accumulate_summary)
        )

    def substep_lengths(self, index: int) -> list[int]:
        lengths, first = self.segment_lengths, index * self.substep_segments
        return [lengths[(first + place) % len(lengths)] for place in range(self.substep_segments)]

    def longest_prompt(self, length: int) -> int:
        """Summary vectors before the last segment of a document."""
        segments = -(-length // sum(self.segment_lengths)) * len(self.segment_lengths)
        return self.summary_length * (segments - 1 if self.accumulate_summary else 1)

    def held_tokens(self, length: int) -> int:
        text = min(length, self.substep_segments * max(self.segment_lengths))
        return text + self.substep_segments * (self.longest_prompt(length) + self.summary_length)

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.summary_length and self.substep_segments == 1:
            raise ValueError(
                "with segments_per_substep 1 the gradient is stopped at every summary, so they could never learn. "
                "Use 2 or more"
            )
        return self


AnyObjective = SftSpec | DpoSpec | ClassificationSpec | AutoCompressorSpec
ObjectiveSpec = Annotated[AnyObjective, Field(discriminator="type"), BeforeValidator(partial(with_type, "sft"))]


def head_labels(objective: AnyObjective) -> list[str] | None:
    """The classes' names, if the model is to have a head for them."""
    return objective.names if isinstance(objective, ClassificationSpec) and objective.scorer == "head" else None


def summary_length(objective: AnyObjective) -> int:
    return objective.summary_length if isinstance(objective, AutoCompressorSpec) else 0
