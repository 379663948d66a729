"""Resolving every `auto` in a spec, with the reason for each choice."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, get_args

from launcher.errors import InputError
from launcher.plan.facts import DataFacts, Hardware, ModelFacts
from launcher.plan.kernels import Kernels, why_not_fused
from launcher.plan.layouts import choose_layout
from launcher.plan.memory import Layout, Memory, MemoryModel
from launcher.plan.schedule import Schedule
from launcher.plan.user_config import UserConfig
from launcher.plan.zero import render_zero_config
from launcher.spec import JobSpec
from launcher.spec.job import Packing, TrainPrecision

FROM_SPEC = "set in the spec"


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    model: ModelFacts
    data: DataFacts
    schedule: Schedule
    precision: TrainPrecision
    packing: Packing
    layout: Layout
    kernels: Kernels
    memory: Memory
    fits: bool
    zero_config: dict[str, Any]
    reasons: dict[str, str]
    notes: list[str]
    method: dict[str, Any] = field(default_factory=dict)
    """The method's settings, with the size that a budget has picked."""

    def memory_of(self, layout: Layout, tokens: int) -> Memory:
        return MemoryModel(self.model, self.data, self.hardware, self.precision, self.packing).estimate(
            layout, self.kernels, tokens
        )

    def remedies(self) -> str:
        """What to change when memory is short."""
        fixed = [name for name in asdict(self.layout) if self.reasons[name] == FROM_SPEC]
        options = {
            f'set {" and ".join(fixed)} to "auto"': bool(fixed),
            "lower data.max_length": self.memory.activations_bytes > self.memory.total_bytes / 5,
            'set method.type to "lora"': self.model.trains_base,
            'set train.precision to "bf16"': self.precision == "fp32",
            "use more or larger devices": True,
        }
        return f"To fit, {', or '.join(option for option, helps in options.items() if helps)}."

    def all_notes(self) -> list[str]:
        if self.fits:
            return self.notes
        needed, available = (size / 2**30 for size in (self.memory.total_bytes, self.hardware.memory_bytes))
        return [*self.notes, f"A rank needs about {needed:.1f} GiB and has {available:.1f}. {self.remedies()}"]

    def headline(self) -> str:
        return (
            f"{self.schedule.steps:,} steps over {self.data.examples:,} examples, {self.packing}, in {self.precision} "
            f"on {self.hardware.ranks} x {self.hardware.device} at ZeRO stage {self.layout.stage}. Training "
            f"{self.model.trainable_parameters:,} of {self.model.total_parameters:,} parameters."
        )

    def summary(self) -> dict[str, Any]:
        """The plan as JSON."""
        return {
            "device": self.hardware.device,
            "ranks": self.hardware.ranks,
            "precision": self.precision,
            "packing": self.packing,
            **asdict(self.kernels),
            **asdict(self.layout),
            "method": self.method,
            "steps": self.schedule.steps,
            "warmup_steps": self.schedule.warmup_steps,
            **asdict(self.data),
            "trainable_parameters": self.model.trainable_parameters,
            "total_parameters": self.model.total_parameters,
            "memory_per_rank": asdict(self.memory)
            | {"total_bytes": self.memory.total_bytes, "available_bytes": self.hardware.memory_bytes},
            "fits": self.fits,
            "reasons": self.reasons,
            "notes": self.all_notes(),
            "zero_config": self.zero_config,
        }


def make_plan(spec: JobSpec, model: ModelFacts, data: DataFacts, hardware: Hardware) -> Plan:
    """`spec` has been translated with its `zero.config` already."""
    user, zero = UserConfig.read(spec.zero.config), spec.zero
    reasons: dict[str, str] = {}

    precision = spec.train.precision
    reasons["precision"] = "the fastest on this device" if precision == "auto" else FROM_SPEC
    if precision == "auto":
        precision = hardware.fastest_precision
    packing, reasons["packing"] = _packing(spec, model)

    schedule = Schedule.of(spec, data.examples)
    shares = model.shares_prefixes and not spec.objective.reads_in_segments and not spec.prune
    data = replace(data, longest=spec.objective.held_tokens(data.longest), shared=data.shared if shares else 0)
    job = MemoryModel(
        model, data, hardware, precision, packing, spec.model.quantize, spec.optimizer.type == "adafactor"
    )
    choice = choose_layout(spec, job)
    layout = choice.layout
    reasons["fused"] = why_not_fused(spec, model, packing, layout.stage) or "it fits this model and method"
    reasons["triton"] = "for the fused block on a GPU" if spec.train.compile == "auto" else FROM_SPEC

    for name, setting, reason in [
        ("stage", zero.stage, "the lowest that fits"),
        ("offload", zero.offload, "the least that fits"),
        ("micro_batch_tokens", spec.train.micro_batch_tokens, "the fastest that fits"),
        ("recompute_layers", spec.train.recompute_layers, "as few as fit"),
    ]:
        reasons[name] = FROM_SPEC if setting != "auto" else reason if choice.fits else "the leanest, as nothing fits"
    if spec.optimizer.type == "adafactor":
        reasons["stage"] = "the other stages would undo Adafactor's factoring"
    config = user.merged_into(render_zero_config(spec, layout, model, hardware))
    notes = [f"zero.config: these do not apply here, and are left out: {', '.join(user.dropped)}."] * bool(user.dropped)
    if hardware.ranks > spec.train.batch_size:
        notes.append(
            f"Only {spec.train.batch_size} of the {hardware.ranks} ranks get an example in each step. Raise "
            "train.batch_size, or use fewer ranks."
        )
    usual = 2 * data.tokens // data.examples
    if data.longest > 2 * usual:
        without = choose_layout(spec, replace(job, data=replace(data, longest=usual)))
        if (without.fits, without.layout) != (choice.fits, layout):
            notes.append(
                f"A few long examples, of up to {data.longest:,} tokens, force a slower layout. To leave them out, set "
                f'data.max_length to {usual} and data.overflow to "drop".'
            )
    return Plan(
        hardware,
        model,
        data,
        schedule,
        precision,
        packing,
        **vars(choice),
        zero_config=config,
        reasons=reasons,
        notes=notes,
        method=spec.method.model_dump(mode="json"),
    )


def _packing(spec: JobSpec, model: ModelFacts) -> tuple[Packing, str]:
    wanted, best_first = spec.train.packing, get_args(Packing)
    if wanted == "auto":
        return model.packing, model.packing_reason
    if best_first.index(wanted) < best_first.index(model.packing):
        raise InputError(f'train.packing is "{wanted}", but {model.packing_reason}. Set it to "auto".')
    return wanted, FROM_SPEC
