"""The `zerolora` command. Each command imports what it needs when it runs, so that the light ones answer at once."""

import atexit
import gc
import io
import sys

import typer

from launcher.cli import before, bench, cluster, results, sweeping, training, watching
from launcher.errors import JobError, inert
from launcher.importing import own_process

app = typer.Typer(
    help="Fine-tune Hugging Face models on DeepSpeed.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # its tracebacks could show tokens among local variables
    rich_markup_mode=None,
)
for command in (
    training.init,
    training.train,
    training.demo,
    sweeping.sweep,
    watching.status,
    watching.report,
    before.validate,
    before.plan,
    before.preview,
    before.prepare,
    cluster.slurm,
    cluster.doctor,
    before.schema,
    results.generate,
    results.compress,
    results.export,
    bench.bench,
):
    app.command()(command)
app.command("eval")(results.evaluate)


@app.callback()
def _before_any(context: typer.Context) -> None:
    # torch and transformers make a million objects and no garbage, and to walk them again and again costs a second.
    atexit.register(gc.freeze)
    if context.invoked_subcommand not in ("train", "demo"):  # whose garbage may hold large tensors
        gc.set_threshold(100_000)


def main() -> None:
    own_process()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal's encoding may lack what the data holds
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except JobError as error:
        print(inert(str(error)), file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        if not error.filename:
            raise
        print(f"{error.filename}: {error.strerror}. Check that path, its permissions and its disk.", file=sys.stderr)
        sys.exit(JobError.exit_code)
