"""A first spec: from a look at the model and the data, or from a recipe."""

import json
import re
from collections.abc import Sequence
from copy import deepcopy
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.errors import InputError, listing, suggest
from launcher.files import read_json
from launcher.spec import load_spec
from launcher.spec.loading import check_files, overridden
from launcher.spec.objectives import ClassificationSpec
from launcher.spec.schema import json_schema

if TYPE_CHECKING:
    from launcher.data.guessing import Roles
    from launcher.preflight import Inputs

RECIPES = Path(__file__).parents[1] / "recipes"
SCHEMA = "zerolora.schema.json"
FEWEST_TO_HOLD_OUT, MOST_HELD_OUT = 20, 500
SMALL_EXAMPLES = 2000  # below this, one epoch at the usual batch size is too few steps to learn from
SHOWN_CLASSES = 30
Fields = dict[str, Any]


def recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(RECIPES.glob("*.json"))}


def recipe(name: str) -> Fields:
    """Its paths to the data that ships with it hold wherever zerolora is installed."""
    files = recipes()
    if (stem := Path(name).name.lower().removesuffix(".json")) not in files:
        raise InputError(f'--recipe: there is no recipe "{name}". {suggest(stem, files)}')

    def located(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: located(item) for key, item in value.items() if key != "$schema"}
        if isinstance(value, list):
            return [*map(located, value)]
        return str(RECIPES.parent / value) if str(value).startswith("recipes/") else value

    return dict(located(read_json(files[stem])))


def from_recipe(name: str, model: str | None, overrides: Sequence[str]) -> tuple[Fields, list[str]]:
    """The spec, and what to tell the user."""
    fields = recipe(name)
    if model:
        fields["model"] = {key: value for key, value in fields["model"].items() if key != "revision"} | {"name": model}
    spec = load_spec(fields := overridden(fields, overrides))
    try:
        check_files(spec)
    except InputError as error:
        return fields, [f"Before it can run: {error}"]
    return fields, []


def from_data(
    model: str, data: str, held_out: str | None, roles: "Roles", overrides: Sequence[str]
) -> tuple[Fields, list[str]]:
    """The spec, and what to tell the user. It has been planned, so its data is tokenised and it will start."""
    from launcher.data.guessing import source_settings
    from launcher.models.source import ModelSource
    from launcher.plan.facts import Hardware
    from launcher.reports.logs import logging_to_terminal

    stem = re.sub(r"[^\w-]+", "-", Path(data).name.partition(".")[0]).strip("-") or "first"
    folders = (f"runs/{stem}" + f"-{number}" * (number > 1) for number in count(1))
    sources = {part: [{"path": path}] for part, path in (("train", data), ("eval", held_out)) if path}
    least = {"model": {"name": model}, "data": sources, "output_dir": next(f for f in folders if not Path(f).exists())}
    spec = load_spec(fields := overridden(least, overrides))
    check_files(spec)
    classifying = ModelSource(spec.model).kind == "encoder" or spec.objective.type == "classification"
    for part in sources:
        source, written = getattr(spec.data, part)[0], _first_source(fields, part)
        if not source.columns:
            written |= source_settings(source, roles, classifying=classifying)

    with logging_to_terminal("error"):  # what is worth a warning comes again below
        inputs, notes = _readable(fields)
    notes = [*_described(inputs), *notes]
    rows, chosen = len(inputs.train.keys("whole_key")), fields["data"]
    if not {"eval", "eval_fraction"} & chosen.keys() and rows >= FEWEST_TO_HOLD_OUT:
        chosen["eval_fraction"] = float(f"{min(0.1, MOST_HELD_OUT / rows):.1g}")
    if len(inputs.train) < SMALL_EXAMPLES:
        fields["train"] = {"batch_size": 8, "epochs": 3} | fields.get("train", {})
    fields["output_dir"] = fields.pop("output_dir")
    with logging_to_terminal("warning"):
        inputs = _inputs(fields)
        steps = inputs.plan(Hardware.without_limits(1)).schedule.steps
    scored = sum(map(len, inputs.corpus.eval.values()))
    notes.append(f"It takes {steps:,} steps on {len(inputs.train):,} examples, and scores {scored or 'no'} others.")
    return fields, notes


def _first_source(fields: Fields, part: str) -> Fields:
    """In its long form, whatever `--set` has put there."""
    sources = fields["data"][part] if isinstance(fields["data"][part], list) else [fields["data"][part]]
    fields["data"][part] = [one if isinstance(one, dict) else {"path": one} for one in sources]
    first: Fields = fields["data"][part][0]
    return first


def _inputs(fields: Fields) -> "Inputs":
    from launcher.preflight import Inputs

    inputs = Inputs.of(load_spec(fields))
    inputs.corpus.read_all()
    return inputs


def _readable(fields: Fields) -> tuple["Inputs", list[str]]:
    """Where a minority of the rows would stop the job, let `fields` leave them out."""
    try:
        return _inputs(fields), []
    except InputError as error:
        refusal = error
    lenient = deepcopy(fields)
    lenient["data"] = {"on_invalid": "drop", "overflow": "drop"} | lenient["data"]
    try:
        inputs = _inputs(lenient)
    except InputError:
        raise refusal from None
    sources = [part.cached for examples in (inputs.train, *inputs.corpus.scored.values()) for part in examples.parts]
    if any(one.summary["invalid"] + one.summary["too_long"] > len(one) for one in sources):
        raise refusal
    notes = []
    for name, fate in (("on_invalid", "invalid"), ("overflow", "too_long")):
        if dropped := sum(one.summary[fate] for one in dict.fromkeys(sources)):
            fields["data"][name] = "drop"
            notes.append(f'data.{name} is "drop", which leaves out {dropped:,} of the rows.')
    first = next(error for one in sources for error in one.rejected())
    return inputs, [*notes, f"The first is {first}"]


def _described(inputs: "Inputs") -> list[str]:
    cached = inputs.train.parts[0].cached
    used = [f'"{old}" as its {new}' for old, new in cached.source.renamed.items() if not new.startswith("unused ")]
    unused = [name.removeprefix("unused ") for name in cached.summary["unused_columns"]]
    notes = [f"The format is {cached.summary['format']}{', with ' * bool(used)}{' and '.join(used)}."]
    if isinstance(objective := inputs.spec.objective, ClassificationSpec):
        notes.append(f"The {len(objective.names):,} classes are {listing(objective.names, SHOWN_CLASSES)}.")
    return notes + [f"These columns are not trained on: {', '.join(unused)}."] * bool(unused)


def check_free(path: Path) -> None:
    if path.name == SCHEMA or path.suffix.lower() not in (".json", ".yaml", ".yml"):
        raise InputError(f"{path} cannot be the spec's name. Give one such as job.json or job.yaml, and --data FILE.")
    if path.exists() or path.is_symlink():
        raise InputError(f"{path} exists already. Name another file, as in `zerolora init other.json ...`.")


def write_spec(path: Path, fields: Fields) -> list[str]:
    """With the schema beside it, for editors. Returns what to tell the user."""
    import yaml

    if path.suffix.lower() == ".json":
        text = json.dumps({"$schema": f"./{SCHEMA}"} | fields, indent=2, ensure_ascii=False) + "\n"
    else:
        body = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True)
        text = f"# yaml-language-server: $schema=./{SCHEMA}\n{body}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("x", encoding="utf-8") as file:
        file.write(text)
    schema, current = path.with_name(SCHEMA), json.dumps(json_schema(), indent=2) + "\n"
    if not schema.exists():
        schema.write_text(current, encoding="utf-8")
    is_stale = schema.read_bytes() != current.encode()
    return [f"{schema} differs from this version's schema. `zerolora schema` prints that."] * is_stale
