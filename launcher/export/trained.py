"""Opening what a run has trained, in one process: its result, or a checkpoint."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from launcher.engine.checkpoint import MANIFEST, Checkpoint, newest_whole
from launcher.engine.ranks import Ranks
from launcher.errors import InputError
from launcher.export.description import Description
from launcher.export.folder import read_adapter
from launcher.export.serving import is_whole_model
from launcher.files import read_json
from launcher.methods import make_method
from launcher.methods.masks import Masks, Shape
from launcher.methods.setup import Setup
from launcher.models.families import family_of
from launcher.models.precision import DTYPES
from launcher.models.prunable import Prunable
from launcher.models.reshaping import cut_model
from launcher.models.source import ModelSource
from launcher.models.summaries import SUMMARY_FILE, add_summary_tokens, stored_summary_tokens
from launcher.models.weights import grow_vocabulary, trainable_parameters
from launcher.reports.run_folder import RunFolder
from launcher.spec import load_spec
from launcher.spec.job import ModelSpec
from launcher.spec.objectives import head_labels, summary_length
from launcher.state import State, Stateful

log = logging.getLogger(__name__)


@dataclass
class Blueprint(Stateful):
    """What it takes to rebuild the trained model from a checkpoint's weights."""

    name = "blueprint"

    description: Description
    chat_template: Any
    untrained_ids: list[int] | None = None
    """The tokens whose rows are trained. Found once, so that a resumed run trains the same ones."""

    shape: Shape = field(default_factory=Shape)

    def state(self) -> State:
        shape = self.shape.state()
        values = {"description": self.description.to_json(), "chat_template": self.chat_template}
        return State(values | {"untrained_ids": self.untrained_ids, **shape.values}, shape.tensors)

    def restore(self, state: State) -> None:
        self.untrained_ids = state.values["untrained_ids"]
        self.shape.restore(state)


def finished_run(folder: Path) -> RunFolder | None:
    """The run whose result `folder` is, once that run has its report."""
    run = RunFolder(folder.parent)
    return run if run.result() == folder and run.report.exists() else None


def folder_source(folder: Path, description: Description) -> ModelSource:
    """An exported whole model."""
    spec = ModelSpec(name=str(folder), trust_remote_code=description.model.trust_remote_code)
    return ModelSource(spec, labels=head_labels(description.objective))


@dataclass(frozen=True)
class Trained:
    folder: Path
    description: Description
    checkpoint: Checkpoint | None = None

    @classmethod
    def find(cls, path: Path, overrides: Sequence[str] = ()) -> Self:
        """`path` is a run folder, a checkpoint or an exported folder. A run without a result gives its checkpoint.

        Of the spec, `overrides` can change where the base model is now, and the precision on a GPU.
        """
        found = cls._find(path)
        if not overrides:
            return found
        spec = load_spec(found.as_spec(), overrides)
        if spec.method.model_dump() != found.description.method.model_dump():
            raise InputError("--set cannot change the method of a model that has been trained.")
        precision = found.description.precision if spec.train.precision == "auto" else spec.train.precision
        return replace(found, description=replace(found.description, model=spec.model, precision=precision))

    @classmethod
    def _find(cls, path: Path) -> Self:
        run = RunFolder(path)
        folder = (run.is_run and run.result()) or run.path
        if description := Description.read(folder):
            return cls(folder, description)
        folders = [folder] if (folder / MANIFEST).exists() else run.checkpoint_folders()
        if not (checkpoint := newest_whole(folders, Ranks())) or not (state := checkpoint.part(Blueprint.name)):
            raise InputError(f"{run.path} is not a run with a result or a checkpoint, nor a folder that one exported.")
        if checkpoint.folder != folder:
            log.warning("The run has no result yet, so this is %s.", checkpoint.folder)
        return cls(checkpoint.folder, Description.from_json(state.values["description"]), checkpoint)

    @property
    def step(self) -> int | None:
        """Whose weights these are. None for an export outside its run."""
        if self.checkpoint:
            return self.checkpoint.step
        return read_json(run.report)["result_step"] if (run := finished_run(self.folder)) else None

    def as_spec(self) -> dict[str, Any]:
        """As much of a spec as the weights carry."""
        stored = self.description.to_json()
        fields = {
            "model": stored["model"],
            "method": stored["method"],
            "train": {name: stored[name] for name in ("precision", "seed")},
        }
        return fields | {"objective": stored["objective"], "data": {"train": "."}, "output_dir": "."}

    @property
    def is_whole_model(self) -> bool:
        return not self.checkpoint and is_whole_model(self.folder)

    @property
    def _blueprint(self) -> dict[str, Any]:
        state = self.checkpoint and self.checkpoint.part(Blueprint.name)
        return state.values if state else {}

    @property
    def shape(self) -> Shape:
        """Of a checkpoint that was saved while a job pruned."""
        shape = Shape()
        shape.restore((self.checkpoint and self.checkpoint.part(Blueprint.name)) or State())
        return shape

    def source(self) -> ModelSource:
        """The model that the trained weights go into, with the tokenizer that was trained."""
        if self.is_whole_model:
            return folder_source(self.folder, self.description)
        if self.checkpoint:  # the template's file may have changed, or be gone
            spec = self.description.model
            source = ModelSource(spec.model_copy(update={"chat_template": None}) if spec.template_file else spec)
            source.tokenizer.chat_template = self._blueprint["chat_template"]
        else:
            source = ModelSource(self.description.model, self.folder)
        source.trained_in = DTYPES[self.description.precision]
        source.labels = head_labels(self.description.objective)
        if source.digest != self.description.model_digest:
            raise InputError(f"The files of {source.spec.name} have changed since {self.folder} was trained on them.")
        return source

    def load(self, source: ModelSource, dtype: torch.dtype | None) -> Any:
        """The trained model, on the CPU. `dtype` is the frozen base's; None keeps the stored one."""
        description = self.description
        length, summary = summary_length(description.objective), stored_summary_tokens(self.folder)
        if length and summary is None and not self.checkpoint:
            raise InputError(f"{self.folder} has lost its {SUMMARY_FILE}. Put it back, or open a checkpoint.")
        if self.is_whole_model:
            model = source.load(dtype)
            if summary is not None:
                add_summary_tokens(family_of(model), summary)
            return model
        method = make_method(description.method)
        model = source.load(method.base_dtype(dtype))
        family, shape = family_of(model), self.shape
        parts = Prunable(family) if shape.masks else None

        def apply_method(untrained_ids: list[int], stored_rows: int = 0) -> None:
            grow_vocabulary(family, max(stored_rows, source.rows_for(untrained_ids)), Tensor.detach)
            if shape.kept:
                cut_model(family, shape.kept)
            tokens = source.token_names(untrained_ids)
            method.apply(family, Setup(untrained_tokens=tokens, ranks=shape.ranks, summary_length=length))

        if self.checkpoint:
            apply_method(self._blueprint["untrained_ids"])
            parameters = trainable_parameters(model)
            self.checkpoint.check_parameters(list(parameters))
            if parts:
                Masks(family, parts).set(shape.masks, model.device)
            with self.checkpoint.reading():
                for name, parameter in parameters.items():
                    parameter.data.copy_(self.checkpoint.weight(name))
        else:
            adapter = read_adapter(self.folder)
            matrices = [family.embedding.weight] + [family.head.weight] * (not family.classifies)
            names = [n for n, p in model.named_parameters(remove_duplicate=False) if any(p is one for one in matrices)]
            apply_method(adapter.token_ids, max((len(adapter.tensors.get(name, ())) for name in names), default=0))
            adapter.load_into(model)
        if description.stop_ids:
            model.generation_config = description.generation_config(model)
        return model.eval()
