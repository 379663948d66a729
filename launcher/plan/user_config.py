"""A DeepSpeed config that the user brings, as written for other trainers.

What decides the update is translated into the spec. What only tunes ZeRO is passed on.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn, Self

from launcher.errors import InputError
from launcher.spec import JobSpec, load_spec
from launcher.spec.loading import as_written
from launcher.spec.settings import read_settings

SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
FIELDS = {
    "gradient_clipping": "train.max_grad_norm",
    "train_batch_size": "train.batch_size",
    "zero_optimization.stage": "zero.stage",
    **{f"optimizer.params.{key}": f"optimizer.{key}" for key in ("lr", "betas", "eps", "weight_decay")},
    "scheduler.params.warmup_max_lr": "optimizer.lr",
    "scheduler.params.warmup_num_steps": "schedule.warmup",
    "scheduler.params.total_num_steps": "train.max_steps",
}
BATCH_FACTORS = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
# These may be present if they say what we do anyway.
FIXED = {
    **dict.fromkeys(("optimizer.params.adam_w_mode", "optimizer.params.bias_correction"), True),
    **{f"scheduler.params.{key}": 0 for key in ("warmup_min_lr", "warmup_min_ratio", "cos_min_ratio")},
    "scheduler.params.warmup_type": "linear",
    "managed_gradient_accumulation": False,
    "communication_data_type": "fp32",
}
TUNING = {
    *("allgather_partitions", "allgather_bucket_size", "reduce_scatter", "reduce_bucket_size", "overlap_comm"),
    *("contiguous_gradients", "round_robin_gradients", "sub_group_size", "memory_efficient_linear"),
    *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_gather_16bit_weights_on_model_save"),
}
PASSED_ON = ("steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state")
# These change speed or reporting at most, and the job has its own way of doing each.
DROPPED = (
    *("activation_checkpointing", "aio", "comms_logger", "flops_profiler", "tensorboard", "wandb", "csv_monitor"),
    *("checkpoint", "prescale_gradients", "optimizer.params.torch_adam", "fp16", "bf16"),
    *("zero_optimization.offload_optimizer", "zero_optimization.offload_param"),
)
ALWAYS_SO = ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer")


def _flattened(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


@dataclass
class UserConfig:
    path: str
    values: dict[str, Any]
    """By dotted key. Each is taken out as it is understood, and none may be left."""
    settings: list[tuple[str, str, Any]] = field(default_factory=list)
    """The key, the spec's field, and the value for it."""
    disabled: list[str] = field(default_factory=list)
    """Precisions that the file turns off."""
    tuning: dict[str, Any] = field(default_factory=dict)
    passed_on: dict[str, Any] = field(default_factory=dict)
    dropped: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, path: str | None) -> Self:
        if not path:
            return cls("", {})
        config = cls(path, dict(_flattened(read_settings(Path(path)))))
        config.values.setdefault("zero_optimization.stage", 0)
        config._understand()
        return config

    def translated(self, spec: JobSpec, ranks: int | None) -> JobSpec:
        """The spec with what the file decides. Without `ranks`, a batch size that depends on them is left out."""
        if not self.path:
            return spec
        fields, sources = as_written(spec), {}
        for key, name, value in self.settings:
            if key.startswith(BATCH_FACTORS):
                if ranks is None:
                    continue
                value *= ranks
            section, _, own = name.partition(".")
            stated = fields.setdefault(section, {}).get(own, "auto")
            if stated is None:  # which turns clipping off, and leaves any other field open
                stated = 0 if own == "max_grad_norm" else "auto"
            if stated == "fp8":  # which is bf16 but for the frozen products
                stated = "bf16"
            if stated == "auto":
                fields[section][own], sources[name] = value, key
            elif stated != value:
                self._refuse(key, f"gives {value!r}, but {sources.get(name, name)} is {stated!r}")
        if (precision := fields.get("train", {}).get("precision")) in self.disabled:
            self._refuse(f"{precision}.enabled", f'is false, but train.precision is "{precision}"')
        if precision in (None, "auto") and "bf16" in self.disabled:
            fields.setdefault("train", {})["precision"] = "fp32"
        try:
            return load_spec(fields)
        except InputError as error:
            raise InputError(f"With zero.config ({self.path}): {error}") from None

    def merged_into(self, rendered: dict[str, Any]) -> dict[str, Any]:
        zero = rendered["zero_optimization"] | self.tuning
        if zero["stage"] < 2 and zero.get("overlap_comm"):  # DeepSpeed refuses it when the caller accumulates
            zero["overlap_comm"] = False
            self.dropped.append("zero_optimization.overlap_comm")
        return rendered | self.passed_on | {"zero_optimization": zero}

    @property
    def _is_rendered(self) -> bool:
        """One of ours, whose batch, clipping and precision were rendered for some job, and do not bind this one."""
        return self.values.get("managed_gradient_accumulation") is False

    def _understand(self) -> None:
        values = self.values
        if auto := [key for key in PASSED_ON if values.get(key) == "auto"]:
            self._refuse(auto[0], 'is "auto", which nothing in the spec can fill', "Give a value, or remove it")
        self.values = values = {key: value for key, value in values.items() if value != "auto"}
        if self._is_rendered:
            values.pop("gradient_clipping", None)
        self.settings += [(key, name, values.pop(key)) for key, name in FIELDS.items() if key in values]
        self._batch()
        self._kinds()
        self._offload()
        for key, value in values.items():
            name = key.removeprefix("zero_optimization.")
            name = f"stage3_{name}" if f"stage3_{name}" in TUNING else name  # DeepSpeed takes both spellings
            if name in TUNING and name != key:
                if not isinstance(value, int | float) or value < 0:
                    self._refuse(key, f"is {value!r}", "Give a number, true or false")
                self.tuning[name] = int(value) if isinstance(value, float) else value
            elif key in PASSED_ON:
                self.passed_on[key] = value
            elif key in FIXED and value != FIXED[key]:
                self._refuse(key, f"is {value!r}, and only {FIXED[key]!r} is supported", "Change or remove it")
            elif any(f"{key}.".startswith(f"{prefix}.") for prefix in DROPPED):
                self.dropped.append(key)
            elif key not in FIXED and key not in ALWAYS_SO and value is not False:
                self._refuse(key, "could change the update in a way that zerolora does not support", "Remove it")

    def _batch(self) -> None:
        factors = {key: self.values.pop(key) for key in BATCH_FACTORS if key in self.values}
        if self._is_rendered:
            return
        if len(factors) == 2 and all(isinstance(factor, int) for factor in factors.values()):
            product = factors[BATCH_FACTORS[0]] * factors[BATCH_FACTORS[1]]
            self.settings.append((" x ".join([*BATCH_FACTORS, "ranks"]), "train.batch_size", product))
        else:
            self.dropped += factors

    def _kinds(self) -> None:
        if kind := self.values.pop("optimizer.type", None):
            # DeepSpeed's "Adam" decouples its weight decay, unless adam_w_mode says otherwise.
            if str(kind).lower() not in ("adam", "adamw"):
                self._refuse("optimizer.type", f"is {kind!r}", 'Use "AdamW"')
            self.settings.append(("optimizer.type", "optimizer.type", "adamw"))
        if kind := self.values.pop("scheduler.type", None):
            if str(kind) not in SCHEDULERS:
                self._refuse("scheduler.type", f"is {kind!r}", f"Use one of {', '.join(SCHEDULERS)}")
            self.settings.append(("scheduler.type", "schedule.type", SCHEDULERS[kind]))
        enabled = {half: self.values.pop(f"{half}.enabled", None) for half in ("bf16", "fp16")}
        if half := next((half for half, on in enabled.items() if isinstance(on, str)), None):
            self._refuse(f"{half}.enabled", f"is {enabled[half]!r}", 'Give true, false or "auto"')
        self.settings += [(f"{half}.enabled", "train.precision", half) for half, on in enabled.items() if on]
        if not self._is_rendered:
            self.disabled = [half for half, on in enabled.items() if on is False]

    def _offload(self) -> None:
        devices = [
            self.values.pop(f"zero_optimization.offload_{kind}.device", "none") for kind in ("optimizer", "param")
        ]
        if any(device not in ("none", "cpu") for device in devices):
            self._refuse("zero_optimization", "offloads to a disk", 'Use the device "cpu" or "none"')
        for kind in ("optimizer", "param"):
            self.values.pop(f"zero_optimization.offload_{kind}.pin_memory", None)
        stage = next((value for _, name, value in self.settings if name == "zero.stage"), None)
        offload = "all" if devices[1] == "cpu" and stage == 3 else "optimizer" if devices[0] == "cpu" else "none"
        self.settings.append(("the offload in zero_optimization", "zero.offload", offload))

    def _refuse(self, key: str, problem: str, remedy: str = 'Set it to "auto", or make the two agree') -> NoReturn:
        raise InputError(f"zero.config ({self.path}): {key} {problem}. {remedy}.")
