"""A DeepSpeed config that the user brings, as written for other trainers."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from pydantic import ValidationError

from launcher.errors import InputError
from launcher.spec import JobSpec
from launcher.spec.job import Precision, TrainPrecision, ZeroSpec
from launcher.spec.settings import read_settings

SCHEDULERS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# These only report or tune. Any other section could change the update behind the spec's back.
PASSED_ON = {"steps_per_print", "wall_clock_breakdown", "memory_breakdown", "dump_state", "comms_logger"}
PASSED_ON |= {"flops_profiler", "zero_allow_untested_optimizer"}
LAYOUT_KEYS = {"stage", "offload_optimizer", "offload_param"}
TUNING_KEYS = {
    *("allgather_partitions", "allgather_bucket_size", "reduce_scatter", "reduce_bucket_size", "overlap_comm"),
    *("contiguous_gradients", "round_robin_gradients", "sub_group_size", "memory_efficient_linear"),
    *("stage3_prefetch_bucket_size", "stage3_param_persistence_threshold", "stage3_model_persistence_threshold"),
    *("stage3_max_live_parameters", "stage3_max_reuse_distance", "stage3_gather_16bit_weights_on_model_save"),
}


@dataclass(frozen=True)
class UserConfig:
    path: str
    values: dict[str, Any]

    @classmethod
    def read(cls, path: str | None) -> Self:
        return cls(path or "", read_settings(Path(path)) if path else {})

    def layout(self, zero: ZeroSpec) -> ZeroSpec:
        """`zero` with the stage and offload that the file chooses."""
        if not self.path:
            return zero
        stage = self._section("zero_optimization").get("stage", 0)
        devices = [
            self._section("zero_optimization", key).get("device", "none")
            for key in ("offload_optimizer", "offload_param")
        ]
        if any(device not in ("none", "cpu") for device in devices):
            self._refuse("zero_optimization", 'offloads to a device other than "cpu"', 'Use "cpu" or "none"')
        offload = "all" if devices[1] == "cpu" and stage == 3 else "optimizer" if devices[0] == "cpu" else "none"
        if zero.stage != "auto":
            self._expect("zero_optimization.stage", stage, "zero.stage", zero.stage)
        if zero.offload != "auto":
            self._expect("the offload in zero_optimization", offload, "zero.offload", zero.offload)
        try:
            return ZeroSpec.model_validate({"stage": zero.stage if stage == "auto" else stage, "offload": offload})
        except ValidationError:
            self._refuse("zero_optimization.stage", f"is {stage}", "Use 0 to 3, or 1 to 3 with offload")

    def precision(self, wanted: Literal["auto", TrainPrecision], fastest: Precision) -> Literal["auto", TrainPrecision]:
        """The spec's precision, or the one that the file chooses where the spec leaves it open."""
        halves: tuple[Precision, ...] = ("bf16", "fp16")
        enabled = {half: self._section(half).get("enabled", "auto") for half in halves}
        if wanted == "auto":
            wanted = next((half for half in halves if enabled[half] is True), wanted)
        if wanted == "auto" and enabled.get(fastest) is False:
            wanted = "fp32"
        for half in halves:
            if wanted != "auto" and enabled[half] not in ("auto", half == wanted.replace("fp8", "bf16")):
                self._refuse(f"{half}.enabled", f'contradicts train.precision "{wanted}"')
        return wanted

    def merged_into(self, rendered: dict[str, Any], spec: JobSpec, ranks: int) -> dict[str, Any]:
        """Our config with the file's tuning. What the spec decides must be "auto" in the file, or agree."""
        config = rendered | {"zero_optimization": rendered["zero_optimization"] | self._tuning()}
        if config["zero_optimization"]["stage"] < 2:
            config["zero_optimization"].pop("overlap_comm", None)
        for key, value in self.values.items():
            match key:
                case "gradient_clipping":
                    self._expect(key, value, "train.max_grad_norm", rendered[key])
                case "train_batch_size":
                    self._expect(key, value, "train.batch_size", spec.train.batch_size)
                case "communication_data_type":
                    self._expect(key, value, "the precision of gradients", "fp32")
                case "optimizer":
                    self._check_optimizer(spec)
                case "scheduler":
                    self._check_scheduler(spec)
                case "train_micro_batch_size_per_gpu" | "gradient_accumulation_steps":
                    self._check_batch(key, rendered[key], spec, ranks)
                case "zero_optimization" | "bf16" | "fp16":
                    pass
                case _ if key in PASSED_ON:
                    config[key] = self._filled(key, value)
                case _ if key not in rendered or value not in ("auto", rendered[key]):
                    self._refuse(key, "is not a setting that zerolora can honour", "Remove it")
        return config

    def _tuning(self) -> dict[str, Any]:
        tuning = {}
        for key, value in self._section("zero_optimization").items():
            name = f"stage3_{key}" if f"stage3_{key}" in TUNING_KEYS else key  # DeepSpeed takes both spellings
            if name not in TUNING_KEYS | LAYOUT_KEYS:
                self._refuse(f"zero_optimization.{key}", "is not a setting that zerolora can honour", "Remove it")
            if name in TUNING_KEYS and value != "auto":
                if not isinstance(value, int | float) or value < 0:
                    self._refuse(f"zero_optimization.{key}", f"is {value!r}", "Give a number, true or false")
                tuning[name] = int(value) if isinstance(value, float) else value
        return tuning

    def _check_batch(self, key: str, ours: int, spec: JobSpec, ranks: int) -> None:
        factors = [
            self.values.get(k, "auto") for k in ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
        ]
        if self.values.get("managed_gradient_accumulation") is False:  # a config that we rendered
            self._expect(key, self.values[key], "the only value that works without managed accumulation", ours)
        elif all(isinstance(factor, int) for factor in factors):
            product = factors[0] * factors[1] * ranks
            self._expect(f"the batch that {key} gives", product, "train.batch_size", spec.train.batch_size)
        elif self.values[key] != "auto":
            self._refuse(key, "is fixed, but steps are cut by train.micro_batch_tokens")

    def _check_optimizer(self, spec: JobSpec) -> None:
        kind = str(self._section("optimizer").get("type", "auto")).lower()
        self._expect("optimizer.type", "adamw" if kind == "adam" else kind, "optimizer.type", spec.optimizer.type)
        ours = spec.resolved()["optimizer"]
        for key, value in self._section("optimizer", "params").items():
            self._expect(f"optimizer.params.{key}", value, f"optimizer.{key}", ours.get(key))

    def _check_scheduler(self, spec: JobSpec) -> None:
        kind = str(self._section("scheduler").get("type", "auto"))
        self._expect("scheduler.type", SCHEDULERS.get(kind, kind), "schedule.type", spec.schedule.type)
        ours = {
            "warmup_max_lr": ("optimizer.lr", spec.lr),
            "warmup_num_steps": ("schedule.warmup", spec.schedule.warmup),
            "total_num_steps": ("train.max_steps", spec.train.max_steps),
            "warmup_min_lr": ("the rate before the warm-up", 0),
            "warmup_type": ("the warm-up", "linear"),
        }
        for key, value in self._section("scheduler", "params").items():
            self._expect(f"scheduler.params.{key}", value, *ours.get(key, (f"schedule.{key}", None)))

    def _section(self, *keys: str) -> dict[str, Any]:
        section = self.values
        for key in keys:
            section = section.get(key) or {}
            if not isinstance(section, dict):
                self._refuse(key, "is not a section with keys and values", "Correct it")
        return section

    def _filled(self, key: str, value: Any) -> Any:
        if value == "auto":
            self._refuse(key, 'is "auto", which nothing in the spec can fill', "Give a value or remove it")
        return {k: self._filled(f"{key}.{k}", v) for k, v in value.items()} if isinstance(value, dict) else value

    def _expect(self, key: str, value: Any, field: str, ours: Any) -> None:
        if value not in ("auto", ours):
            self._refuse(key, f"is {value!r}, but {field} is {ours!r}")

    def _refuse(self, key: str, problem: str, remedy: str = 'Set it to "auto", or make the two agree') -> NoReturn:
        raise InputError(f"zero.config ({self.path}): {key} {problem}. {remedy}.")
