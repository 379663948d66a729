"""The commands that train."""

from pathlib import Path
from typing import Annotated

import typer

from launcher import api
from launcher.cli.options import Hostfile, Nproc, Overrides, SpecFile, launch_overrides
from launcher.errors import InputError
from launcher.files import read_json
from launcher.spec import load_spec

RECIPES = Path(__file__).parents[1] / "recipes"


def train(
    spec: SpecFile,
    nproc: Nproc = None,
    hostfile: Hostfile = None,
    dev: Annotated[bool, typer.Option("--dev", help="One device, in this process, so that a debugger works.")] = False,
    restart: Annotated[bool, typer.Option("--restart", help="Move an earlier run aside and start afresh.")] = False,
    overrides: Overrides = None,
) -> None:
    """Run a job, or resume it."""
    if (hostfile and (dev or nproc)) or (dev and nproc not in (None, 1)):
        raise InputError("--dev, --nproc and --hostfile each decide how many ranks run. Give only one of them.")
    job = load_spec(spec, [*(overrides or ()), *launch_overrides(None, hostfile), *["launch.launcher=ssh"] * dev])
    api.train(job, nproc=1 if dev else nproc, restart=restart)


def demo(overrides: Overrides = None) -> None:
    """Teach a small model to answer as a ship's log, and show its answers before and after."""
    fields = read_json(RECIPES / "demo.json")
    for part in ("train", "eval"):  # the recipe's paths start at the folder that holds recipes/
        fields["data"][part] = [str(RECIPES.parent / path) for path in fields["data"][part]]
    spec = load_spec(fields, overrides or ())
    run = api.train(spec, nproc=1)

    from launcher.evaluation.tuned import load
    from launcher.methods.lora_layer import lora_layers

    prompts = read_json(RECIPES / "data" / "demo_prompts.json")
    tuned = load(run.path)
    after = tuned.generate_many(prompts, max_new_tokens=48)
    for layer in lora_layers(tuned.model).values():
        layer.scaling = 0  # which leaves the base model
    for prompt, old, new in zip(prompts, tuned.generate_many(prompts, max_new_tokens=48), after, strict=True):
        print(f"\nPrompt: {prompt}\nBefore: {' '.join(old.split())}\nAfter:  {' '.join(new.split())}")
