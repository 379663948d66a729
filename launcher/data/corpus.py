"""All the data of a job. Each part is tokenised when it is first asked for."""

import json
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.data.cache import CachedSource, cached_source
from launcher.data.formats import restore_format
from launcher.data.formats.base import Format
from launcher.data.limits import Limits
from launcher.data.prompter import Prompter
from launcher.data.sets import ExampleSet, overlap
from launcher.errors import InputError
from launcher.files import drafting
from launcher.spec.data import HELD_OUT, DataSpec, Source, plain
from launcher.spec.objectives import AnyObjective

log = logging.getLogger(__name__)

_MEANINGFUL = ("system", "context", "history", "tools", "messages", "conversations", "choices", "options")


class Corpus:
    def __init__(self, spec: DataSpec, prompter: Prompter, limits: Limits, task: AnyObjective) -> None:
        self._spec, self._prompter, self._limits, self._task = spec, prompter, limits, task
        self._read: dict[int, CachedSource] = {}

    def read_all(self) -> None:
        """So that one error covers the bad rows of every source."""
        self._cached(list(self._spec.sources.values()))

    @cached_property
    def _training(self) -> tuple[ExampleSet, ExampleSet | None]:
        whole = ExampleSet.of(self._cached(self._spec.train))
        return whole.split(self._spec.eval_fraction) if self._spec.eval_fraction else (whole, None)

    @property
    def train(self) -> ExampleSet:
        return self._training[0]

    @cached_property
    def eval(self) -> dict[str, ExampleSet]:
        held_out = self._training[1] if self._spec.eval_fraction else None
        return self._by_name(self._spec.eval) | ({HELD_OUT: held_out} if held_out else {})

    @cached_property
    def test(self) -> dict[str, ExampleSet]:
        return self._by_name(self._spec.test)

    @property
    def scored(self) -> dict[str, ExampleSet]:
        """Under names for messages."""
        parts = {"data.eval": self.eval, "data.test": self.test}
        return {f"{name} ({part})": examples for part, sets in parts.items() for name, examples in sets.items()}

    @cached_property
    def formats(self) -> list[Format]:
        """Of the training sources."""
        return [restore_format(form, self._prompter, self._task) for form in self.train.each("form")]

    def stop_ids(self, examples: ExampleSet) -> list[int]:
        """The tokens that end its answers."""
        if self._limits.layout == "class":
            return []
        usual = [self._prompter.stop_id(chat=chat) for chat in examples.each("chat")]
        return list(dict.fromkeys([*usual, *(id_ for ids in examples.each("stop_ids") for id_ in ids)]))

    def check_texts(self, trained: dict[str, Any], sets: Mapping[str, ExampleSet]) -> None:
        """A model that reads pairs of texts must not be given single ones, nor the reverse."""
        wanted = trained.get("columns")
        for name, form in ((name, form) for name, examples in sets.items() for form in examples.each("form")):
            if wanted and len(form.get("columns", wanted)) != len(wanted):
                found, needed = (" and ".join(columns) for columns in (form["columns"], wanted))
                raise InputError(f'{name} has {found}, but the model reads {needed}. Give it the same "columns".')

    def check_overlap(self, watched: ExampleSet | None) -> None:
        """`watched` is the set that picks the best checkpoint."""
        for name, examples in self.test.items() if watched else ():
            if watched and 2 * overlap(examples, watched, "whole_key") > len(examples.keys("whole_key")):
                raise InputError(
                    f"evaluate.best would be chosen on the rows of {name} in data.test. Name other rows in data.eval, "
                    "or set data.eval_fraction in its place."
                )
        for name, examples in self.scored.items():
            if count := overlap(examples, self.train, "whole_key"):
                log.warning("%d rows of %s are also trained on, so its scores will look too good.", count, name)

    def write_dropped(self, path: Path) -> None:
        """No file if no row was dropped."""
        sources = [cached for cached in self._read.values() if cached.summary["too_long"] or cached.summary["invalid"]]
        if not sources:
            path.unlink(missing_ok=True)
            return
        with drafting(path) as draft, draft.open("w", encoding="utf-8") as file:
            for error in (error for cached in sources for error in cached.rejected()):
                origin = error.origin
                print(json.dumps({"file": origin.file, origin.unit: origin.row, "reason": error.problem}), file=file)
        log.info("The dropped rows are listed in %s.", path)

    def _by_name(self, sources: Sequence[Source]) -> dict[str, ExampleSet]:
        return {cached.source.label: ExampleSet.of([cached]) for cached in self._cached(sources)}

    def _cached(self, sources: Sequence[Source]) -> list[CachedSource]:
        problems = []
        for source in (source for source in sources if id(source) not in self._read):
            try:
                cached = self._read[id(source)] = cached_source(source, self._prompter, self._limits, self._task)
            except InputError as error:
                problems.append(str(error))
                continue
            counts = {
                f"dropped %d examples of over {self._limits.max_length} tokens": cached.summary["too_long"],
                "dropped %d rows that cannot be used": cached.summary["invalid"],
                "truncated %d examples that are too long": cached.index["was_cut"].sum(),
            }
            for fate in (fate % count for fate, count in counts.items() if count):
                log.warning("%s: %s.", source.location, fate)
            if (
                self._prompter.tokenizer.unk_token_id in cached.summary["predicted_ids"]
                and self._limits.layout == "apart"
            ):
                log.warning(
                    "%s: some answers hold characters that this model's tokenizer cannot write.", source.location
                )
            if unused := [name for name in cached.summary["unused_columns"] if plain(name) in _MEANINGFUL]:
                log.warning("%s: its format does not use %s. A template can.", source.location, ", ".join(unused))
        if problems:
            raise InputError("\n".join(dict.fromkeys(problems)))
        return [self._read[id(source)] for source in sources]
