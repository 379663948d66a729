"""A sweep: checking and preparing all its runs, and then running them here or handing them to SLURM."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from launcher.claim import move_aside
from launcher.errors import InputError, JobError, Stopped, listing
from launcher.evaluation.evaluator import check_scorable
from launcher.files import json_digest
from launcher.preflight import Inputs
from launcher.reports.ranking import SWEEP_FILE, Sweep
from launcher.reports.run_folder import NOT_CONTENT, RunFolder
from launcher.reports.trackers import check_trackers
from launcher.reports.trackers.tracking import catch_up
from launcher.spawn import spawn
from launcher.spawn.work import Work
from launcher.spec import JobSpec, load_spec
from launcher.spec.grid import Cell, naming

log = logging.getLogger(__name__)

PER_TOKEN = ("loss", "perplexity", "token_accuracy")


def _ranked_by(cells: Sequence[Cell], by: str | None) -> str:
    evaluate = cells[0].spec.evaluate
    by = by or evaluate.best or next(iter(evaluate.metrics), "loss")
    for cell in cells:
        if not cell.spec.data.eval_names:
            raise InputError("A sweep ranks its runs by held-out data. Set data.eval, or data.eval_fraction=0.05.")
        try:
            checked = load_spec(cell.spec, [f"evaluate.best={by}"]).evaluate
        except InputError as error:
            raise InputError(f"--by {by}: {str(error).partition('evaluate.best: ')[2]}") from None
        if checked.answer_metrics != cell.spec.evaluate.answer_metrics:
            raise InputError(f"--by {by}: the runs do not score that. Add it to evaluate.metrics.")
    return str(checked.best)


class _Prepared(NamedTuple):
    job: JobSpec
    """With its model's commit."""
    steps: int
    is_finished: bool
    measure: str
    ranked_set: str
    """These two are digests: of how the run is scored, and of the set that ranks it."""


def _prepared(job: JobSpec, by: str, ranks: int | None, *, restart: bool) -> _Prepared:
    folder = RunFolder(job.output_dir)
    folder.check_usable()
    check_trackers(job)
    resuming = folder.holds_work and not restart
    inputs = Inputs.for_run(job, ranks, resuming=resuming)
    steps, spec, sets = inputs.prepare(ranks or 1).schedule.steps, inputs.spec, inputs.corpus.eval
    ranking = spec.evaluate.model_copy(update={"best": by})
    watched = sets[ranking.watched(sets)]
    try:
        check_scorable(ranking, spec.objective, sets, watched)
    except InputError as error:
        raise InputError(str(error).replace("evaluate.best", "--by")) from None
    if resuming:
        inputs.record(steps, inputs.source.digest).check_continues(folder, spec)
    measure = [spec.evaluate.model_dump(mode="json"), [(name, examples.digest) for name, examples in sets.items()]]
    finished = resuming and folder.report_for(steps) is not None
    return _Prepared(
        job.model_copy(update={"model": spec.model}), steps, finished, json_digest(measure), watched.digest
    )


def prepare_sweep(
    folder: Path, cells: Sequence[Cell], by: str | None, *, on_slurm: bool, restart: bool
) -> tuple[Sweep, list[JobSpec]]:
    """The sweep, and the jobs that are to be started. Nothing in the folder changes until all have passed."""
    earlier, by = Sweep.read(folder), _ranked_by(cells, by)
    names = sorted({entry.name for entry in folder.glob("*")} - NOT_CONTENT - {f".{SWEEP_FILE}.draft"})
    if not earlier and (names or folder.is_file()):
        raise InputError(
            f"output_dir: {folder} is not a sweep's folder, and is in use ({listing(names) or 'as a file'}). Name a "
            "new or empty one, as with --set output_dir=runs/my-sweep."
        )
    measures, runs = earlier.measures if earlier else {}, dict[str, _Prepared]()
    for cell in cells:
        with naming(cell.settings):
            ranks = cell.spec.launch.slurm_ranks if on_slurm else None
            runs[cell.name] = one = _prepared(cell.spec, by, ranks, restart=restart)
            if one.is_finished and measures.get(cell.name, one.measure) != one.measure:
                raise InputError(
                    "that run is finished, and data.eval or evaluate has changed since, so its scores cannot be "
                    "ranked with new ones. Undo the change, name another output_dir, or add --restart."
                )
    if len({one.ranked_set for one in runs.values()}) > 1 and by.rpartition("/")[2] in PER_TOKEN:
        log.warning("The runs' held-out tokens differ, so %s may not compare them fairly. Consider --by.", by)
    jobs = [one.job for one in runs.values() if not one.is_finished]
    for job in jobs:
        if (run := RunFolder(job.output_dir)).is_run and restart:
            with run.claimed():
                move_aside(run, job)
        run.forget_stop()
    lower_is_better = cells[0].spec.evaluate.model_copy(update={"best": by}).lower_is_better
    measures |= {name: one.measure for name, one in runs.items()}
    steps = {name: one.steps for name, one in runs.items()}
    (sweep := Sweep(folder, by, lower_is_better, {cell.name: cell.settings for cell in cells}, measures, steps)).write()
    for job in (one.job for one in runs.values() if one.is_finished and one.job.trackers):
        with (run := RunFolder(job.output_dir)).claimed():
            catch_up(run, job.trackers)
    busy = {one.name for one in sweep.ranked() if one.state == "running"} if on_slurm else set()
    return sweep, [job for job in jobs if Path(job.output_dir).name not in busy]


def run_in_turn(jobs: Sequence[JobSpec]) -> JobError | None:
    """Each in processes of its own, so that one that crashes takes no other with it. Returns what went wrong."""
    failed = []
    for number, job in enumerate(jobs, 1):
        log.info("Run %d of %d: %s", number, len(jobs), name := Path(job.output_dir).name)
        try:
            spawn(job.launch, Work.training(job))
        except Stopped as stop:
            return stop
        except JobError as error:
            log.warning("%s failed: %s", name, error)
            failed.append(name)
    return JobError(f"These runs failed: {listing(failed)}. The same command tries them again.") if failed else None
