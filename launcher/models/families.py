"""Where the parts of a model sit, and what its architecture allows."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from launcher.data.example import ModelKind, TokenSequence
from launcher.errors import InputError
from launcher.models.anatomy import ANATOMIES, Block, Side
from launcher.models.linear import MatrixConv1D, MatrixLinear, linear_sizes
from launcher.ops.loss import LogitTransform
from launcher.spec.job import Packing

SHAPE = "pruned_shape"
"""The entry of a cut model's config that has each sublayer's size."""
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
    kind: ClassVar[ModelKind] = "decoder"

    @property
    def config(self) -> Any:
        return self.model.config.get_text_config()

    @property
    def stacks(self) -> dict[Side, Any]:
        """The modules that take embeddings through the layers, in the order in which they run."""
        return {"decoder": (self.model.base_model if self.classifies else self.model).get_decoder()}

    def layers_of(self, stack: nn.Module) -> nn.ModuleList:
        lists = [module for module in stack.modules() if isinstance(module, nn.ModuleList)]
        depth = getattr(self.config, "num_hidden_layers", None) or getattr(self.config, "num_layers", None)
        return next((layers for layers in lists if len(layers) == depth), lists[0] if lists else nn.ModuleList())

    @cached_property
    def layers(self) -> nn.ModuleList:
        return nn.ModuleList(layer for stack in self.stacks.values() for layer in self.layers_of(stack))

    @property
    def has_anatomy(self) -> bool:
        own_code = not type(self.model).__module__.startswith("transformers.models.")
        own_code |= (
            self.kind == "decoder" and FAMILIES.get(self.model.config.model_type) is Encoder
        )  # BERT as a decoder
        # With that flag, BLOOM reads weights without calling their layers.
        return (
            self.model.config.model_type in ANATOMIES
            and not own_code
            and not getattr(self.config, "slow_but_exact", False)
        )

    def blocks(self, *, with_ffn: bool = False) -> list[Block]:
        kind, names = self.model.config.model_type, {module: name for name, module in self.model.named_modules()}
        blocks = [
            ANATOMIES[kind].block(layer, names[layer], side, index)
            for side, stack in (self.stacks.items() if self.has_anatomy else ())
            for index, layer in enumerate(self.layers_of(stack))
        ]
        if not blocks or (with_ffn and not all(block.ffn_output for block in blocks)):
            cause = (
                "is a mixture of experts"
                if blocks
                else f"is not one whose layers we know ({', '.join(sorted(ANATOMIES))})"
            )
            raise InputError(f'method.type: this {kind} model {cause}. Use "lora", "embedding", "lm_head" or "full".')
        return blocks

    def part(self, name: str | None) -> Any:
        return self.model.get_submodule(str(name))

    @property
    def embedding(self) -> Any:
        return self.model.get_input_embeddings()

    @property
    def classifies(self) -> bool:
        """Whether it has a head for classes in place of one for tokens."""
        return type(self.model).__name__.endswith("ForSequenceClassification")

    @property
    def class_head(self) -> dict[str, nn.Module]:
        """By name, all that lies between the last layer and the classes."""
        names = ("score", "classifier", f"{self.model.base_model_prefix}.pooler") if self.classifies else ()
        return {name: module for name, module in self.model.named_modules() if name in names}

    @property
    def head(self) -> Any:
        """The last linear layer."""
        if self.classifies:
            last = getattr(self.model, "score", None) or self.model.classifier
            return getattr(last, "out_proj", last)
        return self.model.get_output_embeddings() or getattr(self.model, "lm_head", None)

    @property
    def width(self) -> int:
        return int(getattr(self.config, SHAPE)["hidden"] if self.is_pruned else self.config.hidden_size)

    @property
    def is_pruned(self) -> bool:
        """To sizes that its config's own fields do not state."""
        return bool(getattr(self.config, SHAPE, None))

    @property
    def output_scale(self) -> float:
        """What T5 multiplies its head's input by."""
        config = self.config
        scaled = getattr(config, "scale_decoder_outputs", config.model_type == "t5" and config.tie_word_embeddings)
        return config.hidden_size**-0.5 if scaled else 1

    @property
    def key_width(self) -> int:
        """Of one token's keys in one layer. In a pruned model, at most."""
        if self.is_pruned or not self.has_anatomy:
            heads = getattr(self.config, "num_key_value_heads", None) or self.config.num_attention_heads
            return int(heads * self.head_size)
        parts = self.blocks()[0].attentions[0]
        outputs, layout = linear_sizes(self.part(parts.key))[1], self.qkv_layout(parts.key)
        return len(self.qkv_rows(layout, outputs)[1]) if layout else outputs

    @property
    def head_size(self) -> int:
        """Of one attention head."""
        config = self.config
        return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)

    def name_of(self, wanted: nn.Module) -> str:
        return next(name for name, module in self.model.named_modules() if module is wanted)

    @property
    def logit_transform(self) -> LogitTransform:
        if self.classifies:
            return LogitTransform()
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        return LogitTransform(scale, getattr(self.config, "final_logit_softcapping", None))

    def linears(self) -> dict[str, nn.Module]:
        """The stacks' linear layers and the head for tokens, by name: all that can be swapped for another layer."""
        inside = {self.head, *(module for stack in self.stacks.values() for module in stack.modules())}
        inside -= {module for part in self.class_head.values() for module in part.modules()}
        # A state-space mixer reads these two weights without calling their layers.
        mixers = [module for module in inside if hasattr(module, "A_log") and "mamba" in type(module).__name__.lower()]
        bypassed = {getattr(mixer, name, None) for mixer in mixers for name in ("dt_proj", "out_proj")}
        return {
            name: module
            for name, module in self.model.named_modules()
            if module in inside and module not in bypassed and _is_plain_linear(module) and all(linear_sizes(module))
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

    @property
    def cache_lifetime(self) -> int | None:
        """The length past which the stock `generate` drops its keys and values, as LongRoPE changes all positions."""
        is_phi = self.config.model_type in ("phi3", "phimoe")
        return getattr(self.config, "original_max_position_embeddings", None) if is_phi else None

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


class Encoder(Family):
    """BERT and RoBERTa, always with a class head."""

    kind: ClassVar[ModelKind] = "encoder"

    @property
    def stacks(self) -> dict[Side, Any]:
        return {"encoder": self.model.base_model}

    @property
    def first_position(self) -> int:
        return first_position(self.config)

    def token_types(self, ids: np.ndarray) -> np.ndarray:
        """1 for the second text of a pair. It follows the first separator, which is also the token that ends a row."""
        return np.asarray(
            (np.arange(len(ids)) > (ids == ids[-1]).argmax())
            & (self.config.type_vocab_size > 1 and not self.first_position)
        )

    def classified(self, first: Tensor) -> Tensor:
        """Logits from the last layer's output at each row's first token, `[rows, 1, width]`."""
        pooler = self.model.base_model.pooler
        return self.model.classifier(first if pooler is None else self.model.dropout(pooler(first)))

    def packing_limit(self, longest: int) -> tuple[Packing, str] | None:
        return _OWN_ROWS if getattr(self.model, "needs_own_rows", False) else None


class EncoderDecoder(Family):
    kind: ClassVar[ModelKind] = "encoder_decoder"

    @property
    def config(self) -> Any:
        return self.model.config

    @property
    def stacks(self) -> dict[Side, Any]:
        return {"encoder": self.model.get_encoder(), "decoder": self.model.get_decoder()}

    def layers_of(self, stack: nn.Module) -> nn.ModuleList:
        return next(module for module in stack.modules() if isinstance(module, nn.ModuleList))

    def source_and_answer(self, sequence: TokenSequence) -> tuple[np.ndarray, np.ndarray]:
        """What the encoder and the decoder read. The encoder has all that comes before the first supervised token."""
        start = sequence.answer_start
        return sequence.ids[:start], np.r_[self.config.decoder_start_token_id, sequence.inputs[start:]]

    def packing_limit(self, longest: int) -> tuple[Packing, str] | None:
        if self.config.model_type not in ("t5", "mt5"):
            return "padded", "this model counts positions from the start of a row"
        if any(p.requires_grad for name, p in self.model.named_parameters() if "relative_attention_bias" in name):
            return "padded", "the bias for positions is trained"
        return _OWN_ROWS if getattr(self.model, "needs_own_rows", False) else None


_OWN_ROWS: tuple[Packing, str] = ("padded", "in an encoder, this method needs a row for each example")
FAMILIES: dict[str, type[Family]] = {
    "gpt_bigcode": BigCode,
    "chatglm": ChatGlm,
    "codegen": CodeGen,
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), Encoder),
}


def family_type(config: Any) -> type[Family]:
    found = FAMILIES.get(config.model_type, EncoderDecoder if config.is_encoder_decoder else Family)
    return Family if found is Encoder and getattr(config, "is_decoder", False) else found


def family_of(model: PreTrainedModel) -> Family:
    return family_type(model.config)(model)


def first_position(config: Any) -> int:
    """RoBERTa's positions start after that of its padding."""
    return int(config.pad_token_id + 1) if config.model_type.endswith("roberta") else 0


def _is_plain_linear(module: nn.Module) -> bool:
    """Some routers are subclasses that return more than a product."""
    kind = type(module)
    return (
        kind in (Conv1D, MatrixConv1D, MatrixLinear)
        or kind.forward is nn.Linear.forward
        or kind.__name__ == "FalconLinear"
    )
