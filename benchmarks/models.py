"""The models that are timed, and the adapter that every side starts from."""

import string
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from tokenizers import Tokenizer, models

from benchmarks.sides import TARGETS

_LLAMA = {"model_type": "llama", "max_position_embeddings": 32768}
# Built with random weights, for a machine that cannot download them.
CONFIGS: dict[str, dict[str, Any]] = {
    "tiny": _LLAMA | {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 512}
    | {"num_attention_heads": 4, "num_key_value_heads": 2},
    "1.5B": {"model_type": "qwen2", "hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
    | {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True},
    "8B": _LLAMA | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    | {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256},
}  # fmt: skip


def model_folder(name: str, scratch: Path) -> str:
    """A name from CONFIGS is built. Any other is a folder or a hub name already."""
    if name not in CONFIGS:
        return name
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**CONFIGS[name], bos_token_id=0, eos_token_id=1, pad_token_id=2)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(scratch / name)
    torch.cuda.empty_cache()
    words = ["<s>", "</s>", "<pad>", *string.printable]
    rules = Tokenizer(models.BPE({word: index for index, word in enumerate(words)}, []))
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=rules, **special).save_pretrained(scratch / name)
    return str(scratch / name)


def starting_adapter(model: str, folder: Path, r: int, alpha: int) -> str:
    with torch.device("meta"):
        base = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(model))
    adapted = peft.get_peft_model(base, peft.LoraConfig(r=r, lora_alpha=alpha, target_modules=TARGETS))
    torch.manual_seed(0)
    state = {name: torch.zeros(p.shape) for name, p in adapted.named_parameters() if p.requires_grad}
    for name, tensor in state.items():
        if "lora_A" in name:
            torch.nn.init.kaiming_uniform_(tensor, a=5**0.5)
    adapted.save_pretrained(folder, state_dict=state, save_embedding_layers=False)
    return str(folder)
