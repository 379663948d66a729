"""A sweep's grid: from `--grid FIELD=A,B` to a spec for each combination."""

import json
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

from launcher.errors import InputError
from launcher.files import json_digest
from launcher.spec.job import JobSpec
from launcher.spec.loading import as_written, load_spec
from launcher.spec.section import json_or_text, shown

MOST_RUNS = 1000  # as many as a SLURM array takes by default
LONGEST_VALUE, LONGEST_NAME = 32, 160
_EXAMPLE = "as in --grid optimizer.lr=1e-4,3e-4"


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    name: str
    """Its folder's. It depends on its own values alone, so a grid can grow."""
    settings: dict[str, Any]
    spec: JobSpec


@contextmanager
def naming(settings: dict[str, Any]) -> Iterator[None]:
    """Say which combination an error is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"With {', '.join(f'{k}={shown(v)}' for k, v in settings.items())}: {error}") from None


def _axis(option: str) -> tuple[str, list[Any]]:
    field, _, text = (part.strip() for part in option.partition("="))
    parts = [part.strip() for part in text.removesuffix(",").split(",")]
    if not field or not all(parts):
        raise InputError(f"--grid {option}: write a field and its values between commas, {_EXAMPLE}.")
    with suppress(ValueError, RecursionError):
        return field, json.loads(f"[{text.removesuffix(',')}]")
    if re.search(r'[][{}"]', text):
        raise InputError(
            f"--grid {option}: lists, sections and quoted values must be JSON, and then the others must be too. Plain "
            f"values need no brackets, {_EXAMPLE}."
        )
    return field, [*map(json_or_text, parts)]


def _short(text: str, longest: int) -> str:
    """As part of a folder's name. Where something is lost, a digest keeps it apart from the others."""
    plain = re.sub(r"[^A-Za-z0-9_.,=+-]+", "-", text).strip("-.,")
    return (
        text if plain == text and len(text) <= longest else f"{plain[-longest:].lstrip('-.,')}-{json_digest(text)[:6]}"
    )


def expand_grid(spec: Path, overrides: Sequence[str], grid: Sequence[str]) -> tuple[Path, list[Cell]]:
    """The sweep's folder, which is the spec's `output_dir`, and its runs. The last field changes fastest."""
    axes = dict(map(_axis, grid))
    if len(axes) < len(grid):
        raise InputError(f"--grid names a field twice. List all its values at once, {_EXAMPLE}.")
    if (count := math.prod(map(len, axes.values()))) > MOST_RUNS:
        raise InputError(f"--grid gives {count:,} runs, and a sweep takes {MOST_RUNS:,}. Use fewer values.")
    cells: dict[str, Cell] = {}
    folders = set()
    for values in product(*axes.values()):
        settings = dict(zip(axes, values, strict=True))
        ordered = sorted(settings.items())  # which also sets a section before its fields
        name = _short(",".join(f"{field}={_short(shown(v), LONGEST_VALUE)}" for field, v in ordered), LONGEST_NAME)
        with naming(settings):
            job = load_spec(spec, [*overrides, *(f"{field}={json.dumps(value)}" for field, value in ordered)])
            if earlier := cells.get(key := json_digest(as_written(job))):
                raise InputError(f"that is the same job as {earlier.name}. Remove one of the values.")
        folders.add(job.output_dir)
        cells[key] = Cell(name, settings, job.model_copy(update={"output_dir": str(Path(job.output_dir, name))}))
    if len(folders) > 1:
        raise InputError(
            "output_dir is the sweep's folder, so it cannot depend on the grid. Add --set output_dir=runs/my-sweep. "
            "Each run gets a folder in it."
        )
    return Path(folders.pop()), list(cells.values())
