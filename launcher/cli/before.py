"""The commands that look at a job before it runs."""

import json
from itertools import islice
from typing import Annotated

import typer

from launcher.cli.options import AsJson, Nproc, Overrides, SpecFile
from launcher.errors import inert
from launcher.plan.facts import Hardware
from launcher.plan.user_config import UserConfig
from launcher.reports.run_folder import RunFolder
from launcher.spawn.environment import Place, local_rank_count
from launcher.spawn.hostfile import read_hostfile
from launcher.spec import JobSpec, load_spec
from launcher.spec.loading import check_files
from launcher.spec.schema import json_schema

PREVIEWED_EXAMPLES = 5


def validate(spec: SpecFile, overrides: Overrides = None) -> None:
    """Check a spec, and that the files it names exist."""
    job = load_spec(spec, overrides or ())
    check_files(job)
    UserConfig.read(job.zero.config).translated(job, ranks=None)
    if job.launch.hostfile:
        read_hostfile(job.launch.hostfile)
    print(f"{spec} is valid.")


def schema() -> None:
    """Print the spec's JSON schema."""
    print(json.dumps(json_schema(), indent=2))


def plan(
    spec: SpecFile,
    nproc: Nproc = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, help="Plan for this many GPUs, present or not. By default, those of launch.slurm."),
    ] = None,
    gpu_memory: Annotated[float | None, typer.Option(min=1, help="GiB on each of them. By default 80.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Show the steps, the layout, the memory per rank and the ZeRO config, without loading weights."""
    job = load_spec(spec, overrides or ())
    if "slurm" in job.launch.model_fields_set and job.launch.slurm.gpus_per_node and not nproc:
        gpus = gpus or job.launch.slurm_ranks
    slots = [*read_hostfile(job.launch.hostfile).values()] if job.launch.hostfile and not (nproc or gpus) else []
    slots = slots or [gpus or nproc or local_rank_count(job.launch.nproc)]

    from launcher.engine.device import describe_hardware, device_for
    from launcher.preflight import Inputs
    from launcher.reports.logs import logging_to_terminal

    if gpus or gpu_memory:
        hardware = Hardware("cuda", sum(slots), int((gpu_memory or 80) * 2**30), "bf16", has_flash=True, has_fp8=True)
    else:
        hardware = describe_hardware(device_for(Place()), sum(slots), max(slots))
    with logging_to_terminal():
        made = Inputs.of(job, hardware.ranks).plan(hardware)
    summary = made.summary()
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    print(f"{made.headline()}\n")
    print(f"{made.data.tokens:,} tokens an epoch, of which {made.data.supervised_tokens:,} are supervised.")
    print(f"The longest example has {made.data.longest:,}. Common prefixes save {made.data.shared:.0%} of a step.\n")
    for name, reason in made.reasons.items():
        print(f"{name:<20}{summary[name]['type'] if name == 'method' else summary[name]!s:<9} {reason}")
    print("\nEstimated memory per rank:")
    for name, size in summary["memory_per_rank"].items():
        print(f"  {name.removesuffix('_bytes'):<12}{size / 2**30:8.2f} GiB")
    print(f"\nZeRO config:\n{json.dumps(made.zero_config, indent=2)}")
    for note in made.all_notes():
        print(f"\n{note}")


def prepare(spec: SpecFile, overrides: Overrides = None) -> None:
    """Download the model and tokenise the data, so that the job needs no network."""
    prepared(load_spec(spec, overrides or ()))
    print("The model and the data are cached.")


def prepared(job: JobSpec, ranks: int | None = None, *, restart: bool = False) -> JobSpec:
    """Fill the caches, and return the spec with the commit of the model that is in them.

    With `ranks`, the job is about to be queued, and one that could not continue the run in its folder is refused.
    """
    from launcher.preflight import Inputs
    from launcher.reports.logs import logging_to_terminal

    resuming = (folder := RunFolder(job.output_dir)).holds_work and not restart
    with logging_to_terminal():
        inputs = Inputs.for_run(job, ranks, resuming=resuming)
        steps = inputs.prepare(ranks or 1).schedule.steps
    if resuming and ranks:
        inputs.record(steps, inputs.source.digest).check_continues(folder, inputs.spec)
    return job.model_copy(update={"model": inputs.spec.model})


def preview(
    spec: SpecFile,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Examples to show. By default 5, or all with --json.")
    ] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Show the training examples in file order, with the supervised tokens marked, and audit the whole data."""
    job = load_spec(spec, overrides or ())

    from rich.console import Console

    from launcher.data.audit import audit
    from launcher.data.preview import as_record, marked
    from launcher.preflight import Inputs
    from launcher.reports.logs import logging_to_terminal

    with logging_to_terminal():
        inputs = Inputs.of(job)
        inputs.corpus.read_all()
        examples = inputs.train
    console, labels = Console(soft_wrap=True), inputs.source.labels
    coloured = bool(console.color_system) and not console.no_color
    for example in islice(examples, limit or (None if as_json else PREVIEWED_EXAMPLES)):
        for sequence in example.sequences:
            if as_json:
                print(json.dumps(as_record(sequence, labels)))
            else:
                console.print(marked(sequence, example.origin, inputs.prompter, labels, coloured=coloured), end="\n\n")
    if not as_json:
        print(inert("\n".join(audit(examples, inputs.steps, inputs.corpus.scored))))
