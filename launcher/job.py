"""The one place that assembles a job from its parts."""

import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from datetime import timedelta
from functools import partial
from itertools import chain
from pathlib import Path

import torch

from launcher.builder import Builder
from launcher.claim import claim
from launcher.data.batch import pack
from launcher.ending import Ending, PrunedEnding
from launcher.engine.backend import deepspeed
from launcher.engine.checkpoint import Checkpoint, newest_whole
from launcher.engine.device import (
    describe_hardware,
    device_for,
    save_buffer_bytes,
    using_device,
)
from launcher.engine.engine import Engine
from launcher.engine.guard import OverflowGuard
from launcher.engine.hooks import LogMetrics, ShowProgress
from launcher.engine.loop import Hook, Progress, run_loop
from launcher.engine.ranks import Ranks, joined
from launcher.engine.saving import CatchUp, SaveCheckpoints
from launcher.engine.stopping import Stopping
from launcher.engine.usage import Usage
from launcher.engine.user_hooks import wrapped
from launcher.errors import InputError, JobError, Stopped
from launcher.evaluation.evaluator import Evaluator
from launcher.evaluation.hook import Evaluate
from launcher.evaluation.runner import Runner
from launcher.evaluation.start import score_start
from launcher.export.description import Description
from launcher.export.loralib import ExportEveryEpoch
from launcher.export.trained import Blueprint
from launcher.files import write_json
from launcher.methods import make_method
from launcher.models.families import family_of
from launcher.models.probe import excerpt
from launcher.objectives import make_objective
from launcher.objectives.base import Objective
from launcher.plan.facts import Hardware
from launcher.preflight import Inputs
from launcher.pruning.checks import Pruning
from launcher.pruning.hook import Prune, Services
from launcher.pruning.objective import WhilePruning
from launcher.reports.logs import logging_to_file, logging_to_terminal
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place
from launcher.spawn.signals import StopRequest
from launcher.spec import JobSpec
from launcher.spec.job import TrainPrecision
from launcher.spec.methods import LoraSpec
from launcher.state import Stateful

log = logging.getLogger(__name__)

TIMEOUT_MARGIN = timedelta(minutes=1)  # so that a hang ends with the watchdog's stacks, not with a collective's error


def run_job(
    spec: JobSpec, place: Place, stop: StopRequest, *, restart: bool = False, hooks: Sequence[Hook] = ()
) -> None:
    """Run this rank's part of a job, from its checks to its report."""
    folder = RunFolder(spec.output_dir)
    with ExitStack() as stack:
        ranks = stack.enter_context(joined(place, timedelta(minutes=spec.launch.timeout_minutes) + TIMEOUT_MARGIN))
        with ranks.together():
            device = device_for(place)
            stack.enter_context(using_device(device, place, tf32=spec.train.tf32))
        if ranks.is_first:
            stack.enter_context(logging_to_terminal("info" if spec.log_level == "debug" else spec.log_level))
        job = Job(spec, place, device, ranks, stop, resuming=not restart and ranks.on_first(lambda: folder.holds_work))
        if claim(folder, job.spec, job.builder.plan, job.record, ranks, stack, restart=restart):
            with ranks.together():
                stack.enter_context(logging_to_file(folder.logs, ranks.rank, spec.log_level))
            job.run(hooks)


class Job:
    def __init__(
        self, spec: JobSpec, place: Place, device: torch.device, ranks: Ranks, stop: StopRequest, *, resuming: bool
    ) -> None:
        """Checks and plans, without a change to the run folder."""
        self.started = time.monotonic()
        self.place, self.device, self.ranks = place, device, ranks
        self.folder = RunFolder(spec.output_dir)
        own = describe_hardware(device, place.ranks, place.local_ranks)
        # Every rank must come to the same plan, so all plan for the one with the least memory.
        hardware = Hardware(**min(ranks.gather(asdict(own)), key=lambda facts: facts["memory_bytes"]))
        ranks.on_first(self.folder.check_usable)
        with ranks.together(), stop.interruptible():
            self.inputs = inputs = Inputs.for_run(spec, ranks.count, resuming=resuming)
            plan = inputs.plan(hardware)
            digests = inputs.digests() if ranks.is_first else None
            inputs.download()
        if len({*ranks.gather(inputs.train.digest)}) > 1:
            raise InputError("data.train: the ranks read different data. Give every machine the same files.")
        model_digest, teacher_digest = ranks.gather(digests)[0]
        self.spec = spec = inputs.spec.with_precision(plan.precision)
        self.record = inputs.record(plan.schedule.steps, model_digest)

        self.task = make_objective(spec.objective, inputs.prompter)
        self.progress, self.guard = Progress(plan.schedule), OverflowGuard(fp16=plan.precision == "fp16")
        self.stopping, self.usage = Stopping(stop, self.folder, ranks, 60 * spec.launch.timeout_minutes), Usage()
        corpus = inputs.corpus
        stop_ids = corpus.stop_ids(corpus.train)
        evaluator = Evaluator(spec.evaluate, self.task, inputs.prompter, lambda own: corpus.stop_ids(own) + stop_ids)
        self.evaluate = Evaluate(corpus.eval, evaluator, self.folder.predictions, self.stopping.check)
        method, blueprint = make_method(spec.method), self._blueprint(plan.precision, stop_ids)
        self.builder = Builder(inputs, plan, method, blueprint, device, ranks, stop, self.stopping.check)

        self.objective: Objective = self.task
        self.first_hooks: list[Hook] = []
        self.ending = Ending(spec, self.folder, self.builder, self.progress, self.usage, self.started)
        if inputs.pruning:
            self._add_pruning(inputs.pruning, teacher_digest)

    def _blueprint(self, precision: TrainPrecision, stop_ids: list[int]) -> Blueprint:
        inputs, spec, tokenizer = self.inputs, self.spec, self.inputs.source.tokenizer
        if any(format_.chat for format_ in inputs.corpus.formats):  # a base model's is exported once it is trained
            tokenizer.chat_template = inputs.prompter.template.source
        description = Description(
            spec.model,
            self.record.model_digest,
            spec.method,
            precision,
            inputs.train.each("form")[0],
            stop_ids,
            spec.objective,
            spec.train.seed,
            inputs.start_digest,
        )
        return Blueprint(description, tokenizer.chat_template)

    def _add_pruning(self, pruning: Pruning, teacher_digest: str | None) -> None:
        objective = self.objective = WhilePruning(self.task, with_layers=pruning.spec.distils == "layers")
        alive, inputs = self.stopping.reason, self.inputs
        services = Services(
            rebuild=partial(self.builder.rebuild, objective),
            batches=lambda engine, step: inputs.steps.step(step, objective.cutter(engine.cutter)).batches,
            held_out_loss=partial(self.evaluate.held_out_loss, alive),
            base=lambda: family_of(inputs.source.load(None)),
            keep_alive=alive,
        )
        prune = Prune(pruning, self.builder.blueprint.shape, objective, self.spec.train.seed, teacher_digest, services)
        self.first_hooks, self.ending = [prune], PrunedEnding(**vars(self.ending), prune=prune)

    def run(self, users: Sequence[Hook]) -> None:
        builder, spec, progress, objective = self.builder, self.spec, self.progress, self.objective
        for note in builder.plan.all_notes():
            log.warning("%s", note)
        self.ranks.on_first(lambda: self.inputs.corpus.write_dropped(self.folder.dropped_rows))
        builder.hooks, parts = self._hooks_and_parts(users)
        if checkpoint := self._checkpoint():
            log.info("Resuming from %s.", checkpoint.folder)
            for part in parts:
                if state := checkpoint.part(part.name):
                    part.restore(state)
        deepspeed()  # before the watchdog, as a cold import from a network file system must not look like a hang
        network, config, budget = builder.first(), builder.plan.zero_config, builder.plan.layout.micro_batch_tokens
        filler = replace(pack(map(excerpt, self.inputs.train[0].sequences)), is_made_up=True)
        with (
            self.stopping.watching(),
            closing(Engine(network, spec.optimizer, config, self.ranks, self.guard, filler, budget)) as engine,
        ):
            del network  # a hook may have the engine go on with another
            builder.settle(engine, objective)
            self.ranks.on_first(lambda: write_json(self.folder.plan, builder.plan.summary()))
            log.info("%s", " ".join(filter(None, [builder.plan.headline(), self.inputs.budget_reason])))
            if self.task.needs_start:  # now, before a checkpoint replaces the weights
                self._score_start(engine)
            if checkpoint:
                self._restore(engine, checkpoint)
            setup_seconds = time.monotonic() - self.started
            cutter = objective.cutter(engine.cutter)
            steps = self.inputs.steps.prepared(progress.step + 1, progress.schedule.steps, cutter)
            run_loop(engine, objective, steps, builder.hooks, progress, spec.train.seed)
            self._go_to_result(engine)
            tested = self.evaluate.score(self.inputs.corpus.test, engine, "test")
        scores = {"eval": self.evaluate.of_result, "eval_before": self.evaluate.before, "test": tested}
        self.ending.write(
            engine.network, {**scores, "skipped_steps": self.guard.skipped, "setup_seconds": setup_seconds}
        )

    def _go_to_result(self, engine: Engine) -> None:
        """After the loop, give the engine the weights of the result, or raise why there is none."""
        progress = self.progress
        if progress.stop_reason:
            raise Stopped(f"Stopped by {progress.stop_reason} after step {progress.step}. The same command resumes.")
        self.guard.check_learnt(progress.step)
        if progress.is_provisional:
            raise JobError(f"A hook ended the run at step {progress.step}, in mid-pruning. Resume it without that.")
        if progress.best_step not in (None, progress.step):
            if not (best := self._checkpoint(f"step-{progress.best_step}")):
                raise JobError(f"The best checkpoint, step-{progress.best_step}, is gone. Unset evaluate.best.")
            self._restore(engine, best)

    def _restore(self, engine: Engine, checkpoint: Checkpoint) -> None:
        with checkpoint.reading():
            engine.restore(checkpoint, self.objective, self.stopping.check)

    def _hooks_and_parts(self, users: Sequence[Hook]) -> tuple[list[Hook], list[Stateful]]:
        hooks = [*self.first_hooks, self.evaluate, *wrapped(users, self.evaluate.after_step)]
        hooks += [self.usage, LogMetrics(self.folder)]
        if self.spec.export.loralib_every_epoch and isinstance(self.spec.method, LoraSpec):
            hooks.append(ExportEveryEpoch(self.folder.path / "loralib", self.spec.method))
        if self.ranks.is_first:
            hooks.append(ShowProgress())
        parts = [self.progress, self.guard, self.builder.blueprint, self.builder.method, self.task, *hooks]
        buffer_bytes = save_buffer_bytes(self.device, self.place.local_ranks)
        saver = SaveCheckpoints(self.spec.checkpoint, self.folder, parts, self.ranks, buffer_bytes)
        # The saver goes last, so that a checkpoint holds all that the other hooks did in its step.
        return [CatchUp(saver), *hooks, self.stopping, saver], parts

    def _checkpoint(self, name: str | None = None) -> Checkpoint | None:
        """The newest whole one, or the one of that name."""
        folders = self.ranks.on_first(lambda: [str(folder) for folder in self.folder.checkpoint_folders()])
        return newest_whole([Path(folder) for folder in folders if name in (None, Path(folder).name)], self.ranks)

    def _score_start(self, engine: Engine) -> None:
        inputs, schedule, done = self.inputs, self.progress.schedule, self.progress.step
        coming = (one for number in range(done + 1, schedule.steps + 1) for one in inputs.steps.examples(number))
        examples = chain(
            inputs.train if schedule.steps - done >= schedule.steps_per_epoch else coming,
            *inputs.corpus.scored.values(),
        )
        folder = inputs.start_folder(self.record.model_digest, self.builder.plan.precision)
        self.task.start = score_start(Runner.of(engine, self.stopping.check), examples, folder)
