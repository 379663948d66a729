"""Which format a method's result takes, and the `export` command's choice of another."""

from pathlib import Path
from typing import Literal, assert_never

import torch
from torch import Tensor

from launcher.data.batch import pack
from launcher.data.example import TokenSequence
from launcher.data.formats import restore_format
from launcher.data.prompter import Prompter
from launcher.engine.backend import read_whole
from launcher.errors import InputError
from launcher.export.adapter import Adapter
from launcher.export.loralib import write_loralib
from launcher.export.merged import export_merged
from launcher.export.peft import write_peft
from launcher.export.trained import Trained, folder_source
from launcher.export.whole_model import Result, export_tuned
from launcher.models.network import Network
from launcher.models.precision import DTYPES
from launcher.spec.job import Precision
from launcher.spec.methods import LoraSpec

ExportFormat = Literal["peft", "loralib", "merged"]


def _adapter_result(run: Path, result: Result) -> Path:
    adapter = Adapter.of(result.model, read_whole)
    result.ranks.on_first(
        lambda: write_peft(run / "adapter", adapter, result.model, result.tokenizer, result.description)
    )
    return run / "adapter"


def _model_result(run: Path, result: Result) -> Path:
    export_tuned(run / "model", result)
    return run / "model"


RESULTS = {"lora": _adapter_result, "full": _model_result}
"""By method: writes the result into a run folder, and may free the model. Every rank must make the call."""


def export(trained: Trained, format_: ExportFormat, to: Path, precision: Precision | None = None) -> None:
    """`precision` is that of a merged model's weights. By default, the one that the base is stored in."""
    if to.exists() and (to.is_file() or format_ == "loralib" or any(to.iterdir())):
        raise InputError(
            f"--to: {to} exists already. Remove it, or name a new {'file' if format_ == 'loralib' else 'folder'}."
        )
    description, method = trained.description, trained.description.method
    if format_ != "merged" and not isinstance(method, LoraSpec):
        raise InputError(f'--format {format_} is for LoRA, and this run\'s method is "{method.type}". Use merged.')
    source = trained.source()
    model, tokenizer = trained.load(source, torch.float32 if precision == "fp32" else None), source.tokenizer
    match format_:
        case "peft":
            write_peft(to, Adapter.of(model, Tensor.detach), model, tokenizer, description)
        case "loralib":
            assert isinstance(method, LoraSpec)
            write_loralib(to, Adapter.of(model, Tensor.detach), model, method)
        case "merged":
            prompter = Prompter(tokenizer, description.model.template_date)
            text = restore_format(description.form, prompter).text("What is two and two?", "Two and two are four.")
            sample = pack([TokenSequence.of([], prompter.sequence(text).ids.tolist())])
            frozen = (parameter.dtype for parameter in model.parameters() if not parameter.requires_grad)
            dtype = DTYPES[precision] if precision else next(frozen, model.dtype)
            network = Network(model, dtype, torch.device("cpu"))
            export_merged(
                to,
                network,
                tokenizer,
                description,
                lambda at: folder_source(at, description.model).load(None),
                sample,
                dtype,
            )
        case _:
            assert_never(format_)
