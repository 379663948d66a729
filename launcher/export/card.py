"""The model card of an exported folder. It may be published, so it names files without their folders."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml

from launcher.data.example import ModelKind
from launcher.data.formats import FORMATS, restore_format
from launcher.data.formats.base import TYPED
from launcher.data.prompter import Prompter
from launcher.data.rows import Row
from launcher.export.description import Description
from launcher.export.peft import CONFIG
from launcher.export.serving import is_whole_model, needs_our_shapes, serving
from launcher.export.trained import finished_run
from launcher.files import drafting, read_json, write_json
from launcher.reports.metrics import Scores, finite, is_overall, logged_scores
from launcher.reports.run_folder import RunFolder, checkpoint_step
from launcher.spec.objectives import head_labels
from launcher.version import VERSION

log = logging.getLogger(__name__)

CARD, TRAINING = "README.md", "training.json"


@dataclass(frozen=True)
class Training:
    """What a card says beyond the description. It lies beside the card, for exports that are made from that folder."""

    sources: list[dict[str, Any]] = field(default_factory=list)
    settings: dict[str, Any] = field(default_factory=dict)
    eval_before: Scores = field(default_factory=dict)
    eval: Scores = field(default_factory=dict)
    test: Scores = field(default_factory=dict)

    @classmethod
    def of(cls, spec: dict[str, Any], report: dict[str, Any]) -> Self:
        """From what a run's spec.json and run_report.json hold."""
        sources = [
            {"name": _public(one["path"] or one["hub"]), "is_on_hub": _is_hub_name(one["hub"] or "")}
            for one in spec["data"]["train"]
        ]
        settings = {
            "step": report.get("result_step", report["steps"]),
            "batch_size": spec["train"]["batch_size"],
            "optimizer": spec["optimizer"]["type"],
            "lr": spec["optimizer"]["lr"],
            "schedule": spec["schedule"]["type"],
        } | {name: report[name] for name in ("trainable_parameters", "total_parameters") if name in report}
        settings |= {"sparsity": round(report["pruning"]["sparsity"], 3)} if "pruning" in report else {}

        def overall(part: str) -> Scores:  # the names of groups are cells of the data
            sets = finite(report.get(part) or {})
            return {name: {key: own[key] for key in own if is_overall(key)} for name, own in sets.items()}

        return cls(sources, settings, *map(overall, ("eval_before", "eval", "test")))

    @classmethod
    def find(cls, folder: Path) -> Self:
        """Of a result, an export or a checkpoint. Scores are only ever those of these very weights."""
        if (folder / TRAINING).exists():
            return cls(**read_json(folder / TRAINING))
        if (run := RunFolder.around(folder)) and finished_run(folder):
            return cls.of(read_json(run.spec), read_json(run.report))
        if run and folder.parent == run.checkpoints and re.fullmatch(r"step-\d+", folder.name):
            step = checkpoint_step(folder)
            return cls.of(read_json(run.spec), {"steps": step, "eval": logged_scores(run.metrics, step)[1]})
        return cls()


def write_card(
    folder: Path, description: Description, prompter: Prompter, training: Training, *, announce: bool = False
) -> None:
    """Into a folder that holds the rest of an export. With `announce`, what vLLM needs is logged too."""
    name, kind = description.model.name, prompter.kind
    chat = restore_format(description.form, prompter, description.objective).chat
    served = serving(
        folder, description, kind, chat=chat, shown=folder.name, base=name if _is_hub_name(name) else "BASE_FOLDER"
    )
    parts = [
        f"---\n{yaml.safe_dump(_metadata(folder, description, kind, training), sort_keys=False)}---",
        f"# {_code(_public(name))}, tuned with zerolora {VERSION}",
        _table(["", ""], _facts(description, training)),
        *_scores(training),
        "## Prompts",
        *_prompts(description, prompter),
        "## Loading",
        *_loading(folder, description, kind),
        "## Serving",
        served.advice,
        *[_block("\n".join(served.commands), "sh")] * bool(served.commands),
    ]
    write_json(folder / TRAINING, asdict(training))
    with drafting(folder / CARD) as draft:
        draft.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    if announce:
        here = serving(folder, description, kind, chat=chat, shown=str(folder), base=name)
        log.info("%s", "\n  ".join([here.advice, *here.commands]))


def _metadata(folder: Path, description: Description, kind: ModelKind, training: Training) -> dict[str, Any]:
    """As the Hugging Face hub reads it."""
    classifies, name = head_labels(description.objective), description.model.name
    values = {
        "base_model": _is_hub_name(name) and not description.model.random_weights and name,
        "library_name": "transformers" if is_whole_model(folder) else (folder / CONFIG).exists() and "peft",
        "pipeline_tag": "text-classification" if classifies else kind == "decoder" and "text-generation",
        "datasets": [source["name"] for source in training.sources if source["is_on_hub"]],
        "tags": ["zerolora", description.method.type, description.objective.type],
    }
    return {key: value for key, value in values.items() if value}


def _facts(description: Description, training: Training) -> Iterator[list[str]]:
    model = description.model
    at = f" at {_code(model.revision)}" if model.revision else ""
    held = f", in {model.quantize} bits" if model.quantize else ""
    yield ["Base model", _code(_public(model.name)) + (at if _is_hub_name(model.name) else ", a local folder") + held]
    if changes := model.model_dump(
        include={"config_overrides", "max_positions", "random_weights"}, exclude_defaults=True
    ):
        yield ["Changes to it", _settings(changes)]
    yield ["Method", _settings(description.method.model_dump(mode="json"))]
    yield ["Objective", _settings(description.objective.model_dump(mode="json"))]
    yield ["Data", ", ".join(_code(source["name"]) for source in training.sources) or "Not recorded"]
    yield ["Training", _settings(training.settings | {"precision": description.precision, "seed": description.seed})]


def _settings(values: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        if isinstance(value, str):
            return Path(value).name if Path(value).is_absolute() else value
        return json.dumps(value, ensure_ascii=False)

    kind = [_code(values["type"])] if "type" in values else []
    chosen = (key for key, value in values.items() if key != "type" and value not in (None, []) and value is not False)
    return ", ".join([*kind, *(f"{key} {_code(shown(values[key]))}" for key in chosen)])


def _scores(training: Training) -> list[str]:
    def number(value: float | None) -> str:
        return "" if value is None else f"{value:.4f}"

    rows = [
        [f"{_code(name)} ({part})", _code(metric), number(before.get(name, {}).get(metric)), number(value)]
        for part, sets, before in (("eval", training.eval, training.eval_before), ("test", training.test, {}))
        for name, own in sets.items()
        for metric, value in own.items()
    ]
    return ["## Scores", _table(["Set", "Metric", "Before", "After"], rows) if rows else "None were recorded."]


def _prompts(description: Description, prompter: Prompter) -> list[str]:
    form = description.form
    format_ = restore_format(form, prompter, description.objective)
    if format_.chat:
        return ["Use the chat template of the tokenizer in this folder."]
    if template := form.get("template"):
        return ["Fill in this template, and use no chat template:", _block(template["prompt"], "text")]
    if form["format"] not in FORMATS:
        return [f"The format {_code(form['format'])} writes them. It is not part of zerolora."]
    if head_labels(description.objective):
        return [f"The model reads {' and '.join(map(_code, form.get('columns', ['text'])))}, and gives a class."]
    cells = {name: f"{{{name}}}" for name in form.get("columns", ())}
    written = format_.text(Row(cells, TYPED) if cells else "{prompt}").prompt
    return ["Write them in this form, and use no chat template:", _block(written, "text")]


def _loading(folder: Path, description: Description, kind: ModelKind) -> list[str]:
    here, labels = json.dumps(folder.name, ensure_ascii=False), head_labels(description.objective)
    ours = [
        "With zerolora, which puts prompts in the trained form:",
        _block(f'import launcher\n\ntuned = launcher.load({here})\nprint(tuned.generate("Hello"))', "python"),
    ]
    is_stock_adapter = (folder / CONFIG).exists() and not description.model.changes
    if needs_our_shapes(folder) or not (is_whole_model(folder) or is_stock_adapter):
        return ours
    task = "SequenceClassification" if labels else "CausalLM" if kind == "decoder" else "Seq2SeqLM"
    library, auto = ("transformers", "AutoModelFor") if is_whole_model(folder) else ("peft", "AutoPeftModelFor")
    trust = ", trust_remote_code=True" * description.model.trust_remote_code
    classes = f", num_labels={len(labels)}" if labels and library == "peft" else ""
    lines = [
        *["import peft"] * (library == "peft"),
        "import transformers\n",
        f"tokenizer = transformers.AutoTokenizer.from_pretrained({here}{trust})",
        f"model = {library}.{auto}{task}.from_pretrained({here}{classes}{trust})",
    ]
    if library == "peft" and description.stop_ids:
        lines.append(f"model.generation_config = transformers.GenerationConfig.from_pretrained({here})  # stop tokens")
    rounded = library == "peft" and description.model.quantize
    note = ", which makes no summaries" * (description.objective.type == "autocompressor")
    note += ", which loads the base without the rounding that the adapter was trained on" * bool(rounded)
    return [*ours, f"With {library}{note}:", _block("\n".join(lines), "python")]


def _is_hub_name(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name))


def _public(name: str) -> str:
    return name if _is_hub_name(name) else Path(name).name


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])


def _code(text: str) -> str:
    """Users' text stays text, on one line."""
    text = " ".join(text.splitlines())
    space = " " * ("`" in text or not text)
    return f"{_fence(text, 1)}{space}{text}{space}{_fence(text, 1)}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"


def _table(header: list[str], rows: Iterable[list[str]]) -> str:
    lines = (" | ".join(cell.replace("|", r"\|") for cell in row) for row in (header, ["---"] * len(header), *rows))
    return "\n".join(f"| {line} |" for line in lines)
