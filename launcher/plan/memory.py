"""An estimate of one rank's peak memory."""

from dataclasses import dataclass

from launcher.plan.facts import Hardware, ModelFacts
from launcher.plan.kernels import Kernels
from launcher.spec.job import Offload, Packing, Stage, TrainPrecision

RUNTIME_BYTES = {"cpu": 500 << 20, "cuda": 1 << 30}  # libraries, or the CUDA context and its workspaces
LOSS_CHUNK_TARGETS = {"cpu": 320, "cuda": 2048}


@dataclass(frozen=True)
class Layout:
    """The choices that change speed and memory, and never the update."""

    stage: Stage
    offload: Offload
    micro_batch_tokens: int
    recompute_layers: int


@dataclass(frozen=True)
class Memory:
    weights_bytes: int
    gradients_bytes: int
    optimizer_bytes: int
    activations_bytes: int
    runtime_bytes: int

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


def estimate_memory(
    model: ModelFacts,
    hardware: Hardware,
    precision: TrainPrecision,
    packing: Packing,
    layout: Layout,
    kernels: Kernels,
    tokens: int,
) -> Memory:
    """`tokens` is the most whose activations are held at once."""
    value_bytes = 4 if precision == "fp32" else 2
    trainable = 4 * model.trainable_parameters
    weights = trainable + value_bytes * (model.total_parameters - model.trainable_parameters)
    if kernels.matrices != "plain":  # both keep a second copy, for the backward pass
        weights += value_bytes * (model.total_parameters - model.trainable_parameters)
    gradients = trainable // (hardware.ranks if layout.stage >= 2 else 1)
    # Two moments; from stage 1 on, a third copy holds the rank's own part of the weights.
    optimizer = 2 * trainable if layout.stage == 0 else 3 * trainable // hardware.ranks
    on_host = layout.offload if hardware.device == "cuda" else "none"
    if on_host != "none":
        optimizer = 0
        gradients = gradients if layout.stage == 1 else 0
    if layout.stage == 3:
        gathered = 2 * 4 * model.largest_module_parameters
        weights = gathered + (0 if on_host == "all" else weights // hardware.ranks)

    # Values that a layer keeps for one token. The model's own layers keep more, and some of them in fp32.
    layer = value_bytes * (3 * model.layer_outputs // 2 + (2 if kernels.fused else 14) * model.width)
    kept = model.layers - layout.recompute_layers
    activations = tokens * ((kept + 1) * layer + layout.recompute_layers * 4 * model.width)
    with_logits = min(tokens, LOSS_CHUNK_TARGETS[hardware.device]) if packing == "packed" else 2 * tokens
    cached = packing == "packed" and hardware.device == "cpu"  # only a few rows are ever in fp32
    activations += with_logits * model.vocabulary * (value_bytes if cached else 8 + value_bytes)
    return Memory(weights, gradients, optimizer, activations, RUNTIME_BYTES[hardware.device])
