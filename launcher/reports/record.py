"""What a run was started with, and whether a job may continue it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any, Self

from launcher.errors import InputError
from launcher.files import read_versioned, write_json
from launcher.reports.run_folder import RunFolder, checkpoint_step
from launcher.spec import JobSpec, load_spec

FORMAT = 1
# These change speed, memory or what is written, and never the update. The run's length is compared as steps, and
# files by their content, through the tokens.
FREE_FIELDS = (
    *("zero.", "launch.", "checkpoint.", "evaluate.", "export.", "data.eval.", "log_level.", "output_dir."),
    *("train.micro_batch_tokens.", "train.recompute_layers.", "train.packing.", "train.epochs.", "train.max_steps."),
    *("train.fused.", "train.compile.", "data.test.", "data.on_invalid.", "objective.recompute_segments.", "trackers."),
)


@dataclass(frozen=True)
class RunRecord:
    """The facts about a run that its spec does not hold."""

    model_digest: str
    data_digest: str
    steps: int
    start_digest: str | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        if not folder.record.exists():
            raise InputError(f"{folder.path} is not a run folder: it has no {folder.record.name}.")
        return cls(**read_versioned(folder.record, FORMAT))

    def write(self, folder: RunFolder, spec: JobSpec) -> None:
        write_json(folder.spec, spec.resolved())
        write_json(folder.record, {"format": FORMAT, **asdict(self)})

    def check_continues(self, folder: RunFolder, spec: JobSpec) -> None:
        """Refuse to continue the work in `folder` if this job would train something else."""
        earlier = RunRecord.read(folder)
        before, now = dict(flatten(load_spec(folder.spec).resolved())), dict(flatten(spec.resolved()))
        changes = [
            f"{name[:-1]} was {json.dumps(before.get(name))} and is now {json.dumps(now.get(name))}"
            for name in before | now
            if before.get(name) != now.get(name) and not name.startswith(FREE_FIELDS)
        ]
        if not changes and earlier.model_digest != self.model_digest:
            changes.append(f"model.name: the files of {spec.model.name} have changed")
        if not changes and earlier.data_digest != self.data_digest:
            changes.append("data.train: its content, or the way that it is tokenised, has changed")
        if not changes and earlier.start_digest != self.start_digest:
            changes.append("method.init_from: its weights, which the objective compares with, have changed")
        # Once a run has finished, its length is open: any will do that takes back no step.
        saved = [checkpoint_step(path) for path in folder.checkpoint_folders()]
        least = max([report["steps"], *saved]) if (report := folder.finished_report()) else earlier.steps
        if not changes and self.steps < least:
            changes.append(f"train.epochs and train.max_steps gave {least} steps and now give {self.steps}")
        if changes:
            raise InputError(
                f"{folder.path} holds a run of another job:\n  " + "\n  ".join(changes) + "\n"
                "Undo the change, name another output_dir, or add --restart to move that run aside."
            )


def with_earlier_choices(spec: JobSpec) -> JobSpec:
    """What a spec leaves open stays as it was when the run began, on other hardware and on a later day too."""
    folder = RunFolder(spec.output_dir)
    if not (folder.record.exists() and folder.holds_work):
        return spec
    earlier = load_spec(folder.spec)
    if spec.train.precision == "auto":
        spec = spec.with_precision(earlier.train.precision)
    if spec.zero.config and "batch_size" not in spec.train.model_fields_set:  # the file's may depend on the ranks
        spec = spec.with_fields("train", batch_size=earlier.train.batch_size)
    kept = {name: getattr(spec.model, name) or getattr(earlier.model, name) for name in ("revision", "template_date")}
    return spec.with_fields("model", **kept) if spec.model.name == earlier.model.name else spec


def flatten(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value under its dotted name, which ends in a dot."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{name}{key}.")
    elif isinstance(value, list) and value and isinstance(value[0], dict):
        yield from flatten(dict(enumerate(value)), name)
    else:
        yield name, value
