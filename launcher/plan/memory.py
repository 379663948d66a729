"""An estimate of one rank's peak memory."""

from dataclasses import dataclass

from launcher.plan.facts import DataFacts, Hardware, ModelFacts
from launcher.plan.kernels import Kernels
from launcher.spec.job import Offload, Packing, Stage, TrainPrecision

RUNTIME_BYTES = {"cpu": 600 << 20, "cuda": 2 << 30}  # libraries, or the CUDA context, NCCL and workspaces
FRAGMENTATION = {"cpu": 1.2, "cuda": 1.1}
LOSS_CHUNK_TARGETS = {"cpu": 320, "cuda": 2048}
# Attention blocks with more keys compute their weights again in the backward pass, so memory is linear in the length.
MOST_KEYS_KEPT = {"cpu": 1024, "cuda": 0}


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
    graphs_bytes: int = 0

    @property
    def total_bytes(self) -> int:
        return sum(vars(self).values())


@dataclass(frozen=True)
class MemoryModel:
    model: ModelFacts
    data: DataFacts
    hardware: Hardware
    precision: TrainPrecision
    packing: Packing
    bits: int | None = None
    """Of quantised weights."""
    factored: bool = False
    """The optimizer keeps two vectors for each matrix, which count as nothing."""

    @property
    def _value_bytes(self) -> int:
        return 4 if self.precision == "fp32" else 2

    def estimate(self, layout: Layout, kernels: Kernels, tokens: int) -> Memory:
        """`tokens` is the most whose activations are held at once."""
        model, ranks, device = self.model, self.hardware.ranks, self.hardware.device
        trainable = 4 * model.trainable_parameters
        frozen = self._value_bytes * (model.total_parameters - model.trainable_parameters)
        frozen -= round(model.quantised_parameters * (self._value_bytes - ((self.bits or 0) + 0.13) / 8))
        weights = trainable + frozen * (1 if kernels.matrices == "plain" else 2)  # with a copy for the backward pass
        gradients = trainable // (ranks if layout.stage >= 2 else 1)
        # Two moments; from stage 1 on, a third copy holds the rank's own part of the weights.
        optimizer = 2 * trainable if layout.stage == 0 else 3 * trainable // ranks
        optimizer *= not self.factored
        on_host = layout.offload if device == "cuda" else "none"
        if on_host != "none":
            optimizer = 0
            gradients = gradients if layout.stage == 1 else 0
        if layout.stage == 3:
            gathered = 2 * 4 * model.largest_module_parameters
            weights = gathered + (0 if on_host == "all" else weights // ranks)
        activations = self.layers_bytes(layout, kernels, tokens) + self._head(tokens)
        return Memory(weights, gradients, optimizer, activations, RUNTIME_BYTES[device])

    def layers_bytes(self, layout: Layout, kernels: Kernels, tokens: int) -> int:
        """What the layers keep for the backward pass."""
        model, longest = self.model, self.data.longest
        values: float = model.layer_inputs + model.layer_outputs
        # The model's own layers keep norms in fp32, and under autocast each trained layer casts its own input.
        values += (
            -5 * model.width
            if kernels.fused
            else model.activation_values + (9 if model.trains_base else 2) * model.width
        )
        if self.packing == "packed":
            kept = min(longest, MOST_KEYS_KEPT[self.hardware.device])
            values += model.heads * (kept * (1 + self.data.shared) / 2 + 64) * kept / longest
        else:
            values += 2 * model.heads * longest
        layer = tokens * values * self._value_bytes
        if self.precision != "fp32" and layout.stage < 3 and not kernels.fused:  # autocast's copies of the weights
            layer += 2 * model.trainable_parameters / max(1, model.layers)
        kept_layers = min(model.layers, model.layers - layout.recompute_layers + 1)
        kept_bytes = kept_layers * layer + layout.recompute_layers * tokens * 4 * model.width
        return round(FRAGMENTATION[self.hardware.device] * kept_bytes)

    def _head(self, tokens: int) -> int:
        model, device = self.model, self.hardware.device
        if self.packing != "packed":
            logits = tokens * (8 + 3 * self._value_bytes)
        else:  # a CPU has only a few rows in fp32 at a time
            logits = min(tokens, LOSS_CHUNK_TARGETS[device]) * (self._value_bytes + (0 if device == "cpu" else 8))
        gradient = 10 * model.width * model.trains_base  # the head's, as it is summed
        return model.vocabulary * (logits + gradient)
