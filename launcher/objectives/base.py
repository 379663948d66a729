"""The Objective seam."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import Tensor

from launcher.data.batch import Batch
from launcher.data.cutting import Cutter
from launcher.data.example import Example, ModelKind, TokenSequence
from launcher.data.prompter import Prompter
from launcher.models.network import Forward
from launcher.state import Stateful


@dataclass(frozen=True)
class Loss:
    """A term's sum over one pass. The step's loss is the sum of each term's mean."""

    term: str
    total: Tensor
    watched: str | None = None
    """The part of the term that it is logged under as well."""
    beside: tuple["Loss", ...] = ()
    """Further terms from the same pass."""


@dataclass(frozen=True)
class Workload:
    """One rank's share of a step."""

    counts: dict[str, int]
    """What each term is averaged over: tokens, pairs or examples. Every rank names the same terms."""
    passes: int
    watched: dict[str, int] = field(default_factory=dict)
    """As `counts`, for parts of terms that are only logged."""
    weights: dict[str, float] = field(default_factory=dict)
    """For the terms whose weight is not 1."""


class Objective(ABC):
    """What the engine minimises."""

    spec: Any

    def cutter(self, cutter: Cutter) -> Cutter:
        """How examples are put into its micro-batches."""
        return cutter

    @abstractmethod
    def workload(self, batches: Sequence[Batch]) -> Workload: ...

    @abstractmethod
    def losses(self, forward: Forward, batch: Batch) -> Iterator[Loss]:
        """One loss for each pass. Each is back-propagated before the next is asked for."""


class Task(Objective, Stateful):
    """An objective that a spec can name. It also scores held-out examples."""

    name = "objective"
    needs_start: ClassVar[bool] = False
    """If so, the job fills `start` before the first step."""
    generates = False
    """Its scores come from generated answers, through `judge`."""

    def __init__(self, spec: Any, prompter: Prompter) -> None:
        self.spec, self.prompter = spec, prompter
        self.start: dict[int, float] = {}
        """By a sequence's key, its log-probability under the model that the job started from."""

    @classmethod
    def fitted(cls, spec: Any, kind: ModelKind, context: int | None) -> Any:
        """The spec with what it leaves to the model, or an error if it does not suit the model."""
        return spec

    def check(self, examples: Iterable[Example]) -> None:
        """Refuse training data that it could not learn from."""

    def one_pass(self, forward: Forward, batch: Batch) -> Tensor:
        """Of the kind that `measure` makes. A rank that has run out of examples makes these."""
        return forward(lambda network: network.scores(batch))

    def judge(self, answers: Sequence[tuple[TokenSequence, str]]) -> dict[str, float]:
        """Metrics from each example with the answer that was generated for it."""
        return {}

    @abstractmethod
    def measure(self, forward: Forward, batch: Batch) -> dict[str, float]:
        """Sums over a batch of held-out examples. They are added up over all batches and ranks."""

    @abstractmethod
    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        """The metrics, with `loss` among them."""
