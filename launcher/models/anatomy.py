"""Where attention and the FFN sit in each family's layers."""

from dataclasses import dataclass
from typing import Literal

from torch import nn

Side = Literal["encoder", "decoder"]


@dataclass(frozen=True)
class AttentionParts:
    """Full names. A fused layer has one name for the query, the key and the value."""

    name: str
    query: str
    key: str
    value: str
    output: str
    is_cross: bool


@dataclass(frozen=True)
class Block:
    side: Side
    index: int
    attentions: list[AttentionParts]
    """Its own first, and then any that reads the encoder."""
    attention_norms: list[str]
    ffn_input: str | None
    ffn_output: str | None
    """None where the FFN is a mixture of experts."""


@dataclass(frozen=True)
class Anatomy:
    """Names within a layer, or within an attention. Where there are several, each model has one of them."""

    attention: str
    projections: tuple[str, str, str, str]
    norms: tuple[str, ...]
    ffn_inputs: tuple[str, ...]
    ffn_outputs: tuple[str, ...]
    cross_attention: str = ""

    def block(self, layer: nn.Module, name: str, side: Side, index: int) -> Block:
        inside = {inner for inner, _ in layer.named_modules() if inner}

        def found(names: tuple[str, ...]) -> list[str]:
            return [f"{name}.{inner}" for inner in names if inner in inside]

        attentions = []
        for place, owner in enumerate(found((self.attention, self.cross_attention))):
            query, key, value, output = (f"{owner}.{part}" for part in self.projections)
            attentions.append(AttentionParts(owner, query, key, value, output, is_cross=place > 0))
        first, last = (next(iter(found(names)), None) for names in (self.ffn_inputs, self.ffn_outputs))
        return Block(side, index, attentions, found(self.norms), first, last)


_GATED = (("input_layernorm",), ("mlp.gate_proj", "mlp.gate_up_proj"), ("mlp.down_proj",))
_FUSED = ("query_key_value", "query_key_value", "query_key_value", "dense")
_NEOX = (("input_layernorm", "ln_attn"), ("mlp.dense_h_to_4h",), ("mlp.dense_4h_to_h",))
_OUT_PROJ = ("q_proj", "k_proj", "v_proj", "out_proj")
_LIKE_LLAMA = "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3_text glm glm4 granite smollm3"
_T5 = Anatomy(
    "layer.0.SelfAttention",
    ("q", "k", "v", "o"),
    ("layer.0.layer_norm",),
    tuple(f"layer.{place}.DenseReluDense.{name}" for place in (1, 2) for name in ("wi", "wi_0")),
    ("layer.1.DenseReluDense.wo", "layer.2.DenseReluDense.wo"),
    "layer.1.EncDecAttention",
)
_BERT = Anatomy(
    "attention",
    ("self.query", "self.key", "self.value", "output.dense"),
    ("attention.output.LayerNorm",),
    ("intermediate.dense",),
    ("output.dense",),
)
_BART = Anatomy("self_attn", _OUT_PROJ, ("self_attn_layer_norm",), ("fc1",), ("fc2",), "encoder_attn")
ANATOMIES = {
    **dict.fromkeys(_LIKE_LLAMA.split(), Anatomy("self_attn", ("q_proj", "k_proj", "v_proj", "o_proj"), *_GATED)),
    **dict.fromkeys(("bloom", "falcon"), Anatomy("self_attention", _FUSED, *_NEOX)),
    **dict.fromkeys(("t5", "mt5"), _T5),
    **dict.fromkeys(("bart", "opt"), _BART),
    **dict.fromkeys(("bert", "roberta", "xlm-roberta"), _BERT),
    "phi3": Anatomy("self_attn", ("qkv_proj", "qkv_proj", "qkv_proj", "o_proj"), *_GATED),
    "gpt_neox": Anatomy("attention", _FUSED, *_NEOX),
    "gpt2": Anatomy("attn", ("c_attn", "c_attn", "c_attn", "c_proj"), ("ln_1",), ("mlp.c_fc",), ("mlp.c_proj",)),
    "gptj": Anatomy("attn", _OUT_PROJ, ("ln_1",), ("mlp.fc_in",), ("mlp.fc_out",)),
}
