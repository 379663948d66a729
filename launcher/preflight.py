"""Everything that can be checked and planned before a weight is loaded."""

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor

from launcher.data.cache import CachedSource, ExampleSet, cached_source
from launcher.data.formats import Format, restore_format
from launcher.data.limits import Limits
from launcher.data.prompter import ChatError, Prompter
from launcher.data.steps import Steps
from launcher.errors import InputError, listing
from launcher.export.adapter import Adapter
from launcher.export.loralib import check_expressible
from launcher.export.start import read_start
from launcher.methods import make_method
from launcher.methods.base import Setup
from launcher.models.facts import model_facts
from launcher.models.families import Family, family_of
from launcher.models.source import ModelSource, context_of
from launcher.models.weights import ReadWhole, grow_vocabulary
from launcher.plan.facts import Hardware
from launcher.plan.planner import Plan, make_plan
from launcher.plan.user_config import UserConfig
from launcher.spec import JobSpec
from launcher.spec.data import Source
from launcher.spec.launch import LaunchSpec
from launcher.spec.loading import check_files

log = logging.getLogger(__name__)


@dataclass
class Inputs:
    """A job's model, data and starting adapter. Each part is read when it is first asked for."""

    spec: JobSpec
    source: ModelSource
    start: Adapter | None = None

    @classmethod
    def of(cls, spec: JobSpec, ranks: int | None = None) -> "Inputs":
        """The result's spec has the model's commit, and the settings from `method.init_from` and `zero.config`."""
        check_files(spec.model_copy(update={"launch": LaunchSpec()}))  # only the launching machine needs the hostfile
        spec = UserConfig.read(spec.zero.config).translated(spec, ranks)
        source = ModelSource(spec.model)
        method, start = read_start(spec.method)
        return cls(spec.model_copy(update={"model": source.spec, "method": method}), source, start)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source.tokenizer, self.spec.model.template_date)

    @cached_property
    def train(self) -> ExampleSet:
        return ExampleSet([self._cached(source) for source in self.spec.data.train])

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.train, self.spec.train)

    @cached_property
    def eval(self) -> dict[str, ExampleSet]:
        return {source.label: ExampleSet([self._cached(source)]) for source in self.spec.data.eval}

    @cached_property
    def formats(self) -> list[Format]:
        return [restore_format(form, self.prompter) for form in self.train.each("form")]

    @property
    def stop_ids(self) -> list[int]:
        return list(dict.fromkeys(self.prompter.stop_id(chat=format_.chat) for format_ in self.formats))

    def added_ids(self, use: Literal["read", "predicted"]) -> list[int]:
        """The tokenizer's added tokens, special ones among them, that the training data uses in this way."""
        return sorted({id_ for ids in self.train.each(f"added_ids_{use}") for id_ in ids})

    def grow(self, family: Family, read: ReadWhole) -> set[int]:
        """Make room for every token, and return those known to need training without a look at the weights."""
        ids = {*self.source.added_ids, *(self.start.token_ids if self.start else ())}
        rows = self.source.rows_for([*ids, *self.train.each("largest_id")])
        if beyond := [str(id_) for id_ in ids if id_ >= rows]:
            raise InputError(
                f"method.init_from trained added tokens ({listing(beyond)}). List them in model.new_tokens."
            )
        self.check_eval_tokens(rows)
        return ids.union(grow_vocabulary(family, rows, read))

    def check_eval_tokens(self, rows: int) -> None:
        for name, examples in self.eval.items():
            if (largest := max(examples.each("largest_id"))) >= rows:
                token = self.source.token_names([largest])[largest]
                raise InputError(f"data.eval: {name} holds {token}, which the model has no embedding for. Remove it.")

    def plan(self, hardware: Hardware) -> Plan:
        """Tokenises the data, and tries the method on a model without weights."""
        family = family_of(self.source.skeleton())
        untrained = self.source.token_names(self.grow(family, Tensor.detach))
        method = make_method(self.spec.method)
        method.apply(family, Setup(untrained_tokens=untrained))
        if self.start:
            self.start.fitted(family.model)
        if self.spec.export.loralib_every_epoch:
            check_expressible(family.model)
        longest = max(length for examples in (self.train, *self.eval.values()) for length in examples.each("longest"))
        model = model_facts(family, longest, fusable=method.fused_path(family) is not None)
        return make_plan(self.spec, model, self.steps.facts(), hardware)

    def prepare(self, ranks: int) -> None:
        """Fill the caches, so that the job needs no network."""
        self.plan(Hardware("cuda", ranks, 1 << 40, "bf16", has_fp8=True))  # with no limit that hardware could set
        self.source.download()

    def _cached(self, source: Source) -> CachedSource:
        data, context = self.spec.data, context_of(self.source.config)
        if data.max_length and context and data.max_length > context:
            raise InputError(f"data.max_length is {data.max_length}, but the model's context is {context}. Lower it.")
        limits = Limits(max(self.source.rows, len(self.source.tokenizer)), data.max_length or context, data.overflow)
        try:
            cached = cached_source(source, self.prompter, limits)
        except ChatError as error:
            raise InputError(
                f"A plain question and answer cannot be written: {error}. Set model.chat_template."
            ) from None
        for fate in ("dropped", "truncated"):
            if count := cached.summary[fate]:
                log.warning("%s: %s %d examples of over %d tokens.", source.location, fate, count, limits.max_length)
        return cached
