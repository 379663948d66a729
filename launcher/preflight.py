"""Everything that can be checked and planned before a weight is loaded."""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

from torch import Tensor

from launcher.data.corpus import Corpus
from launcher.data.limits import DEFAULT_BLOCK_TOKENS, Limits, layout_for
from launcher.data.prompter import Prompter
from launcher.data.sets import ExampleSet
from launcher.data.steps import Steps
from launcher.data.survey import resolved_objective
from launcher.errors import InputError, listing
from launcher.evaluation.evaluator import check_scorable
from launcher.export.adapter import Adapter
from launcher.export.loralib import check_expressible
from launcher.export.start import read_start
from launcher.export.whole_model import tensor_digest
from launcher.files import cache_folder, json_digest
from launcher.methods import make_method
from launcher.methods.budget import within_budget
from launcher.methods.setup import Setup
from launcher.models.facts import model_facts
from launcher.models.families import Family, family_of
from launcher.models.prunable import Prunable
from launcher.models.source import ModelSource
from launcher.models.summaries import stored_summary_tokens
from launcher.models.weights import ReadWhole, grow_vocabulary
from launcher.objectives import OBJECTIVES, make_objective
from launcher.plan.facts import Hardware
from launcher.plan.planner import Plan, make_plan
from launcher.plan.user_config import UserConfig
from launcher.pruning.checks import Pruning
from launcher.reports.record import RunRecord, with_earlier_choices
from launcher.spec import JobSpec
from launcher.spec.launch import LaunchSpec
from launcher.spec.loading import check_files
from launcher.spec.objectives import SftSpec, head_labels, summary_length
from launcher.version import VERSION


@dataclass
class Inputs:
    """A job's model, data and starting adapter. Each part is read when it is first asked for."""

    spec: JobSpec
    source: ModelSource
    start: Adapter | None = None
    budget_reason: str | None = None
    pruning: Pruning | None = None
    """Set by `plan`."""

    @classmethod
    def of(cls, spec: JobSpec, ranks: int | None = None) -> "Inputs":
        """The result's spec has the model's commit, and the settings from `method.init_from` and `zero.config`."""
        check_files(spec.model_copy(update={"launch": LaunchSpec()}))  # only the launching machine needs the hostfile
        spec = UserConfig.read(spec.zero.config).translated(spec, ranks)
        source = ModelSource(spec.model)
        method, start, earlier = read_start(spec.method)
        known = [source.config.id2label[index] for index in sorted(source.config.id2label or {})]
        objective = resolved_objective(spec, source.kind, known, earlier)
        objective = OBJECTIVES[objective.type].fitted(objective, source.kind, source.context)
        source.labels, source.seed = head_labels(objective), spec.train.seed
        inputs = cls(
            spec.model_copy(update={"model": source.spec, "method": method, "objective": objective}), source, start
        )
        return inputs._sized() if method.budget else inputs

    @classmethod
    def for_run(cls, spec: JobSpec, ranks: int | None, *, resuming: bool) -> "Inputs":
        """A resumed run keeps what its first start chose, so its batch size no longer depends on the ranks."""
        return cls.of(with_earlier_choices(spec)) if resuming else cls.of(spec, ranks)

    def _sized(self) -> "Inputs":
        source, context = self.source, self.source.context or DEFAULT_BLOCK_TOKENS

        def skeleton() -> Family:
            grow_vocabulary(family := family_of(source.skeleton()), source.rows_for(source.added_ids), Tensor.detach)
            return family

        setup = Setup(untrained_tokens=source.token_names(source.added_ids))
        longest_root = max(1, context - (self.spec.data.max_length or context // 2))
        method, reason = within_budget(self.spec.method, skeleton, setup, longest_root)
        return replace(self, spec=self.spec.model_copy(update={"method": method}), budget_reason=reason)

    @cached_property
    def prompter(self) -> Prompter:
        return Prompter(self.source.tokenizer, self.spec.model.template_date, self.source.kind)

    def setup(self, untrained_ids: Iterable[int], read: ReadWhole = Tensor.detach) -> Setup:
        setup = Setup(self.spec.train.seed, self.source.token_names(untrained_ids), read, self.prompter.encode)
        if not (length := summary_length(self.spec.objective)):
            return setup
        stored = None if self.spec.model.random_weights else stored_summary_tokens(self.source.folder)
        if stored is not None and len(stored) != length:
            raise InputError(f"objective.summary_length is {length}, but model.name has {len(stored)}. Use that.")
        words = self.prompter.encode(getattr(self.spec.objective, "init_text", None) or "")
        start = (words or [self.prompter.stop_id(chat=False)]) if stored is None else stored
        return replace(setup, summary_length=length, summary_start=start)

    @cached_property
    def start_digest(self) -> str | None:
        """Of `method.init_from`, if the objective compares with the model that the job starts from."""
        if not self.start or not OBJECTIVES[self.spec.objective.type].needs_start:
            return None
        return json_digest({name: tensor_digest(tensor) for name, tensor in self.start.tensors.items()})

    def start_folder(self, model_digest: str, precision: str) -> Path:
        """For what the model that the job starts from says of the data."""
        spec, start = self.spec, self.start_digest
        model = spec.model.model_dump(mode="json", exclude={"name"})
        # LoRA starts as the base itself, whatever its settings.
        method = (
            None
            if spec.method.type in ("lora", "full") and not start
            else [spec.method.model_dump(mode="json"), spec.train.seed]
        )
        return cache_folder("start") / json_digest([VERSION, model_digest, model, method, start, precision])

    @cached_property
    def corpus(self) -> Corpus:
        data, context = self.spec.data, self.source.context
        vocabulary = max(self.source.rows, len(self.source.tokenizer))
        if self.spec.objective.reads_in_segments:
            limits = Limits(vocabulary, data.max_length or sys.maxsize, data.overflow, data.on_invalid)
            return Corpus(data, self.prompter, limits, SftSpec())
        root = self.spec.method.root_length
        room = context and context - root
        if room is not None and max(2, data.max_length or 0) > room:
            less = f" less the {root} positions of method.length" * bool(root)
            raise InputError(
                f"data.max_length is {data.max_length}, but the model's context is {context}{less}. Lower it."
            )
        layout = layout_for(self.source.kind, self.spec.objective)
        limits = Limits(
            vocabulary, data.max_length or room, data.overflow, data.on_invalid, bool(data.max_length), layout
        )
        return Corpus(data, self.prompter, limits, self.spec.objective)

    @property
    def train(self) -> ExampleSet:
        return self.corpus.train

    @cached_property
    def steps(self) -> Steps:
        return Steps(self.train, self.spec.train)

    def added_ids(self, use: Literal["read", "predicted"]) -> list[int]:
        """The tokenizer's added tokens, special ones among them, that the training data uses in this way."""
        return sorted({id_ for ids in self.train.each(f"{use}_ids") for id_ in ids})

    def grow(self, family: Family, read: ReadWhole, sets: Mapping[str, ExampleSet] | None = None) -> set[int]:
        """Make room for every token, and return those known to need training without a look at the weights.

        With `sets`, the training data is not read, and only those must fit.
        """
        ids = {*self.source.added_ids, *(self.start.token_ids if self.start else ())}
        rows = self.source.rows_for([*ids, *(() if sets else self.train.each("largest_id"))])
        if beyond := [str(id_) for id_ in ids if id_ >= rows]:
            raise InputError(
                f"method.init_from trained added tokens ({listing(beyond)}). List them in model.new_tokens."
            )
        self.check_tokens(sets or self.corpus.scored, rows)
        return ids.union(grow_vocabulary(family, rows, read))

    def check_tokens(self, sets: Mapping[str, ExampleSet], rows: int) -> None:
        for name, examples in sets.items():
            if (largest := max(examples.each("largest_id"))) >= rows:
                token = self.source.token_names([largest])[largest]
                raise InputError(f"{name} holds {token}, which the model has no embedding for. Remove it.")

    def plan(self, hardware: Hardware) -> Plan:
        """Tokenises the data, and tries the method on a model without weights."""
        corpus, evaluate = self.corpus, self.spec.evaluate
        corpus.read_all()
        watched = corpus.eval[evaluate.watched(corpus.eval)] if evaluate.best else None
        corpus.check_texts(corpus.train.each("form")[0], {"data.train": corpus.train} | corpus.scored)
        corpus.check_overlap(watched)
        make_objective(self.spec.objective, self.prompter).check(self.train)
        check_scorable(evaluate, self.spec.objective, corpus.scored, watched)
        family = family_of(self.source.skeleton())
        method, parts = make_method(self.spec.method), Prunable(family) if self.spec.prune else None
        method.apply(family, self.setup(self.grow(family, Tensor.detach)))
        if self.start:
            self.start.fitted(family.model)
        if self.spec.export.loralib_every_epoch:
            check_expressible(family.model)
        longest = max(examples.longest().tokens for examples in (self.train, *corpus.scored.values()))
        model = model_facts(
            family, self.spec.objective.held_tokens(longest), fusable=method.fused_path(family) is not None
        )
        plan = make_plan(self.spec, model, self.steps.facts(), hardware)
        if parts:
            self.pruning = Pruning.of(self.spec, self.source, parts, plan)
        return replace(plan, reasons=plan.reasons | {"method": self.budget_reason}) if self.budget_reason else plan

    def digests(self) -> tuple[str, str | None]:
        """Of the model, and of `prune.teacher`. It reads their files."""
        teacher = self.pruning and self.pruning.teacher
        return self.source.digest, teacher.digest if teacher else None

    def record(self, steps: int, model_digest: str) -> RunRecord:
        return RunRecord(model_digest, self.train.digest, steps, self.start_digest)

    def prepare(self, ranks: int) -> Plan:
        """Fill the caches, so that the job needs no network."""
        plan = self.plan(Hardware.without_limits(ranks))
        self.download()
        return plan

    def download(self) -> None:
        self.source.download()
        if self.pruning and self.pruning.teacher:
            self.pruning.teacher.download()
