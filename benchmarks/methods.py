"""All methods on one model and task: `python -m benchmarks.methods --data FOLDER`."""

import argparse
import json
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.commands import ZEROLORA, timed
from launcher.methods import METHODS

RECIPE = Path(__file__).parents[1] / "recipes" / "sst2-verbalizers.json"


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    folder = arguments.data.absolute() / "classification" / "sst2"
    settings = [f"--set=data.train.0.path={folder / 'train.tsv'}", f"--set=data.test.0.path={folder / 'dev.tsv'}"]
    settings += [f"--set={one}" for one in arguments.set]
    untuned = json.loads(timed(*ZEROLORA, "eval", RECIPE, "--test", *settings).output)["dev"]
    print("| Method | Learning rate | Trainable, % | Accuracy | Step, s | Peak GB | Path |\n" + "|---" * 7 + "|")
    print(f"| untuned | | | {untuned['accuracy']:.3f} | | | |", flush=True)
    base = json.loads(timed(*ZEROLORA, "plan", RECIPE, "--json", "--set=method=full", *settings).output)[
        "total_parameters"
    ]
    for method in arguments.methods:
        run = scratch / method
        timed(*ZEROLORA, "train", RECIPE, f"--set=method.type={method}", f"--set=output_dir={run}", *settings)
        report, spec = (json.loads((run / name).read_text()) for name in ("run_report.json", "spec.json"))
        steps = [json.loads(line)["perf/step_seconds"] for line in (run / "metrics.jsonl").read_text().splitlines()]
        cells = [f"`{method}`", f"{spec['optimizer']['lr']:g}", f"{100 * report['trainable_parameters'] / base:.3g}"]
        cells += [f"{report['test']['dev']['accuracy']:.3f}", f"{statistics.median(steps):.2f}"]
        print(f"| {' | '.join(cells)} | {report['peak_memory_bytes'] / 1e9:.1f} | {report['path']} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data folder")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE")
    with TemporaryDirectory(prefix="zerolora-benchmark-") as scratch:
        main(parser.parse_args(), Path(scratch))
