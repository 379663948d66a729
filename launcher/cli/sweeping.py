"""The command that runs a grid."""

import sys
from typing import Annotated

import typer

from launcher.cli.options import AsJson, Hostfile, Nproc, Overrides, Restart, SpecFile, launch_overrides
from launcher.cli.watching import show_ranking
from launcher.errors import InputError
from launcher.spawn.environment import launched_place
from launcher.spawn.slurm import render_array, submit
from launcher.spec.grid import expand_grid


def sweep(
    spec: SpecFile,
    grid: Annotated[
        list[str], typer.Option(metavar="FIELD=A,B", help="A field's values, as in method.type=lora,ia3. Repeatable.")
    ],
    by: Annotated[
        str | None,
        typer.Option(help="METRIC or SET/METRIC. By default evaluate.best, the first of evaluate.metrics, or loss."),
    ] = None,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    submitting: Annotated[bool, typer.Option("--submit", help="Run as a SLURM array, by launch.slurm.")] = False,
    at_once: Annotated[int | None, typer.Option(min=1, help="The most tasks of the array that run together.")] = None,
    restart: Restart = False,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Train every combination of some fields' values, or resume that, and rank the results."""
    if sum(map(bool, (nproc, hostfile, submitting))) > 1:
        raise InputError("--nproc, --hostfile and --submit each decide where the runs go. Give only one of them.")
    if at_once and not submitting:
        raise InputError("--at-once is for --submit. Without it, the runs take turns.")
    if launched_place():
        raise InputError("A sweep starts its own ranks. Run it without torchrun, srun, mpirun or deepspeed.")
    placed = [*launch_overrides(nproc, hostfile), *["launch.hostfile=null"] * bool(nproc)]
    folder, cells = expand_grid(spec, [*(overrides or ()), *placed], grid)
    if submitting:
        render_array([cell.spec for cell in cells], folder.name)  # its refusals, before the slow part

    from launcher.reports.logs import logging_to_terminal
    from launcher.reports.page import write_sweep_page
    from launcher.sweep import prepare_sweep, run_in_turn

    with logging_to_terminal():
        made, jobs = prepare_sweep(folder, cells, by, on_slurm=submitting, restart=restart)
        if submitting and jobs:
            number = submit(render_array(jobs, folder.name, at_once))
            print(
                f"Submitted job {number}, an array of {len(jobs)}. Its output goes to zerolora-{number}_*.out. "
                f"To follow it: zerolora status {folder}",
                file=sys.stderr if as_json else sys.stdout,
            )
        error = None if submitting else run_in_turn(jobs)
    show_ranking(made, as_json=as_json)
    if made.started() and not (submitting and jobs):
        print(f"Wrote {write_sweep_page(made)}", file=sys.stderr)
    if error:
        raise error
