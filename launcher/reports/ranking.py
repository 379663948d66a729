"""A sweep's folder, and its runs in the order of their scores."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from launcher.files import read_json, read_versioned, write_json
from launcher.reports.run_folder import RunFolder
from launcher.reports.status import Status, duration, number
from launcher.spec.section import shown

SWEEP_FILE = "sweep.json"
FORMAT = 1
NOT_STARTED = "not started"


@dataclass(frozen=True)
class Standing:
    name: str
    settings: dict[str, Any]
    state: str
    cause: str | None = None
    step: int | None = None
    steps: int | None = None
    score: float | None = None
    """The result's. A run that is not finished has none."""
    trainable_parameters: int | None = None
    train_seconds: float | None = None


@dataclass(frozen=True)
class Sweep:
    folder: Path
    by: str
    """`<metric>` of each run's first set, or `<set>/<metric>`."""
    lower_is_better: bool
    runs: dict[str, dict[str, Any]]
    """The grid's values, by each run's folder."""
    measures: dict[str, str] = field(default_factory=dict)
    """A digest of how each run is scored, also of those that have left the grid."""
    steps: dict[str, int] = field(default_factory=dict)
    """Each run's length. One that is yet to be made longer still has the result of its old length."""

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / SWEEP_FILE).is_file():
            return None
        try:
            values = read_versioned(folder / SWEEP_FILE, FORMAT)
            return cls(folder.absolute(), **values)
        except (ValueError, LookupError, TypeError):  # somebody else's file of that name
            return None

    def write(self) -> None:
        values = {name: value for name, value in asdict(self).items() if name != "folder"}
        write_json(self.folder / SWEEP_FILE, {"format": FORMAT, **values})

    def ranked(self) -> list[Standing]:
        """The best first, and those without a score last."""
        sign = 1 if self.lower_is_better else -1
        return sorted(map(self._standing, self.runs), key=lambda s: math.inf if s.score is None else sign * s.score)

    def started(self) -> list[RunFolder]:
        """In the order of `ranked`."""
        return [RunFolder(self.folder / one.name) for one in self.ranked() if one.state != NOT_STARTED]

    def _standing(self, name: str) -> Standing:
        folder, settings = RunFolder(self.folder / name), self.runs[name]
        if not folder.record.exists():
            return Standing(name, settings, NOT_STARTED)
        status = Status.of(folder)
        if status.state == "finished" and status.steps != self.steps.get(name, status.steps):
            return Standing(name, settings, "stopped", None, status.step, self.steps[name])
        if status.state != "finished":
            return Standing(name, settings, status.state, status.cause, status.step, status.steps)
        report, (set_, _, metric) = read_json(folder.report), self.by.rpartition("/")
        score = status.scores.get(set_ or next(iter(status.scores), ""), {}).get(metric)
        costs = report["trainable_parameters"], report["train_seconds"]
        return Standing(name, settings, status.state, None, status.step, status.steps, score, *costs)

    def table(self) -> list[list[str]]:
        """With its header."""
        return [["", *next(iter(self.runs.values())), self.by, "trainable", "time", "state"], *self._rows()]

    def _rows(self) -> Iterator[list[str]]:
        for place, one in enumerate(self.ranked(), 1):
            settings = [*map(shown, one.settings.values())]
            if one.train_seconds is None:
                yield ["", *settings, "", "", "", one.state + (f" at {one.step}/{one.steps}" if one.steps else "")]
            else:
                results = number(one.score), f"{one.trainable_parameters:,}", duration(one.train_seconds)
                yield ["" if one.score is None else str(place), *settings, *results, one.state]

    def text(self) -> str:
        rows, ranked = self.table(), self.ranked()
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        notes = [f"{one.name}: {one.cause}" for one in ranked if one.state == "failed"]
        notes += [f"The best is {self.folder / ranked[0].name}"] * (ranked[0].score is not None)
        return "\n".join([*lines, *[""] * bool(notes), *notes])
