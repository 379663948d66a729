"""The one place that assembles a job from its parts."""

import logging
import shutil
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from launcher.data.batch import pack
from launcher.data.cutting import Cutter
from launcher.engine.backend import read_whole, sharded_loading
from launcher.engine.checkpoint import Checkpoint, newest_whole
from launcher.engine.device import describe_hardware, device_for, peak_memory_bytes, using_device
from launcher.engine.engine import Engine
from launcher.engine.guard import OverflowGuard
from launcher.engine.hooks import LogMetrics, ShowProgress, StopOnRequest
from launcher.engine.loop import Hook, Progress, run_loop
from launcher.engine.ranks import Ranks, joined
from launcher.engine.saving import SaveCheckpoints
from launcher.errors import InputError, Stopped
from launcher.evaluation.loss import Evaluate
from launcher.export.description import Description
from launcher.export.formats import RESULTS
from launcher.export.loralib import ExportEveryEpoch
from launcher.export.trained import Blueprint, folder_source
from launcher.files import write_json
from launcher.methods import make_method
from launcher.methods.base import Setup
from launcher.methods.token_rows import untrained_ids
from launcher.models.families import family_of
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.models.probe import Probe, excerpt, probe_batch
from launcher.models.source import ModelSource
from launcher.models.weights import count_parameters
from launcher.objectives import OBJECTIVES
from launcher.plan.facts import Hardware
from launcher.plan.planner import Plan
from launcher.preflight import Inputs
from launcher.reports.logs import logging_to_file, logging_to_terminal
from launcher.reports.metrics import finite
from launcher.reports.record import RunRecord, with_earlier_precision
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place
from launcher.spawn.signals import StopRequest
from launcher.spec import JobSpec
from launcher.spec.methods import LoraSpec
from launcher.state import Stateful
from launcher.version import VERSION

log = logging.getLogger(__name__)

LIBRARIES = ("torch", "deepspeed", "transformers", "loralib")


def run_job(spec: JobSpec, place: Place, stop: StopRequest, *, restart: bool = False) -> None:
    """Run this rank's part of a job, from its checks to its report."""
    device, folder = device_for(place), RunFolder(spec.output_dir)
    with ExitStack() as stack:
        stack.enter_context(using_device(device, place, tf32=spec.train.tf32))
        ranks = stack.enter_context(joined(place, device, timedelta(minutes=spec.launch.timeout_minutes)))
        if ranks.is_first:
            stack.enter_context(logging_to_terminal("info" if spec.log_level == "debug" else spec.log_level))
        job = Job(spec if restart else with_earlier_precision(spec, folder), place, device, ranks)
        if ranks.on_first(lambda: job.claim_folder(stack, restart=restart)):
            log.info("%s is finished already. To go on, raise train.epochs or train.max_steps.", folder.path)
            return
        with ranks.together():
            stack.enter_context(logging_to_file(folder.logs, ranks.rank, spec.log_level))
        job.run(stop)


class Job:
    def __init__(self, spec: JobSpec, place: Place, device: torch.device, ranks: Ranks) -> None:
        """Checks and plans, without a change to the run folder."""
        self.started = time.monotonic()
        self.device, self.ranks, self.folder = device, ranks, RunFolder(spec.output_dir)
        own = describe_hardware(device, place.ranks, place.local_ranks)
        # Every rank must come to the same plan, so all plan for the one with the least memory.
        hardware = Hardware(**min(ranks.gather(asdict(own)), key=lambda facts: facts["memory_bytes"]))
        ranks.on_first(self.folder.check_usable)
        with ranks.together():
            self.inputs = Inputs.of(spec)
            self.plan: Plan = self.inputs.plan(hardware)
        spec = self.inputs.spec
        self.spec = spec.model_copy(update={"train": spec.train.model_copy(update={"precision": self.plan.precision})})
        self.model_digest = ranks.on_first(lambda: self.inputs.source.digest)
        if len({*ranks.gather(self.inputs.train.digest)}) > 1:
            raise InputError("data.train: the ranks read different data. Give every machine the same files.")
        self.method = make_method(self.spec.method)
        self.objective = OBJECTIVES[self.spec.objective.type]()

    def claim_folder(self, stack: ExitStack, *, restart: bool) -> bool:
        """On rank 0. Returns whether the run in the folder is finished already."""
        folder, record = self.folder, RunRecord(self.model_digest, self.inputs.train.digest, self.plan.schedule.steps)
        stack.enter_context(folder.claimed())
        if restart and folder.record.exists():
            log.info("The earlier run is now in %s.", folder.move_aside())
        if folder.holds_work:
            record.check_continues(folder, self.spec)
            if (report := folder.finished_report()) and report["steps"] == record.steps:
                return True
            if not folder.checkpoint_folders():
                raise InputError(
                    f"{folder.path} has a result, but no checkpoint to go on from. Add --restart to move it aside, or "
                    "name it as method.init_from in a new run."
                )
        needed, free = 3 * 4 * self.plan.model.trainable_parameters, shutil.disk_usage(folder.path).free
        if free < needed:
            raise InputError(f"output_dir: one checkpoint needs {needed:,} bytes, and {folder.path} has {free:,} free.")
        record.write(folder, self.spec)
        write_json(folder.zero_config, self.plan.zero_config)
        folder.stop_file.unlink(missing_ok=True)
        return False

    def run(self, stop: StopRequest) -> None:
        spec, inputs, plan = self.spec, self.inputs, self.plan
        if not plan.fits:
            log.warning("The job may not fit in memory. `zerolora plan` shows what it needs.")
        description = Description(
            spec.model, self.model_digest, spec.method, plan.precision, inputs.formats[0].form, inputs.stop_ids
        )
        progress, guard = Progress(plan.schedule), OverflowGuard(fp16=plan.precision == "fp16")
        blueprint = Blueprint(description)
        evaluate = Evaluate(inputs.eval, spec.evaluate.every_steps, self.objective, plan.layout.micro_batch_tokens)
        hooks = self._hooks(evaluate, stop)
        parts: list[Stateful] = [progress, guard, blueprint, self.method, self.objective, *hooks]
        # Last, so that a checkpoint holds all that the other hooks did in its step.
        hooks.append(SaveCheckpoints(spec.checkpoint, self.folder, parts, self.ranks))

        checkpoint = newest_whole([Path(p) for p in self.ranks.on_first(self._checkpoint_paths)], self.ranks)
        if checkpoint:
            log.info("Resuming from %s.", checkpoint.folder)
            _restore(parts, checkpoint)
        network = self._network(blueprint)
        engine = Engine(network, spec.optimizer, plan.zero_config, self.ranks, guard, pack([excerpt(inputs.train[0])]))
        try:
            self._probe(engine)
            if checkpoint:
                self._restore_parameters(engine, checkpoint)
            cutter = Cutter(network.path.packing, plan.layout.micro_batch_tokens, self.ranks.rank, self.ranks.count)
            steps = inputs.steps.prepared(progress.step + 1, plan.schedule.steps, cutter)
            setup_seconds = time.monotonic() - self.started
            run_loop(engine, self.objective, steps, hooks, progress, spec.train.seed)
            if not progress.finished:
                raise Stopped(
                    f"Stopped by {progress.stop_reason} after step {progress.step}. The same command resumes."
                )
            guard.check_learnt(progress.step)
        finally:
            engine.close()

        report = self._report(network, progress, guard, evaluate) | {"setup_seconds": setup_seconds}
        result = RESULTS[spec.method.type](
            self.folder.path,
            network.model,
            inputs.source.tokenizer,
            description,
            lambda folder: self._load(folder_source(folder, spec.model)),
            self.ranks,
        )
        report |= {"runtime_seconds": time.monotonic() - self.started}
        self.ranks.on_first(lambda: write_json(self.folder.report, finite(report)))
        log.info("The result is in %s.", result)

    def _checkpoint_paths(self) -> list[str]:
        return [str(folder) for folder in self.folder.checkpoint_folders()]

    def _hooks(self, evaluate: Evaluate, stop: StopRequest) -> list[Hook]:
        hooks = [evaluate, LogMetrics(self.folder), StopOnRequest(stop, self.folder)]
        if self.spec.export.loralib_every_epoch and isinstance(self.spec.method, LoraSpec):
            hooks.append(ExportEveryEpoch(self.folder.path / "loralib", self.spec.method))
        if self.ranks.is_first:
            hooks.append(ShowProgress())
        return hooks

    def _load(self, source: ModelSource) -> nn.Module:
        dtype = self.method.base_dtype(DTYPES[self.plan.precision])
        with self.ranks.together(), sharded_loading(self.plan.zero_config, dtype):
            return source.load(dtype)

    def _network(self, blueprint: Blueprint) -> Network:
        inputs, family = self.inputs, family_of(self._load(self.inputs.source))
        known = inputs.grow(family, read_whole)
        if blueprint.untrained_ids is None:
            found = untrained_ids(family, inputs.control_ids, inputs.stop_ids, read_whole)
            blueprint.untrained_ids = self.ranks.gather(sorted(known.union(found)))[0]
        if untrained := inputs.source.token_names(blueprint.untrained_ids or ()):
            log.info("The model has not learnt %s, so their embeddings are trained too.", ", ".join(untrained.values()))
        self.method.apply(family, Setup(self.spec.train.seed, untrained, read_whole))
        if inputs.start:
            inputs.start.load_into(family.model)
        network = Network(family.model, DTYPES[self.plan.precision], self.device, dropout=self.spec.model.dropout)
        network.recompute(self.plan.layout.recompute_layers)
        return network

    def _probe(self, engine: Engine) -> None:
        batch = probe_batch(self.inputs.train[0], self.inputs.source.rows)
        probe = Probe(engine.network, engine.forward, batch, self.ranks.all)
        if reason := probe.choose_path(
            self.plan.packing, self.plan.kernels, self.method.fused_path(engine.network.family)
        ):
            if self.spec.train.packing != "auto":
                raise InputError(f'train.packing is "{self.plan.packing}", but {reason}. Set it to "auto".')
            packing = engine.network.path.packing
            self.plan = replace(self.plan, packing=packing, reasons=self.plan.reasons | {"packing": reason})
        self.plan = replace(self.plan, kernels=engine.network.path.kernels)
        self.ranks.on_first(lambda: write_json(self.folder.plan, self.plan.summary()))
        log.info("%s", self.plan.headline())

    def _restore_parameters(self, engine: Engine, checkpoint: Checkpoint) -> None:
        checkpoint.check_parameters(list(engine.parameters))
        engine.prime(self.objective)
        state = engine.optimizer_state()
        for name, parameter in engine.parameters.items():
            state.write(parameter, checkpoint.parameter(name))

    def _report(self, network: Network, progress: Progress, guard: OverflowGuard, evaluate: Evaluate) -> dict[str, Any]:
        return {
            "steps": progress.step,
            "skipped_steps": guard.skipped,
            "trainable_parameters": count_parameters(network, trainable_only=True),
            "total_parameters": count_parameters(network),
            "eval": evaluate.final,
            "eval_before": evaluate.before,
            "samples_seen": progress.samples_seen,
            "tokens_seen": progress.tokens_seen,
            "train_seconds": progress.step_seconds,
            "tokens_per_second": progress.tokens_seen / progress.step_seconds,
            "samples_per_second": progress.samples_seen / progress.step_seconds,
            "peak_memory_bytes": max(self.ranks.gather(peak_memory_bytes(self.device))),
            "ranks": self.ranks.count,
            "path": network.path.name,
            "versions": {"zerolora": VERSION} | {library: version(library) for library in LIBRARIES},
        }


def _restore(parts: Sequence[Stateful], checkpoint: Checkpoint) -> None:
    for part in parts:
        if state := checkpoint.part(part.name):
            part.restore(state)
