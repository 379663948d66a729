"""The commands for clusters."""

from pathlib import Path
from typing import Annotated

import typer

from launcher.cli.before import prepared
from launcher.cli.options import Hostfile, Nproc, Overrides, Restart, SpecFile, launch_overrides
from launcher.errors import InputError, JobError
from launcher.reports.run_folder import RunFolder
from launcher.reports.trackers import check_trackers
from launcher.spawn.slurm import render_script, submit
from launcher.spec import load_spec


def slurm(
    spec: SpecFile,
    submitting: Annotated[bool, typer.Option("--submit", help="Cache the model and the data, then submit.")] = False,
    restart: Restart = False,
    overrides: Overrides = None,
) -> None:
    """Print a batch script that saves and continues across time limits, or submit it."""
    job = load_spec(spec, overrides or ())
    if restart and not submitting:
        raise InputError("--restart is for --submit: a script would start afresh each time that it is requeued.")
    if not submitting:
        print(render_script(job), end="")
        return
    (folder := RunFolder(job.output_dir)).check_usable()
    check_trackers(job)
    script = render_script(prepared(job, job.launch.slurm_ranks, restart=restart), offline=True)
    if restart and folder.is_run:
        from launcher.claim import move_aside
        from launcher.reports.logs import logging_to_terminal

        with logging_to_terminal(), folder.claimed():
            move_aside(folder, job)
    folder.forget_stop()
    number = submit(script)
    print(f"Submitted job {number}. Its output goes to zerolora-{number}.out.")


def doctor(
    spec: Annotated[Path | None, typer.Argument(help="A spec, for its launch section and its output_dir.")] = None,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    overrides: Overrides = None,
) -> None:
    """Check versions, devices, disks, a hostfile's machines, and one all-reduce."""
    from launcher.doctor import checks

    nothing = {"model": {"name": "none"}, "data": {"train": "."}, "output_dir": "."}
    job = load_spec(spec or nothing, [*(overrides or ()), *launch_overrides(nproc, hostfile)])
    failed = []
    for subject, check in checks(job.launch, Path(job.output_dir)):
        try:
            print(f"ok      {subject}: {check()}", flush=True)
        except JobError as error:
            print(f"FAILED  {subject}: {error}", flush=True)
            failed.append(subject)
    if failed:
        raise JobError(f"These checks failed: {', '.join(failed)}.")
