"""The `zerolora` command. Each command imports what it needs when it runs, so that the light ones answer at once."""

import sys

import typer

from launcher.cli import before, results, training
from launcher.errors import JobError

app = typer.Typer(
    help="Fine-tune Hugging Face models on DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks could show tokens among local variables
    rich_markup_mode=None,
)
for command in (
    training.train,
    training.demo,
    before.validate,
    before.plan,
    before.preview,
    before.schema,
    results.generate,
    results.export,
):
    app.command()(command)
app.command("eval")(results.evaluate)


def main() -> None:
    try:
        app()
    except JobError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
