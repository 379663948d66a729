"""What travels with the weights in an exported folder."""

from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from pydantic import TypeAdapter, ValidationError
from transformers import GenerationConfig

from launcher.errors import InputError
from launcher.files import read_versioned, write_json
from launcher.spec.job import ModelSpec, TrainPrecision
from launcher.spec.loading import explain
from launcher.spec.methods import AnyMethod, MethodSpec
from launcher.spec.objectives import ObjectiveSpec, SftSpec

FORMAT = 1
FILE = "zerolora.json"


def lasting_settings(method: AnyMethod) -> dict[str, Any]:
    """Those that a job which starts from the method's weights takes over."""
    return method.model_dump(mode="json", exclude={"dropout", "init_from", "budget", "lr_ratio", "init_text"})


def own_stop_ids(model: Any) -> list[int]:
    """Those of the model's generation config."""
    own = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return [id_ for id_ in (own if isinstance(own, list) else [own]) if id_ is not None]


@dataclass(frozen=True)
class Description:
    """What zerolora needs to open an export, beyond what the stock formats hold."""

    model: ModelSpec
    model_digest: str
    method: MethodSpec
    precision: TrainPrecision
    form: dict[str, Any]
    """How a prompt is written for the trained model."""
    stop_ids: list[int]
    objective: ObjectiveSpec = field(default_factory=SftSpec)
    seed: int = 0
    start_digest: str | None = None
    """Of `method.init_from`, where the objective compares with the model that the job started from."""

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> Self:
        try:
            return TypeAdapter(cls).validate_python(values)
        except ValidationError as error:
            raise InputError(f"The trained model cannot be opened:\n{explain(error, values)}") from None

    def to_json(self) -> dict[str, Any]:
        return dict(TypeAdapter(type(self)).dump_python(self, mode="json"))

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / FILE).exists():
            return None
        values = read_versioned(folder / FILE, FORMAT)
        return cls.from_json(values)

    def generation_config(self, model: Any) -> Any:
        """The model's own, with the trained stop tokens among those that end generation."""
        config = deepcopy(getattr(model, "generation_config", None) or GenerationConfig())
        config.eos_token_id = list(dict.fromkeys([*self.stop_ids, *own_stop_ids(model)]))
        config._from_model_config = False  # or transformers derives it from config.json again
        return config

    def write(self, folder: Path, model: Any, tokenizer: Any) -> None:
        write_json(folder / FILE, {"format": FORMAT, **self.to_json()})
        tokenizer.save_pretrained(folder)
        if self.stop_ids:  # save_pretrained would refuse the contradictory settings that many published models have
            self.generation_config(model).to_json_file(folder / "generation_config.json")
