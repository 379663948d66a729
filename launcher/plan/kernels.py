"""Which of the faster ways to compute a pass suit a job. The probe has the last word on each."""

from dataclasses import KW_ONLY, dataclass
from typing import Literal

from launcher.errors import InputError
from launcher.plan.facts import Hardware, ModelFacts
from launcher.spec import JobSpec
from launcher.spec.job import Packing, Stage, TrainPrecision

MatrixForm = Literal["plain", "blocked", "fp8"]

CPU_PIECE_TOKENS = 600


@dataclass(frozen=True)
class Kernels:
    fused: bool = False
    """Our own decoder block stands in for the model's layers. Triton, graphs and pieces apply to it alone."""
    _: KW_ONLY
    flash: bool = False
    wide_scores: bool = False
    """Without flash, compute attention in fp32. Only the probe sets this."""
    triton: bool = False
    graph_tokens: int = 0
    """Passes of up to this size are replayed as CUDA graphs, in `graph_bytes` of memory that is set aside."""
    graph_bytes: int = 0
    matrices: MatrixForm = "plain"
    piece_tokens: int | None = None
    """Go forward and backward through a micro-batch in pieces of about this size."""
    recompute_layers: int = 0
    every_slot: bool = False
    """The last layer also computes the slots that no target reads."""


def why_not_fused(spec: JobSpec, model: ModelFacts, packing: Packing, stage: Stage) -> str | None:
    causes = {
        "train.fused is false": not spec.train.fused,
        "it serves frozen layers like Llama's": not model.fusable,
        "the examples are not packed": packing != "packed",
        "ZeRO stage 3 gathers weights through the model's own layers": stage == 3,
        "model.dropout is on": spec.model.dropout,
    }
    return next((cause for cause, holds in causes.items() if holds), None)


def choose_kernels(
    spec: JobSpec,
    model: ModelFacts,
    hardware: Hardware,
    precision: TrainPrecision,
    *,
    fused: bool,
    sharded: bool = False,
) -> Kernels:
    """Without graphs, which take what memory a layout leaves."""
    flash = hardware.has_flash and precision != "fp32"
    if precision == "fp8" and not hardware.has_fp8:
        raise InputError('train.precision: "fp8" needs a GPU with FP8 units, such as an H100 or L40S. Use "bf16".')
    on_cpu = hardware.device == "cpu"
    can_block = on_cpu and hardware.has_onednn and precision != "fp16" and not model.quantised_parameters
    if not fused:
        blocked = can_block and model.has_anatomy and not model.trains_base and not sharded
        return Kernels(flash=flash, matrices="blocked" if blocked else "plain")

    # Layers that pruning has made unequal would each be compiled on their own.
    triton = not on_cpu and spec.train.compile is not False and not model.layers_differ and not spec.prune
    # Pieces are back-propagated before the loss scale is applied, which fp16 cannot do without.
    in_pieces = on_cpu and precision != "fp16" and spec.objective.sums_over_targets and not spec.prune
    matrices: MatrixForm = "fp8" if precision == "fp8" else "blocked" if can_block else "plain"
    piece_tokens = CPU_PIECE_TOKENS if in_pieces else None
    return Kernels(True, flash=flash, triton=triton, matrices=matrices, piece_tokens=piece_tokens)
