"""The job spec, and its smaller sections."""

import re
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, JsonValue, field_validator, model_validator

from launcher.spec.data import DataSpec
from launcher.spec.evaluate import EvaluateSpec
from launcher.spec.launch import LaunchSpec
from launcher.spec.methods import LoraSpec, MethodSpec
from launcher.spec.objectives import ObjectiveSpec, SftSpec
from launcher.spec.prune import PruneSpec
from launcher.spec.section import (
    AbsolutePath,
    Count,
    Names,
    Natural,
    NonNegative,
    Positive,
    Section,
    Share,
    ShareOrSteps,
    absolute_if_local,
    json_or_text,
)
from launcher.spec.trackers import Trackers

Precision = Literal["fp32", "bf16", "fp16"]
TrainPrecision = Literal[Precision, "fp8"]
Stage = Literal[0, 1, 2, 3]
Offload = Literal["none", "optimizer", "all"]
BuiltInTemplate = Literal["chatml", "plain"]
Packing = Literal["packed", "padded", "single"]
_AS_JSON = {"True": "true", "False": "false", "None": "null"}
_FLAGS = {"yes": True, "on": True, "no": False, "off": False}


class ModelSpec(Section):
    name: str = Field(min_length=1)
    """A name on the Hugging Face hub, or a folder. With `random_weights`, also a config file or a model type."""
    revision: str | None = None
    """A branch, tag or commit on the hub."""
    dropout: bool = False
    """Train with the base model's own dropout on."""
    trust_remote_code: bool = False
    """Run the Python code that comes with the model."""
    chat_template: BuiltInTemplate | AbsolutePath | None = Field(None, union_mode="left_to_right")
    """Replaces the tokenizer's chat template: a Jinja file, or one of ours. It is exported with the result."""
    template_date: date | None = None
    """For a chat template that prints the date. By default, the day on which the run began."""
    quantize: Literal[4, 8] | None = None
    """Hold the frozen linear layers in this many bits, through bitsandbytes. With LoRA, this is QLoRA."""
    new_tokens: Names = []
    """Special tokens to add. Their embeddings are trained and exported."""
    tokenizer: str | None = Field(None, min_length=1)
    """Take the tokenizer from this model or folder."""
    config_overrides: dict[str, JsonValue] = Field({}, json_schema_extra={"type": ["object", "string"]})
    """Changes to the model's config: `{"num_hidden_layers": 4}`, or as text, `"key=value,key=value"`."""
    random_weights: bool = False
    """Start from weights drawn from `train.seed`. It needs `method.type` `full`."""
    max_positions: Count | None = None
    """Lengthen a table of learned positions to this many, by repeating it."""

    @field_validator("name", "tokenizer", mode="before")
    @classmethod
    def _folder_is_absolute(cls, name: Any) -> Any:
        return absolute_if_local(name)

    @field_validator("config_overrides", mode="before")
    @classmethod
    def _from_text(cls, overrides: Any) -> Any:
        if not isinstance(overrides, str):
            return overrides
        pairs = [part.partition("=") for part in re.split(r",(?=\s*\w+\s*=)", overrides) if part.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError('needs keys with values, as in "n_layer=2,n_head=4"')
        return {key.strip(): json_or_text(_AS_JSON.get(text.strip(), text.strip())) for key, _, text in pairs}

    @field_validator("config_overrides")
    @classmethod
    def _flags(cls, value: Any) -> Any:
        """A config would take the text "no" for true, at any depth. Only its labels' names are meant as text."""
        if isinstance(value, dict):
            return {key: item if key == "id2label" else cls._flags(item) for key, item in value.items()}
        return [*map(cls._flags, value)] if isinstance(value, list) else _FLAGS.get(str(value).lower(), value)

    @property
    def changes(self) -> list[str]:
        """The fields that make the base another model than the one that its name loads."""
        return [f"model.{name}" for name in ("config_overrides", "max_positions") if getattr(self, name)]

    @property
    def template_file(self) -> str | None:
        return None if self.chat_template in get_args(BuiltInTemplate) else self.chat_template


class OptimizerSpec(Section):
    type: Literal["adamw", "adafactor"] = "adamw"
    """Adafactor is that of transformers with a given rate and no first moment. It needs ZeRO stage 0."""
    lr: Positive | None = None
    """The peak learning rate. The default [suits the method](methods.md)."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """Decay rates of AdamW's two moments."""
    eps: Positive = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegative = 0.0
    """Applied to matrices, never to biases or norms."""

    @model_validator(mode="after")
    def _for_adamw(self) -> Self:
        if self.type != "adamw" and any(
            getattr(self, name) != type(self).model_fields[name].default for name in ("betas", "eps")
        ):
            raise ValueError(f"betas and eps are for adamw, and {self.type} would not use them. Remove them")
        return self


class ScheduleSpec(Section):
    type: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup: ShareOrSteps = 0.03
    """Below 1, a share of the steps. Otherwise a number of steps."""


class TrainSpec(Section):
    batch_size: Count = 16
    """Examples in one step, over all ranks."""
    epochs: Positive = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Run exactly this many steps, whatever `epochs` says."""
    seed: Annotated[Natural, Field(lt=2**32)] = 0
    """Seeds the order of examples, new weights and dropout."""
    shuffle: bool = True
    """Draw a new order for each epoch."""
    order: Literal["independent", "by_prefix"] = "independent"
    """`by_prefix` puts examples with the same long prefix into one step. It is faster, and changes the result."""
    precision: Literal["auto", TrainPrecision] = "auto"
    """What products are computed in. `auto` is bf16 where the device has it, else fp16 on a GPU and fp32 on a CPU."""
    tf32: bool = False
    """Let a GPU compute fp32 products in TF32."""
    max_grad_norm: NonNegative | None = 1.0
    """Clip the gradient to this norm. 0 or null turns clipping off."""
    micro_batch_tokens: Literal["auto"] | Count = "auto"
    """The most tokens in one pass, after sharing. A longer example gets a pass of its own."""
    recompute_layers: Literal["auto", "all"] | Natural = "auto"
    """Layers whose activations are computed again in the backward pass. `auto` is as few as memory allows."""
    packing: Literal["auto", Packing] = "auto"
    """How examples meet in a pass. `auto` is the first of these that matches the stock model."""
    fused: bool = True
    """Use the fused decoder block where it fits."""
    compile: Literal["auto", "graphs"] | bool = "auto"
    """Run the fused block on Triton kernels, on a GPU. `graphs` also replays small passes as CUDA graphs."""


class ZeroSpec(Section):
    stage: Literal["auto", Stage] = "auto"
    """The ZeRO stage. `auto` is the lowest that fits."""
    offload: Literal["auto", Offload] = "auto"
    """What is kept in host memory: the `optimizer` (stages 1 to 3), or `all` with the weights (stage 3)."""
    config: AbsolutePath | None = None
    """Your own DeepSpeed JSON file. Its `"auto"` values are filled from the spec."""

    @model_validator(mode="after")
    def _offload_suits_stage(self) -> Self:
        lowest = {"optimizer": 1, "all": 3}.get(self.offload, 0)
        if self.stage != "auto" and self.stage < lowest:
            raise ValueError(f'offload "{self.offload}" needs stage {lowest} or higher, but stage is {self.stage}')
        return self


class CheckpointSpec(Section):
    every_steps: Count | None = None
    """Save after every so many steps."""
    every_minutes: Positive | None = 15
    """Save when this much time has passed since the last save."""
    every_epochs: Count | None = None
    """Save after every so many epochs."""
    keep: Literal["all"] | Count = 2
    """How many of the newest checkpoints stay."""


class ExportSpec(Section):
    loralib_every_epoch: bool = False
    """Write `loralib/finetune_<epoch>.pt` after each epoch, counted from 0."""


class JobSpec(Section):
    """One fine-tuning job."""

    model: ModelSpec
    data: DataSpec
    method: MethodSpec = Field(default_factory=LoraSpec)
    objective: ObjectiveSpec = Field(default_factory=SftSpec)
    optimizer: OptimizerSpec = Field(default_factory=OptimizerSpec)
    schedule: ScheduleSpec = Field(default_factory=ScheduleSpec)
    train: TrainSpec = Field(default_factory=TrainSpec)
    zero: ZeroSpec = Field(default_factory=ZeroSpec)
    checkpoint: CheckpointSpec = Field(default_factory=CheckpointSpec)
    evaluate: EvaluateSpec = Field(default_factory=EvaluateSpec)
    prune: PruneSpec | None = None
    export: ExportSpec = Field(default_factory=ExportSpec)
    launch: LaunchSpec = Field(default_factory=LaunchSpec)
    trackers: Trackers = []
    """Where [metrics also go](watching.md#trackers): `tensorboard`, `wandb`, `mlflow`, or sections of those types."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least severe messages that reach each rank's log."""
    output_dir: AbsolutePath
    """The run folder. It may hold spec fields: `runs/lr-{optimizer.lr}`."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        # "$schema" is for editors, and a YAML section with nothing under it reads as null.
        return {key: item for key, item in value.items() if key != "$schema" and item is not None}

    @property
    def lr(self) -> float:
        adafactor = {"prompt": 0.3, "full": 1e-5} if self.optimizer.type == "adafactor" else {}
        usual = adafactor.get(self.method.type, self.method.default_lr)
        return self.optimizer.lr or (usual / 10 if self.objective.type == "dpo" else usual)

    def with_fields(self, section: str, **values: Any) -> Self:
        """A copy, which is not validated."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

    def with_precision(self, precision: str) -> Self:
        return self.with_fields("train", precision=precision)

    def resolved(self) -> dict[str, Any]:
        """Every field as JSON, defaults included."""
        fields = self.model_dump(mode="json")
        fields["optimizer"]["lr"] = self.lr
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.export.loralib_every_epoch and self.method.type != "lora":
            raise ValueError(f'export.loralib_every_epoch needs method.type "lora", not "{self.method.type}"')
        if self.model.quantize and (self.method.type in ("full", "layer") or self.train.precision == "fp8"):
            clash = "train.precision" if self.train.precision == "fp8" else f'method.type "{self.method.type}"'
            raise ValueError(
                f"model.quantize freezes the linear layers in few bits, which {clash} rules out. Remove one"
            )
        if self.model.quantize and self.zero.stage == 3:
            raise ValueError("zero.stage 3 cannot shard the layers that model.quantize has packed. Use a lower stage")
        if self.optimizer.type == "adafactor" and (
            self.zero.stage not in ("auto", 0) or self.zero.offload not in ("auto", "none")
        ):
            raise ValueError(
                'optimizer.type "adafactor" needs zero.stage 0 without offloading: the other stages flatten the '
                "weights, which would undo its factoring"
            )
        if self.method.type == "full" and self.method.init_from:
            raise ValueError("method.init_from is for adapters. To tune a whole model further, name it in model.name")
        if self.model.random_weights and self.method.type != "full":
            raise ValueError('model.random_weights needs method.type "full": frozen, they would stay random')
        if self.objective.type == "autocompressor" and self.method.root_length:
            raise ValueError(
                f'method.type "{self.method.type}" puts vectors of its own where objective.type "autocompressor" puts '
                'the summaries. Use "lora", "full" or an adapter'
            )
        if self.objective.type == "autocompressor" and self.evaluate.answer_metrics:
            raise ValueError('evaluate.metrics: objective.type "autocompressor" scores no generated answers')
        if self.prune:
            self._check_prunable()
        self.evaluate.check_sets(self.data)
        self.output_dir = re.sub(r"\{(\w+)\.(\w+)\}", self._field_for_path, self.output_dir)
        return self

    def _check_prunable(self) -> None:
        clashes = {
            f'method.type "{self.method.type}". Use "lora"': self.method.type != "lora",
            "method.dora": getattr(self.method, "dora", False),
            f'objective.type "{self.objective.type}"': self.objective.type not in ("sft", "classification"),
            'optimizer.type "adafactor"': self.optimizer.type == "adafactor",
            "model.quantize": self.model.quantize,
            'train.precision "fp8"': self.train.precision == "fp8",
            "export.loralib_every_epoch": self.export.loralib_every_epoch,
        }
        if clash := next((name for name, holds in clashes.items() if holds), None):
            raise ValueError(f"prune does not work with {clash}")

    def _field_for_path(self, match: re.Match[str]) -> str:
        section = self.resolved().get(match[1])
        if not isinstance(section, dict) or match[2] not in section:
            raise ValueError(f"output_dir holds {match[0]}, which is not a field of the spec")
        value = section[match[2]]
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "-".join(Path(str(item)).name for item in (value if isinstance(value, list) else [value]))
