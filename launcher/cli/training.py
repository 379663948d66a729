"""The commands that write a spec, and that train."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from launcher import api
from launcher.cli import starter
from launcher.cli.options import Hostfile, Nproc, Overrides, Restart, SpecFile, launch_overrides
from launcher.errors import InputError, inert
from launcher.files import read_json
from launcher.spec import load_spec

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def init(
    spec: Annotated[Path, typer.Argument(metavar="[SPEC]", help="A new JSON or YAML file.")] = Path("job.json"),
    data: Annotated[str | None, typer.Option(metavar="PATH", help="The file, folder or glob to train on.")] = None,
    model: Annotated[str | None, typer.Option(help=f"A hub name or a folder. By default {FIRST_MODEL}.")] = None,
    held_out: Annotated[
        str | None, typer.Option("--eval", metavar="PATH", help="Rows to score. By default, a share of the data.")
    ] = None,
    prompt: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN", help="The column with the prompt. Give it twice for two.")
    ] = None,
    answer: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column with the answer.")] = None,
    label: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column with the class.")] = None,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Copy this recipe, in place of --data.")] = None,
    overrides: Overrides = None,
) -> None:
    """Write a spec that suits your data, or copy a recipe. Nothing is overwritten."""
    starter.check_free(spec)
    if recipe and (data or held_out or prompt or answer or label):
        raise InputError("--recipe brings its own data. To change that, add --set data.train=FILE.")
    if recipe:
        fields, notes = starter.from_recipe(recipe, model, overrides or ())
    elif data:
        from launcher.data.guessing import Roles

        roles = Roles(tuple(prompt or ()), answer, label)
        fields, notes = starter.from_data(model or FIRST_MODEL, data, held_out, roles, overrides or ())
    else:
        raise InputError(f"Give --data FILE, or --recipe with one of {', '.join(starter.recipes())}.")
    notes += starter.write_spec(spec, fields)
    following = [f"  zerolora {command} {shlex.quote(str(spec))}" for command in ("preview", "train")]
    print(inert("\n".join([*notes, f"Wrote {spec}. Next:", *following])))


def train(
    spec: SpecFile,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    dev: Annotated[bool, typer.Option("--dev", help="One device, in this process, so that a debugger works.")] = False,
    restart: Restart = False,
    overrides: Overrides = None,
) -> None:
    """Run a job, or resume it."""
    if (hostfile and (dev or nproc)) or (dev and nproc not in (None, 1)):
        raise InputError("--dev, --nproc and --hostfile each decide how many ranks run. Give only one of them.")
    job = load_spec(spec, [*(overrides or ()), *launch_overrides(None, hostfile), *["launch.launcher=ssh"] * dev])
    api.train(job, nproc=1 if dev else nproc, restart=restart)


def demo(overrides: Overrides = None) -> None:
    """Teach a small model to answer as a ship's log, and show its answers before and after."""
    run = api.train(load_spec(starter.recipe("demo"), overrides or ()), nproc=1)

    from launcher.evaluation.tuned import load
    from launcher.methods.lora_layer import lora_layers

    prompts = read_json(starter.RECIPES / "data" / "demo_prompts.json")
    tuned = load(run.path)
    after = tuned.generate_many(prompts, max_new_tokens=48)
    for layer in lora_layers(tuned.model).values():
        layer.scaling = 0  # which leaves the base model
    for prompt, old, new in zip(prompts, tuned.generate_many(prompts, max_new_tokens=48), after, strict=True):
        print(f"\nPrompt: {prompt}\nBefore: {' '.join(old.split())}\nAfter:  {' '.join(new.split())}")
