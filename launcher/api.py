"""`train`, for scripts, notebooks and the command line."""

import gc
from pathlib import Path
from typing import Any

from launcher.files import read_json
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place, launched_place, local_rank_count
from launcher.spawn.local import spawn_local
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spec import JobSpec, load_spec
from launcher.spec.loading import SpecLike, check_files


class Run(dict[str, Any]):
    """A finished run's report. It also stands for the run's folder, so `load` takes it."""

    def __init__(self, path: Path) -> None:
        super().__init__(read_json(RunFolder(path).report))
        self.path = path

    def __fspath__(self) -> str:
        return str(self.path)


def train(spec: SpecLike, *, nproc: int | None = None, restart: bool = False) -> Run:
    """Run a job to its end, or resume it. `spec` is a `JobSpec`, a mapping or a file.

    One rank runs in this process, and several are spawned. Under a launcher such as `deepspeed` or `torchrun`, this
    process is one of the ranks. Raises `InputError` for a bad spec or bad data, `Stopped` after a signal, and
    `JobError` for other failures that have a known cause.
    """
    job = load_spec(spec, [] if nproc is None else [f"launch.nproc={nproc}"])
    place = launched_place()
    if place is None:
        check_files(job)
        RunFolder(job.output_dir).check_usable()
    if place is None and (ranks := local_rank_count(job.launch.nproc)) > 1:
        spawn_local(job, ranks, restart=restart)
    else:
        run_rank(job, place or Place(), restart=restart)
    return Run(Path(job.output_dir))


def run_rank(spec: JobSpec, place: Place, *, restart: bool, watch_parent: bool = False) -> None:
    """With `watch_parent`, the end of the process that started this one counts as a request to stop."""
    stop = StopRequest(watch_parent=watch_parent)
    with handling_stop_signals(stop.note):  # before the slow imports, during which a signal would kill the rank
        collecting = gc.isenabled()
        gc.disable()  # the imports make a million objects and no garbage
        try:
            from launcher.job import run_job
        finally:
            if collecting:
                gc.enable()

        run_job(spec, place, stop, restart=restart)
