"""The commands that use what a run has trained."""

import json
import sys
from io import TextIOWrapper
from pathlib import Path
from typing import Annotated, Literal

import typer

from launcher import api
from launcher.cli.options import AsJson, Nproc, Overrides, RunPath
from launcher.errors import InputError
from launcher.files import read_json
from launcher.reports.metrics import finite
from launcher.reports.run_folder import RunFolder
from launcher.spawn.work import Scoring

FEWEST_TOKENS_FOR_SET_UP = 48  # a shorter answer is done before the fixed path has repaid its set-up


def evaluate(
    spec_or_run: Annotated[Path, typer.Argument(help="A run or checkpoint, or a spec for the model before training.")],
    test: Annotated[bool, typer.Option("--test", help="Score data.test in place of data.eval.")] = False,
    predictions: Annotated[Path | None, typer.Option(help="A new file for the generated answers.")] = None,
    nproc: Nproc = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Score each source in data.eval."""
    if predictions and predictions.exists():
        raise InputError(f"--predictions: {predictions} exists already. Remove it, or name a new file.")
    if predictions:
        predictions.parent.mkdir(parents=True, exist_ok=True)
    scores = api.evaluate(
        Scoring(str(spec_or_run), overrides or [], test, str(predictions) if predictions else None), nproc
    )
    print(json.dumps(finite(scores), indent=None if as_json else 2))


def generate(
    run: RunPath,
    prompt: Annotated[list[str] | None, typer.Option(help="A prompt to answer. Repeatable.")] = None,
    input_: Annotated[
        Path | None, typer.Option("--input", help="Rows like those trained on, or a .txt file with a prompt a line.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 256,
    summary: Annotated[Path | None, typer.Option(help="A context, as `zerolora compress` wrote it.")] = None,
    as_json: AsJson = False,
    overrides: Overrides = None,
) -> None:
    """Answer prompts with the trained model. With neither --prompt nor --input, each line of input is one."""
    from launcher.data.readers import read_prompts
    from launcher.evaluation.tuned import Prompt, open_tuned
    from launcher.export.trained import Trained
    from launcher.reports.logs import logging_to_terminal

    is_brief = bool(prompt or input_) and max_new_tokens < FEWEST_TOKENS_FOR_SET_UP
    with logging_to_terminal():
        tuned = open_tuned(trained := Trained.find(run, overrides or ()), ready=not is_brief)
    context = tuned.read_summary(summary) if summary else None
    rows = read_prompts(input_, tuned.format.has_prompt, _renamed_in_training(trained.folder)) if input_ else ()
    prompts: list[Prompt] = [*(prompt or ()), *rows]
    if input_ and not prompts:
        raise InputError(f"--input: {input_} is empty.")
    for group in [prompts] if prompts else ([line.rstrip("\r\n")] for line in sys.stdin if line.strip()):
        for asked, answer in zip(group, tuned.generate_many(group, max_new_tokens, summary=context), strict=True):
            line = {"prompt": getattr(asked, "cells", asked), "answer": answer}
            print(json.dumps(line, default=str) if as_json or input_ else answer, flush=True)


def _renamed_in_training(folder: Path) -> dict[str, str]:
    """By the first source. Not through the spec's model, which would need the code of the run's metrics."""
    columns = read_json(run.spec)["data"]["train"][0].get("columns") if (run := RunFolder.around(folder)) else None
    return columns if isinstance(columns, dict) else {}


def compress(
    run: RunPath,
    to: Annotated[Path, typer.Option(help="A new safetensors file.")],
    text: Annotated[str | None, typer.Option(help="The context.")] = None,
    input_: Annotated[Path | None, typer.Option("--input", help="A text file that holds the context.")] = None,
    encoding: Annotated[str, typer.Option(help="That of the file or of standard input.")] = "utf-8-sig",
    overrides: Overrides = None,
) -> None:
    """Turn a long context into summary vectors, for generate --summary. By default it is read from standard input."""
    if to.exists():
        raise InputError(f"--to: {to} exists already. Remove it, or name a new file.")
    if text is not None and input_:
        raise InputError("--text and --input each give the context. Give only one of them.")
    try:
        if text is None:
            with input_.open(encoding=encoding) if input_ else TextIOWrapper(sys.stdin.buffer, encoding) as file:
                text = file.read()
    except (OSError, LookupError, UnicodeError) as error:
        raise InputError(f"{input_ or 'Standard input'} cannot be read: {error}. Check it, and --encoding.") from None

    from launcher.evaluation.summaries import write_summary
    from launcher.evaluation.tuned import open_tuned
    from launcher.export.trained import Trained
    from launcher.reports.logs import logging_to_terminal

    with logging_to_terminal():
        summary = open_tuned(Trained.find(run, overrides or ()), ready=False).compress(text)
    write_summary(to.absolute(), summary)
    print(f"Wrote {len(summary)} vectors to {to}.")


def export(
    run: RunPath,
    format_: Annotated[Literal["peft", "loralib", "merged"], typer.Option("--format", case_sensitive=False)],
    to: Annotated[Path, typer.Option(help="A new folder, or a new file for loralib.")],
    precision: Annotated[
        Literal["fp32", "bf16", "fp16"] | None, typer.Option(help="Of a merged model. By default, the base's.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """Write a run's result, or a checkpoint, in another format. It is read back and compared first."""
    from launcher.export import formats
    from launcher.export.trained import Trained
    from launcher.reports.logs import logging_to_terminal

    with logging_to_terminal():
        formats.export(Trained.find(run, overrides or ()), format_, to.absolute(), precision)
    print(f"Wrote {to}.")
