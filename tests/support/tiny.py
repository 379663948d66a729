"""Seeded two-layer models from the real config classes, with small real tokenizers."""

import json
import random
import shutil
from functools import cache
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

WORDS = ("the", "cat", "sat", "on", "a", "mat", "dog", "ran", "far", "and", "sun", "is", "red", "blue", "we", "go")
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
VOCABULARY = 331  # odd sizes leave ZeRO's partitions uneven

_COMMON = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
_LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 45,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.15,
}
_GPT = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.15}
_MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _LLAMA | _MIXED | {"head_dim": 12, "query_pre_attn_scalar": 9}
_MHA = {key: value for key, value in _LLAMA.items() if key != "num_key_value_heads"}
_TWO_WAY = {"pad_token_id": 2, "decoder_start_token_id": 2}
_BART = {"layers": 2, "attention_heads": 4, "ffn_dim": 45}
CONFIGS = {
    "llama": ("llama", _LLAMA),
    "llama_tied": ("llama", _LLAMA | {"tie_word_embeddings": True}),
    "qwen2": ("qwen2", _LLAMA),
    "qwen3": ("qwen3", _LLAMA | {"head_dim": 12}),
    "mistral": ("mistral", _LLAMA | {"sliding_window": 8}),
    "gemma": ("gemma", _LLAMA | {"head_dim": 12}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 2.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", _LLAMA | {"original_max_position_embeddings": 512}),
    "glm": ("glm", _LLAMA | {"head_dim": 8}),
    "gpt2": ("gpt2", _GPT),
    "gptj": ("gptj", _GPT | {"rotary_dim": 4}),
    "gpt_neox": ("gpt_neox", _MHA),
    "opt": ("opt", _MHA | {"ffn_dim": 45, "word_embed_proj_dim": 24, "init_std": 0.15}),
    "granite": ("granite", _LLAMA | {"logits_scaling": 3.0, "residual_multiplier": 0.5}),
    "falcon": ("falcon", _MHA | {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "bloom": ("bloom", {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15}),
    "mixtral": ("mixtral", _LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 48}),
    "qwen2_moe": (
        "qwen2_moe",
        _LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
        | {"shared_expert_intermediate_size": 24},
    ),
    "mamba": ("mamba", {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4}),
    "t5": ("t5", _TWO_WAY | {"d_model": 32, "d_kv": 6, "d_ff": 45, "num_layers": 2, "num_heads": 4}),
    "flan_t5": (
        "t5",
        _TWO_WAY | {"d_model": 32, "d_kv": 8, "d_ff": 45, "num_layers": 2, "num_heads": 4, "num_decoder_layers": 1}
        | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
    ),
    "bart": (
        "bart",
        _TWO_WAY | {"d_model": 32, "max_position_embeddings": 512, "init_std": 0.15, "forced_eos_token_id": None}
        | {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _BART.items()},
    ),
    "roberta": ("roberta", _MHA | {"pad_token_id": 2, "type_vocab_size": 1}),
    "bert": ("bert", _MHA | {"pad_token_id": 2}),
}  # fmt: skip
ENCODER_DECODERS, ENCODERS = ["t5", "flan_t5", "bart"], ["roberta", "bert"]
PACKED = ["llama", "qwen2", "qwen3", "mistral", "gemma2", "gemma3", "phi3", "glm", "gpt2", "gptj", "gpt_neox", "opt"]


def sentence(rng, words):
    return " ".join(rng.choices(WORDS, k=words))


def make_rows(count, seed=0):
    """Rows of unequal length. Two in three start alike."""
    rng = random.Random(seed)
    start = "we go on and on and the sun is "
    return [
        {
            "prompt": start * (index % 3 > 0) + sentence(rng, rng.randint(1, 6)) + ":",
            "completion": " " + sentence(rng, rng.randint(1, 14)),
        }
        for index in range(count)
    ]


def labelled_rows(count, seed=0, labels=("no", "yes", "maybe")):
    """The first word gives the label away."""
    rng = random.Random(seed)
    texts = (f"{WORDS[n % len(labels)]} {sentence(rng, rng.randint(1, 9))}" for n in range(count))
    return [{"text": text, "label": labels[n % len(labels)]} for n, text in enumerate(texts)]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


@cache
def _trained_rules(style):
    rng = random.Random(0)
    corpus = [sentence(rng, 8) for _ in range(100)] + ["Call db.get() x.get y.get .get"] * 200
    special = ["<s>", "</s>", "<|start|>", "<|end|>"]
    tokenizer = Tokenizer(models.BPE())
    if style == "bytes":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    else:  # as SentencePiece: every text starts with a space, and `.get` is one token
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
        alphabet = [chr(code) for code in range(33, 127)] + ["\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(corpus, trainer)
    tokenizer.add_tokens([f"<spare{index}>" for index in range(VOCABULARY - tokenizer.get_vocab_size())])
    return tokenizer.to_str()


def make_tokenizer(style="bytes", around="<s> $A", chat_template=None, pad="</s>"):
    rules = Tokenizer.from_str(_trained_rules(style))
    special = [("<s>", 0), ("</s>", 1), ("<|start|>", 2)]
    rules.post_processor = processors.TemplateProcessing(around, "<s> $A </s> $B:1 </s>:1", special)
    return PreTrainedTokenizerFast(
        tokenizer_object=rules, bos_token="<s>", eos_token="</s>", pad_token=pad, chat_template=chat_template
    )


def make_model(name, **changes):
    kind, settings = CONFIGS[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **(_COMMON | settings | changes))
    auto = "Seq2SeqLM" if name in ENCODER_DECODERS else "MaskedLM" if name in ENCODERS else "CausalLM"
    model = getattr(transformers, f"AutoModelFor{auto}").from_config(config, attn_implementation="eager")
    if name == "flan_t5":  # as published: a head of its own, although transformers ties it in any config
        model.lm_head.weight = torch.nn.Parameter(0.2 * torch.randn_like(model.lm_head.weight))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms of one and biases of zero would hide their own absence
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model.eval()


def save_model(folder, name, tokenizer=None, dtype=torch.float32, **changes):
    transformers.logging.disable_progress_bar()
    if name == "remote":
        return _save_remote_model(folder)
    make_model(name, **changes).to(dtype).save_pretrained(folder)
    if name in ENCODER_DECODERS + ENCODERS:
        tokenizer = make_tokenizer(around="$A </s>" if "t5" in name else "<s> $A </s>", pad="<|start|>")
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def _save_remote_model(folder):
    from tests.support.remote_glm import TinyGlmConfig, TinyGlmForCausalLM

    torch.manual_seed(0)
    classes = {"AutoConfig": "remote_glm.TinyGlmConfig", "AutoModelForCausalLM": "remote_glm.TinyGlmForCausalLM"}
    TinyGlmForCausalLM(TinyGlmConfig(vocab_size=VOCABULARY, auto_map=classes)).save_pretrained(folder)
    shutil.copy(Path(__file__).with_name("remote_glm.py"), folder)
    make_tokenizer(around="$A <|start|> <s>").save_pretrained(folder)
    return str(folder)
