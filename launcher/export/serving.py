"""What vLLM needs to serve an exported folder, going by its files."""

import shlex
from dataclasses import dataclass
from pathlib import Path

from launcher.data.example import ModelKind
from launcher.export.description import Description
from launcher.export.peft import CONFIG
from launcher.files import read_json
from launcher.methods import make_method
from launcher.models.families import SHAPE
from launcher.spec.objectives import head_labels

RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes
TEMPLATE = "chat_template.jinja"
# vLLM refuses an adapter with the first three. It does not read the fourth.
_BEYOND_VLLM = {
    "use_dora": "it is DoRA",
    "modules_to_save": "it trains whole modules",
    "trainable_token_indices": "it trains the embeddings of tokens",
    "rank_pattern": "its layers differ in rank",
}


@dataclass(frozen=True)
class Serving:
    advice: str
    commands: list[str]


def is_whole_model(folder: Path) -> bool:
    return (folder / "config.json").exists() and not (folder / CONFIG).exists()


def needs_our_shapes(folder: Path) -> bool:
    return is_whole_model(folder) and SHAPE in read_json(folder / "config.json")


def serving(folder: Path, description: Description, kind: ModelKind, *, chat: bool, shown: str, base: str) -> Serving:
    """The commands call the folder `shown`, and the base model `base`."""
    method, model = description.method, description.model
    if kind == "encoder_decoder":
        return Serving("vLLM's support for encoder-decoders is limited, so serve this with the lines that load it.", [])
    route = "/classify" if head_labels(description.objective) else "/v1/chat/completions" if chat else "/v1/completions"
    trust = ["--trust-remote-code"] * model.trust_remote_code
    if description.objective.type == "autocompressor":
        return Serving("vLLM makes no summaries. Use `zerolora compress` and `generate`, or launcher.load.", [])
    if needs_our_shapes(folder):
        return Serving('vLLM cannot serve layers of different sizes. Prune with prune.shape "uniform" for that.', [])
    if is_whole_model(folder):
        advice = f"vLLM reads the tokenizer, its template and the stop tokens from this folder. Ask at {route}."
        return Serving(advice, [shlex.join(["vllm", "serve", shown, *trust])])
    if reason := _why_merge(folder, description):
        if not make_method(method).mergeable:
            return Serving(
                f"vLLM cannot serve this: {reason}, and it cannot be merged. Use the lines that load it.", []
            )
        proviso = " That needs a base which has those biases." * (method.type == "bitfit")
        export = ["zerolora", "export", shown, "--format", "merged", "--to", "merged"]
        return Serving(
            f"For vLLM, merge this adapter first, as {reason}.{proviso} Ask at {route}.",
            [shlex.join(export), shlex.join(["vllm", "serve", "merged", *trust])],
        )
    rank = next(rank for rank in RANKS if rank >= read_json(folder / CONFIG)["r"])
    command = ["vllm", "serve", base, *(["--revision", model.revision] if model.revision else []), *trust]
    command += ["--enable-lora", "--max-lora-rank", str(rank), "--lora-modules", f"tuned={shown}"]
    command += ["--generation-config", shown]
    command += ["--chat-template", f"{shown}/{TEMPLATE}"] * (chat and (folder / TEMPLATE).exists())
    return Serving(
        "vLLM takes the template and the stop tokens from the base model unless it is given the adapter's, as here. "
        f'Ask at {route} for the model "tuned". If vLLM has no LoRA for this architecture, merge the adapter.',
        [shlex.join(command)],
    )


def _why_merge(folder: Path, description: Description) -> str | None:
    if description.method.type != "lora":
        return f"its method is {description.method.type}, not LoRA"
    config = read_json(folder / CONFIG)
    reasons = {reason: config.get(key) for key, reason in _BEYOND_VLLM.items()}
    reasons[f"its rank is above {RANKS[-1]}"] = config["r"] > RANKS[-1]
    reasons["it adapts the head"] = any(name.endswith(("lm_head", "embed_out")) for name in config["target_modules"])
    reasons["it was trained on a quantised base"] = description.model.quantize
    reasons[f"its base was changed by {' and '.join(description.model.changes)}"] = description.model.changes
    return next((reason for reason, holds in reasons.items() if holds), None)
