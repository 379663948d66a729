"""Resolving every `auto` in a spec, with the reason for each choice."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, get_args

from launcher.errors import InputError
from launcher.plan.facts import DataFacts, Hardware, ModelFacts
from launcher.plan.kernels import Kernels, choose_kernels, why_not_fused
from launcher.plan.memory import Layout, Memory, MemoryModel
from launcher.plan.schedule import Schedule
from launcher.plan.user_config import UserConfig
from launcher.plan.zero import render_zero_config
from launcher.spec import JobSpec
from launcher.spec.job import Offload, Packing, Stage, TrainPrecision, ZeroSpec

USABLE_MEMORY = 0.9
# A CPU is fastest while a pass stays in its caches, and a GPU once the products hide the kernel launches.
FAST_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}
SMALLEST_PASS_TOKENS = {"cpu": 256, "cuda": 2048}
PIECED_PASS_TOKENS = 8192  # memory then depends on the pieces, not on the pass
FROM_SPEC = "set in the spec"
SHARDINGS: list[tuple[Stage, Offload]] = [
    (0, "none"),
    (1, "none"),
    (2, "none"),
    (3, "none"),
    (2, "optimizer"),
    (1, "optimizer"),
    (3, "optimizer"),
    (3, "all"),
]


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
    zero_config: dict[str, Any]
    reasons: dict[str, str]
    notes: list[str]

    @property
    def fits(self) -> bool:
        return _fits(self.memory, self.hardware)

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
    step_tokens = math.ceil(spec.train.batch_size / hardware.ranks) * data.longest
    run_tokens = data.tokens * (1 - data.shared) * schedule.steps / schedule.steps_per_epoch / hardware.ranks

    def options() -> Iterator[tuple[Layout, Kernels, Memory]]:
        """Fastest first."""
        for layout in _layouts(spec, zero, model, data, hardware):
            unfused = why_not_fused(spec, model, packing, layout.stage)
            if unfused and precision == "fp8":
                continue
            best = choose_kernels(
                spec, model, hardware, precision, fused=not unfused, steps=schedule.steps, tokens=run_tokens
            )
            best = replace(best, recompute_layers=layout.recompute_layers)
            tokens = min(max(layout.micro_batch_tokens, data.longest), step_tokens)
            if best.piece_tokens:
                tokens = min(step_tokens, max(best.piece_tokens, data.longest) + round(data.shared * best.piece_tokens))
                if spec.train.micro_batch_tokens == "auto":
                    layout = replace(layout, micro_batch_tokens=PIECED_PASS_TOKENS)
            for kernels in [best, *[replace(best, matrices="plain")] * (best.matrices == "blocked")]:
                yield (
                    layout,
                    kernels,
                    MemoryModel(model, data, hardware, precision, packing).estimate(layout, kernels, tokens),
                )

    choice = None
    for choice in options():
        if _fits(choice[2], hardware):
            break
    if choice is None:
        raise InputError(f'train.precision: "fp8" needs the fused block, but {why_not_fused(spec, model, packing, 3)}.')
    layout, kernels, memory = choice
    reasons["fused"] = why_not_fused(spec, model, packing, layout.stage) or "it fits this model and method"
    reasons["compiling"] = "only where it repays its time" if spec.train.compile == "auto" else FROM_SPEC

    fitted = _fits(memory, hardware)
    for name, setting, reason in [
        ("stage", zero.stage, "the lowest that fits"),
        ("offload", zero.offload, "the least that fits"),
        ("micro_batch_tokens", spec.train.micro_batch_tokens, "the fastest that fits"),
        ("recompute_layers", spec.train.recompute_layers, "as few as fit"),
    ]:
        reasons[name] = FROM_SPEC if setting != "auto" else reason if fitted else "the leanest, as nothing fits"
    config = user.merged_into(render_zero_config(spec, layout, model, hardware))
    notes = [f"zero.config: these do not apply here, and are left out: {', '.join(user.dropped)}."] * bool(user.dropped)
    if hardware.ranks > spec.train.batch_size:
        notes.append(
            f"Only {spec.train.batch_size} of the {hardware.ranks} ranks get an example in each step. Raise "
            "train.batch_size, or use fewer ranks."
        )
    usual = 2 * data.tokens // data.examples
    if data.longest > 2 * usual:
        without = make_plan(spec, model, replace(data, longest=usual), hardware)
        if (without.fits, without.layout) != (fitted, layout):
            notes.append(
                f"A few long examples, of up to {data.longest:,} tokens, force a slower layout. To leave them out, set "
                f'data.max_length to {usual} and data.overflow to "drop".'
            )
    return Plan(hardware, model, data, schedule, precision, packing, layout, kernels, memory, config, reasons, notes)


def _fits(memory: Memory, hardware: Hardware) -> bool:
    return memory.total_bytes <= USABLE_MEMORY * hardware.memory_bytes


def _packing(spec: JobSpec, model: ModelFacts) -> tuple[Packing, str]:
    wanted, best_first = spec.train.packing, get_args(Packing)
    if wanted == "auto":
        return model.packing, model.packing_reason
    if best_first.index(wanted) < best_first.index(model.packing):
        raise InputError(f'train.packing is "{wanted}", but {model.packing_reason}. Set it to "auto".')
    return wanted, FROM_SPEC


def _shardings(zero: ZeroSpec, model: ModelFacts, hardware: Hardware) -> list[tuple[Stage, Offload]]:
    allowed = [(s, o) for s, o in SHARDINGS if zero.stage in ("auto", s) and zero.offload in ("auto", o)]
    if hardware.device == "cpu" and zero.offload == "auto":
        allowed = [(stage, offload) for stage, offload in allowed if offload == "none"]
    if hardware.ranks == 1 and zero.stage == "auto":  # there is no one to share with
        allowed = [(stage, offload) for stage, offload in allowed if stage == 0 or offload != "none"] or allowed
    if model.skips_modules and hardware.ranks > 1:
        allowed = [(stage, offload) for stage, offload in allowed if stage < 2]
        if not allowed:
            raise InputError(
                "zero.stage: this model runs each expert only when it gets a token, so ranks would wait for each "
                "other forever at stages 2 and 3. Use stage 0 or 1."
            )
    return allowed


def _pass_sizes(spec: JobSpec, data: DataFacts, hardware: Hardware) -> list[int]:
    """Token budgets to try, fastest first."""
    if spec.train.micro_batch_tokens != "auto":
        return [spec.train.micro_batch_tokens]
    # Each pass computes a common prefix again, so long ones call for fewer passes.
    sizes = [FAST_PASS_TOKENS[hardware.device] * (4 if data.shared > 0.3 else 1)]
    while sizes[-1] > SMALLEST_PASS_TOKENS[hardware.device]:
        sizes.append(sizes[-1] // 2)
    return sizes


def _layouts(spec: JobSpec, zero: ZeroSpec, model: ModelFacts, data: DataFacts, hardware: Hardware) -> Iterator[Layout]:
    """Every layout that the spec allows, fastest first. Offloading costs more time than recomputing does."""
    shardings, sizes = _shardings(zero, model, hardware), _pass_sizes(spec, data, hardware)
    match spec.train.recompute_layers:
        case "auto":
            counts = list(range(model.layers + 1))
        case "all":
            counts = [model.layers]
        case count:
            counts = [min(count, model.layers)]
    for offload in get_args(Offload):
        stages = [stage for stage, its_offload in shardings if its_offload == offload]
        for recomputed, stage, tokens in product(counts, [stage for stage in stages if stage < 3], sizes):
            yield Layout(stage, offload, tokens, recomputed)
        # Each pass at stage 3 gathers the whole model twice, so few passes matter more than recomputing does.
        for tokens, recomputed in product(sizes, counts) if 3 in stages else ():
            yield Layout(3, offload, tokens, recomputed)
