"""The checkpoint format, and reading it.

A checkpoint is a manifest and safetensors files. Each tensor is whole, and is stored under
`parameters/<name>/<"weight" or an optimizer key>` or `parts/<part>/<name>`, so nothing in it depends on the layout.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from launcher.engine.optimizer import WEIGHT
from launcher.engine.ranks import Ranks
from launcher.errors import InputError, JobError, listing
from launcher.files import file_digest, read_versioned
from launcher.models.network import HELPER
from launcher.state import State

log = logging.getLogger(__name__)

FORMAT = 1
MANIFEST = "manifest.json"
OPEN_FILES = 4


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._manifest: dict[str, Any] = read_versioned(folder / MANIFEST, FORMAT)
        self._open: Callable[[str], Any] = self._open_anew
        self._groups: dict[str, dict[str, str]] = {}
        for file, entry in self._manifest["files"].items():
            for key in entry["tensors"]:
                kind, owner, name = key.split("/", 2)
                self._groups.setdefault(f"{kind}/{owner}", {})[name] = file

    @property
    def step(self) -> int:
        return int(self._manifest["step"])

    @property
    def parameter_names(self) -> list[str]:
        return [group.removeprefix("parameters/") for group in self._groups if group.startswith("parameters/")]

    @contextmanager
    def reading(self) -> Iterator[None]:
        """For many tensors in a row. To open a file reads its whole index, so the latest few stay open inside."""
        self._open = lru_cache(OPEN_FILES)(self._open_anew)
        try:
            yield
        finally:
            self._open = self._open_anew

    def parameter(self, name: str) -> dict[str, Tensor]:
        """The weight and its optimizer state."""
        return self._tensors(f"parameters/{name}")

    def weight(self, name: str) -> Tensor:
        return self._tensor(f"parameters/{name}", WEIGHT)

    def part(self, name: str) -> State | None:
        values = self._manifest["parts"].get(name)
        return None if values is None else State(values, self._tensors(f"parts/{name}"))

    def check_parameters(self, names: list[str]) -> None:
        """A helper's come and go."""
        if different := sorted(one for one in {*names} ^ {*self.parameter_names} if not one.startswith(HELPER)):
            raise JobError(f"{self.folder} and the model do not train the same parameters: {listing(different)}.")

    def damage(self, ranks: Ranks) -> str | None:
        """What is wrong with this rank's share of the files."""
        for name, entry in list(self._manifest["files"].items())[ranks.rank :: ranks.count]:
            if not (self.folder / name).exists():
                return f"{name} is missing"
            if file_digest(self.folder / name) != entry["xxh3_128"]:
                return f"{name} does not match its checksum"
        return None

    def _tensors(self, group: str) -> dict[str, Tensor]:
        return {name: self._tensor(group, name) for name in self._groups.get(group, {})}

    def _tensor(self, group: str, name: str) -> Tensor:
        return self._open(self._groups[group][name]).get_tensor(f"{group}/{name}")

    def _open_anew(self, file: str) -> Any:
        return safe_open(self.folder / file, "pt")


def newest_whole(folders: list[Path], ranks: Ranks) -> Checkpoint | None:
    """The first of `folders` that is whole. None only if there are no folders. Every rank must make the call."""
    problems = []
    for folder in folders:
        with ranks.together():
            try:
                damage = Checkpoint(folder).damage(ranks)
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                damage = f"{MANIFEST} is missing or damaged"
        if not (damage := next(filter(None, ranks.gather(damage)), None)):
            return Checkpoint(folder)
        problems.append(f"{folder}: {damage}")
        log.warning("Passing over %s.", problems[-1])
    if problems:
        raise InputError(
            "No checkpoint is whole:\n  " + "\n  ".join(problems) + "\nPut a copy back, or start afresh with --restart."
        )
    return None
