"""Searching for the fastest layout that fits into memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import get_args

from launcher.errors import InputError
from launcher.plan.facts import DataFacts, Hardware, ModelFacts
from launcher.plan.kernels import Kernels, choose_kernels, why_not_fused
from launcher.plan.memory import Layout, Memory, MemoryModel
from launcher.spec import JobSpec
from launcher.spec.job import Offload, Stage

USABLE_MEMORY = 0.9
# A CPU is fastest while a pass stays in its caches, and a GPU once the products hide the kernel launches.
FAST_PASS_TOKENS = {"cpu": 1024, "cuda": 16384}
SMALLEST_PASS_TOKENS = {"cpu": 256, "cuda": 2048}
PIECED_PASS_TOKENS = 8192  # memory then depends on the pieces, not on the pass
LAUNCH_BOUND_PRODUCTS = 8e11  # a layer's weights times a pass's tokens. Below it, an H100 should outrun Python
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
class Choice:
    layout: Layout
    kernels: Kernels
    memory: Memory
    fits: bool


def choose_layout(spec: JobSpec, job: MemoryModel) -> Choice:
    """The first that fits, or else the leanest."""
    choice = None
    for choice in _choices(spec, job):
        if choice.fits:
            break
    if choice is None:
        cause = why_not_fused(spec, job.model, job.packing, stage=3)
        raise InputError(f'train.precision: "fp8" needs the fused block, but {cause}.')
    return choice


def _choices(spec: JobSpec, job: MemoryModel) -> Iterator[Choice]:
    model, data, hardware = job.model, job.data, job.hardware
    step_tokens = math.ceil(spec.train.batch_size / hardware.ranks) * data.longest
    for layout in _layouts(spec, model, data, hardware):
        fused = not why_not_fused(spec, model, job.packing, layout.stage)
        if job.precision == "fp8" and not fused:
            continue
        best = choose_kernels(spec, model, hardware, job.precision, fused=fused, sharded=layout.stage == 3)
        best = replace(best, recompute_layers=layout.recompute_layers)
        tokens = max(layout.micro_batch_tokens, data.longest)
        if best.piece_tokens:
            tokens = max(best.piece_tokens, data.longest) + round(data.shared * best.piece_tokens)
            if spec.train.micro_batch_tokens == "auto":
                layout = replace(layout, micro_batch_tokens=PIECED_PASS_TOKENS)
        for kernels in [best, replace(best, matrices="plain")] if best.matrices == "blocked" else [best]:
            memory = job.estimate(layout, kernels, min(tokens, step_tokens))
            spare = USABLE_MEMORY * hardware.memory_bytes - memory.total_bytes
            kernels = _with_graphs(spec, job, layout, kernels, min(tokens, step_tokens), spare)
            yield Choice(layout, kernels, replace(memory, graphs_bytes=kernels.graph_bytes), spare >= 0)


def _with_graphs(
    spec: JobSpec, job: MemoryModel, layout: Layout, kernels: Kernels, tokens: int, spare_bytes: float
) -> Kernels:
    """For the passes that would wait for Python, as far as half the memory that is left goes."""
    if spec.train.compile != "graphs" or not (kernels.triton and kernels.flash):
        return kernels
    if layout.recompute_layers or spec.objective.reads_in_segments:  # which recompute in the backward pass
        return kernels
    tokens = min(tokens, round(LAUNCH_BOUND_PRODUCTS * job.model.layers / job.model.total_parameters))
    token_bytes = job.layers_bytes(layout, kernels, 1) * 9 // 8  # a row is filled up by as much as an eighth
    tokens = max(0, min(tokens, int(spare_bytes / 2 / token_bytes)))
    return replace(kernels, graph_tokens=tokens, graph_bytes=tokens * token_bytes)


def _shardings(spec: JobSpec, model: ModelFacts, hardware: Hardware) -> list[tuple[Stage, Offload]]:
    zero = spec.zero
    highest = 0 if spec.optimizer.type == "adafactor" else 2 if spec.model.quantize else 3
    allowed = [
        (s, o) for s, o in SHARDINGS if zero.stage in ("auto", s) and zero.offload in ("auto", o) and s <= highest
    ]
    if not allowed:
        raise InputError(f'zero.offload "{zero.offload}" needs stage 3, which model.quantize rules out. Remove one.')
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


def _pass_sizes(spec: JobSpec, model: ModelFacts, data: DataFacts, hardware: Hardware) -> list[int]:
    """Token budgets to try, fastest first."""
    if spec.train.micro_batch_tokens != "auto":
        return [spec.train.micro_batch_tokens]
    # Each pass computes a common prefix again, so long ones call for fewer passes. So does an encoder-decoder,
    # one of whose sides mostly gets few of a pass's tokens.
    fewer = data.shared > 0.3 or (model.has_two_sides and model.packing == "packed")
    sizes = [FAST_PASS_TOKENS[hardware.device] * (4 if fewer else 1) * spec.objective.calls_in_a_pass]
    while sizes[-1] > SMALLEST_PASS_TOKENS[hardware.device]:
        sizes.append(sizes[-1] // 2)
    return sizes


def _layouts(spec: JobSpec, model: ModelFacts, data: DataFacts, hardware: Hardware) -> Iterator[Layout]:
    """Every layout that the spec allows, fastest first. Offloading costs more time than recomputing does."""
    shardings, sizes = _shardings(spec, model, hardware), _pass_sizes(spec, model, data, hardware)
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
