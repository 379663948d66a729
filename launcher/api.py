"""Training and scoring, for scripts, notebooks and the command line."""

import errno
import json
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from launcher.errors import InputError, JobError
from launcher.files import cache_folder, read_json
from launcher.importing import importing
from launcher.reports.run_folder import RunFolder
from launcher.spawn import spawn
from launcher.spawn.environment import Place, launched_place, local_rank_count
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.work import Scoring, Work
from launcher.spec import JobSpec, load_spec, plugins
from launcher.spec.launch import LaunchSpec
from launcher.spec.loading import SpecLike, check_files

if TYPE_CHECKING:
    from launcher.engine.loop import Hook

KERNEL_CACHES = {
    "TORCHINDUCTOR_CACHE_DIR": "inductor",
    "TRITON_CACHE_DIR": "triton",
    "TORCH_EXTENSIONS_DIR": "extensions",
}


class Run(dict[str, Any]):
    """A finished run's report. It also stands for the run's folder, so `load` takes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_json(RunFolder(path).report))
        self.path = path

    def __fspath__(self) -> str:
        return str(self.path)


def train(spec: SpecLike, *, nproc: int | None = None, restart: bool = False, hooks: Sequence["Hook"] = ()) -> Run:
    """Run a job to its end, or resume it. `spec` is a `JobSpec`, a mapping or a file.

    A source in it may be a `datasets.Dataset`. `hooks` run on every rank, and spawned ranks get copies of them.

    `nproc` runs that many ranks on this machine, whatever the spec's hostfile says. One rank runs in this process,
    and several are spawned. Under a launcher such as `deepspeed` or `torchrun`, this process is one of the ranks.
    Raises `InputError` for a bad spec or bad data, `Stopped` after a signal, and `JobError` for other known causes.
    """
    plugins.refuse_while_importing()
    if hooks := list(hooks) if isinstance(hooks, Iterable) else [hooks]:
        from launcher.engine.user_hooks import check_hooks

        check_hooks(hooks)
    job = load_spec(spec, [] if nproc is None else [f"launch.nproc={json.dumps(nproc)}", "launch.hostfile=null"])
    if (place := launched_place()) is None:
        check_files(job)
        RunFolder(job.output_dir).check_usable()
    elif nproc not in (None, place.local_ranks):
        raise InputError(
            f"--nproc is {nproc}, but a launcher has started this as one of {place.ranks} ranks. Drop one."
        )
    if place is None and (job.launch.spawner != "local" or local_rank_count(job.launch.nproc) > 1):
        spawn(job.launch, _with_own_code(Work.training(job, restart=restart), hooks))
    else:
        stop = StopRequest()
        with handling_stop_signals(stop.note):  # before the slow imports, during which a signal would kill the rank
            run_rank(job, place or Place(), stop, restart=restart, hooks=hooks)
    return Run(Path(job.output_dir))


def evaluate(request: Scoring, nproc: int | None = None) -> dict[str, dict[str, float]]:
    """On one rank for each GPU, or on `nproc`."""
    launch = LaunchSpec.model_validate({"nproc": nproc or "auto"})
    if (place := launched_place()) is None and local_rank_count(launch.nproc) > 1:
        with TemporaryDirectory(prefix="zerolora-") as scratch:
            spawn(launch, _with_own_code(Work.scoring(request, file := Path(scratch, "scores.json"))))
            return dict(read_json(file))
    from launcher.scoring import score

    return score(request, place or Place())


def _with_own_code(work: Work, hooks: Sequence["Hook"] = ()) -> Work:
    return replace(work, variables=work.variables | plugins.hand_over(hooks))


def run_rank(spec: JobSpec, place: Place, stop: StopRequest, *, restart: bool, hooks: Sequence["Hook"] = ()) -> None:
    folder = RunFolder(spec.output_dir)
    if place.rank == 0 and folder.is_run:  # now, as one that is put there during the slow start must count
        folder.forget_stop()
    for variable, name in KERNEL_CACHES.items():  # torch settles these while it is imported
        os.environ.setdefault(variable, str(cache_folder(name)))
    with importing():
        from launcher.job import run_job
    try:
        run_job(spec, place, stop, restart=restart, hooks=hooks or plugins.handed_hooks())
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise JobError(f"{spec.output_dir}: {error.strerror}. Make room, and the same command resumes.") from None
