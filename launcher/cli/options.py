"""Arguments that several commands take."""

import json
from pathlib import Path
from typing import Annotated

import typer

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="The job's JSON or YAML file.")]
RunPath = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, a checkpoint or an exported folder.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="FIELD=VALUE", help="Override a field, as in optimizer.lr=1e-4.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON and nothing else.")]
Nproc = Annotated[int | None, typer.Option(min=1, help="Ranks on this machine. By default, one for each GPU.")]
Restart = Annotated[bool, typer.Option("--restart", help="Move what an earlier start left aside, and start afresh.")]
Hostfile = Annotated[Path | None, typer.Option(help="A file with a line `host slots=N` for each machine.")]


def launch_overrides(nproc: int | None, hostfile: Path | None) -> list[str]:
    settings = {"launch.nproc": nproc, "launch.hostfile": hostfile and str(hostfile)}
    return [f"{name}={json.dumps(value)}" for name, value in settings.items() if value]
