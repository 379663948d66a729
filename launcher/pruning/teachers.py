"""What a model that is being pruned learns from: itself as it was, or another model."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch
from torch import Tensor

from launcher.data.batch import Batch
from launcher.errors import InputError
from launcher.export.description import FILE
from launcher.export.trained import Trained
from launcher.files import file_digest, json_digest
from launcher.methods.masks import Masks
from launcher.models.families import SHAPE, Family, family_of
from launcher.models.network import Network
from launcher.models.probe import Probe
from launcher.models.source import ModelSource
from launcher.models.weights import whole_shape
from launcher.reports.run_folder import RunFolder
from launcher.spec.job import ModelSpec

Teacher = Callable[[], AbstractContextManager[Network]]


@dataclass
class Snapshot:
    """The trainable weights and masks of an earlier step. With the student's frozen weights, that step's model."""

    weights: dict[str, Tensor] = field(default_factory=dict)
    masks: dict[str, Tensor] = field(default_factory=dict)
    loss: float | None = None

    @contextmanager
    def standing_in(self, network: Network, masks: Masks, own_masks: dict[str, Tensor]) -> Iterator[Network]:
        self.weights = {name: weight.to(network.device) for name, weight in self.weights.items()}
        names = {id(parameter): name for name, parameter in network.model.named_parameters()}
        # An attribute hides a parameter from the module's code, and leaves it where DeepSpeed looks for it.
        places = [
            (vars(module), key, self.weights[names[id(parameter)]])
            for module in network.model.modules()
            for key, parameter in module._parameters.items()
            if parameter is not None and parameter.requires_grad
        ]
        for attributes, key, weight in places:
            attributes[key] = weight
        masks.set(self.masks, network.device)
        try:
            with network.evaluating():
                yield network
        finally:
            masks.set(own_masks, network.device)
            for attributes, key, _ in places:
                del attributes[key]


class OtherModel:
    """`prune.teacher`. Each rank holds it whole."""

    def __init__(self, name: str, student: ModelSource) -> None:
        path = Path(name).expanduser()
        try:
            is_ours = RunFolder.around(path) or (path / FILE).exists()
            self._trained = Trained.find(path) if is_ours else None
            self._source = self._trained.source() if self._trained else ModelSource(ModelSpec(name=name))
        except InputError as error:
            raise InputError(f"prune.teacher: {str(error).removeprefix('model.name: ')}") from None
        source = self._source
        if not self._trained and student.labels:
            source.labels = [label for _, label in sorted(source.config.id2label.items())]
            if all(label.startswith("LABEL_") for label in source.labels) and len(source.labels) == len(student.labels):
                source.labels = student.labels
        differences = {
            "kind of model": source.kind != student.kind,
            "vocabulary": source.tokenizer.get_vocab() != student.tokenizer.get_vocab(),
            "list of classes": [*map(str.lower, source.labels or ())] != [*map(str.lower, student.labels or ())],
        }
        if different := [what for what, differs in differences.items() if differs]:
            raise InputError(f"prune.teacher: {name} has another {different[0]} than the model. Name one like it.")

    @property
    def digest(self) -> str:
        files = sorted(self._trained.folder.glob("*.safetensors")) if self._trained else []
        return json_digest([self._source.digest, *map(file_digest, files)])

    def check_width(self, width: int) -> None:
        if self._source.config.hidden_size != width or getattr(self._source.config, SHAPE, None):
            raise InputError('prune.teacher is not as wide as the model. Set prune.distill to "logits".')

    def download(self) -> None:
        self._source.download()

    def open(self, student: Network, sample: Batch) -> Teacher:
        dtype = student.dtype
        model = self._trained.load(self._source, dtype) if self._trained else self._source.load(dtype)
        if not self._trained and model.new_parameters:
            raise InputError("prune.teacher has no trained head for classes. Name a run, or a tuned classifier.")
        if _outputs(family_of(model)) != _outputs(student.family):
            raise InputError("prune.teacher has a head of another size than the model's. Name one like it.")
        network = Network(model.requires_grad_(False).to(student.device), dtype, student.device)
        kernels = replace(student.path.kernels, fused=False, recompute_layers=0)
        with torch.no_grad():
            reason = Probe(network, network, sample, training=False).choose_path("packed", kernels)
        if reason:
            raise InputError(f"prune.teacher: {reason}. Name another.")
        return lambda: nullcontext(network)


def _outputs(family: Family) -> int:
    return whole_shape(family.head.weight)[0]
