"""Where the parts of a model sit, and what its architecture allows."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.errors import InputError
from launcher.ops.loss import LogitTransform
from launcher.spec.job import Packing

QkvLayout = Literal["contiguous", "per_head", "thirds"]
# Each name goes with one layout in all the models that use it, except where a family says otherwise.
FUSED_QKV: dict[str, QkvLayout] = {
    "c_attn": "contiguous",
    "qkv_proj": "contiguous",
    "Wqkv": "contiguous",
    "W_pack": "contiguous",
    "query_key_value": "per_head",
    "wqkv": "per_head",
}


@dataclass(frozen=True)
class Family:
    """A decoder that follows the conventions of transformers. Subclasses hold the exceptions."""

    model: PreTrainedModel

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def layers(self) -> nn.ModuleList:
        stacks = [module for module in self.model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
        depth = getattr(self.config, "num_hidden_layers", None) or getattr(self.config, "num_layers", None)
        return next((stack for stack in stacks if len(stack) == depth), stacks[0] if stacks else nn.ModuleList())

    @property
    def embedding(self) -> nn.Module:
        return self.model.get_input_embeddings()

    @property
    def head(self) -> Any:
        return self.model.get_output_embeddings() or getattr(self.model, "lm_head", None)

    @property
    def head_size(self) -> int:
        """Of one attention head."""
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def name_of(self, wanted: nn.Module) -> str:
        return next(name for name, module in self.model.named_modules() if module is wanted)

    @property
    def logit_transform(self) -> LogitTransform:
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        return LogitTransform(scale, getattr(self.config, "final_logit_softcapping", None))

    def linears(self) -> dict[str, nn.Module]:
        """The decoder's linear layers and the head, by name: all that can be swapped for another layer."""
        inside = {*self.model.get_decoder().modules(), self.head}
        # A state-space mixer reads these two weights without calling their layers.
        mixers = [module for module in inside if hasattr(module, "A_log") and "mamba" in type(module).__name__.lower()]
        bypassed = {getattr(mixer, name, None) for mixer in mixers for name in ("dt_proj", "out_proj")}
        return {
            name: module
            for name, module in self.model.named_modules()
            if module in inside and module not in bypassed and _is_plain_linear(module)
        }

    def qkv_layout(self, name: str) -> QkvLayout | None:
        """None for a layer that is not a fused QKV."""
        return FUSED_QKV.get(name.rpartition(".")[2])

    def qkv_rows(self, layout: QkvLayout, outputs: int) -> list[Tensor]:
        """The output rows of a fused layer that are Q, K and V."""
        heads, size = self.config.num_attention_heads, self.head_size
        groups, rest = divmod(outputs // size - heads, 2)
        rows = torch.arange(outputs, device="cpu")
        if layout == "thirds" and outputs % 3 == 0:
            return list(rows.chunk(3))
        if layout == "thirds" or outputs % size or rest or groups < 1 or heads % groups:
            raise InputError(f"method.enable_lora: {outputs} outputs cannot be cut into Q, K and V as {layout}.")
        if layout == "contiguous":
            return list(rows.split([heads * size, groups * size, groups * size]))
        return [part.flatten() for part in rows.view(groups, -1).split([heads // groups * size, size, size], dim=1)]

    @property
    def skips_modules(self) -> bool:
        lists = (module for name, module in self.model.named_modules() if name.endswith("experts"))
        return any(isinstance(experts, nn.ModuleList | nn.ModuleDict) for experts in lists)

    def packing_limit(self, longest: int) -> tuple[Packing, str] | None:
        """The best packing and why, if the architecture rules out the packed path. The probe finds the rest."""
        rope = getattr(self.config, "rope_parameters", None) or {}
        for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
            if settings.get("rope_type") in ("dynamic", "longrope"):
                original = settings.get("original_max_position_embeddings") or self.config.max_position_embeddings
                if longest > original:
                    return "single", f"past {original} tokens, this model's positions depend on the longest in a pass"
        kinds = set(getattr(self.config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
        if kinds or getattr(self.model, "_is_stateful", False):
            return (
                "padded",
                f"this model has {' and '.join(sorted(kinds)) or 'recurrent'} layers, which cannot be packed",
            )
        if not self.model._can_set_attn_implementation():
            return "padded", "this model's attention cannot be replaced"
        return None


class BigCode(Family):
    def qkv_layout(self, name: str) -> QkvLayout | None:
        return super().qkv_layout(name) and "per_head"


class ChatGlm(Family):
    def qkv_layout(self, name: str) -> QkvLayout | None:
        layout = super().qkv_layout(name)
        return "contiguous" if layout and getattr(self.config, "multi_query_attention", False) else layout


class CodeGen(Family):
    def qkv_layout(self, name: str) -> QkvLayout | None:
        return None  # four blocks, each in the order Q, V, K


FAMILIES: dict[str, type[Family]] = {"gpt_bigcode": BigCode, "chatglm": ChatGlm, "codegen": CodeGen}


def family_of(model: PreTrainedModel) -> Family:
    return FAMILIES.get(model.config.model_type, Family)(model)


def linear_sizes(layer: Any) -> tuple[int, int]:
    """Inputs and outputs. The weight's own shape is empty while it is sharded."""
    return (layer.nx, layer.nf) if isinstance(layer, Conv1D) else (layer.in_features, layer.out_features)


def _is_plain_linear(module: nn.Module) -> bool:
    """Some routers are subclasses that return more than a product."""
    kind = type(module)
    return kind is Conv1D or kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
