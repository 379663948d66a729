"""Methods: what is trainable."""

from typing import Any

from launcher.methods.adapter import Houlsby, ParallelAdapter
from launcher.methods.base import Method
from launcher.methods.combined import LoraAdapter, UniPelt
from launcher.methods.compacter import Compacter
from launcher.methods.full import Full
from launcher.methods.ia3 import Ia3
from launcher.methods.lora import Lora
from launcher.methods.prefix import PrefixTuning
from launcher.methods.prompt import PromptTuning
from launcher.methods.selective import BitFit, EmbeddingTuning, HeadTuning, LayerTuning

METHODS: dict[str, type[Method]] = {
    "lora": Lora,
    "full": Full,
    "prompt": PromptTuning,
    "prefix": PrefixTuning,
    "ia3": Ia3,
    "adapter": Houlsby,
    "compacter": Compacter,
    "parallel_adapter": ParallelAdapter,
    "embedding": EmbeddingTuning,
    "bitfit": BitFit,
    "lm_head": HeadTuning,
    "layer": LayerTuning,
    "lora_adapter": LoraAdapter,
    "unipelt": UniPelt,
}


def make_method(spec: Any) -> Method:
    return METHODS[spec.type](spec)
