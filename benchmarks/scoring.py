"""Time evaluation beside the trainer of transformers: `python -m benchmarks.scoring RUN --data FOLDER`.

RUN is a LoRA run, such as that of `recipes/natural-instructions.json`.
"""

import argparse
import json
import re
import statistics
from pathlib import Path
from tempfile import TemporaryDirectory

import transformers

from benchmarks.commands import ZEROLORA, peer_command, timed
from benchmarks.workloads import real_rows

WORKLOADS = ("instructions", "natural-instructions")


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    adapter = arguments.run.absolute() / "adapter"
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    print("| Workload | Work | zerolora, s (range) | Trainer, s, by batch size | Ratio | Result: zerolora, trainer |")
    print("|---" * 6 + "|")
    for workload in arguments.workloads:
        rows = real_rows(workload, arguments.data, tokenizer, arguments.rows, 0, unseen=True)
        (file := scratch / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        settings = [f"data.eval={file}", "evaluate.metrics=exact_match", f"evaluate.max_new_tokens={arguments.tokens}"]
        command = [*ZEROLORA, "eval", arguments.run, "--json", *(f"--set={one}" for one in settings)]
        runs = [timed(*command)]
        peer = json.loads(
            timed(*peer_command("peer_scoring.py"), adapter, file, arguments.tokens, scratch).output.splitlines()[-1]
        )
        runs.append(timed(*command))
        scores = json.loads(runs[0].output)["rows"]
        for work, verb, result in (("loss", "Read", "loss"), ("generation", "Generated", "gen_len")):
            ours = [float(re.findall(rf"{verb} \d+ \w+ in ([\d.]+) s", run.messages)[0]) for run in runs]
            theirs = ", ".join(f"{size}: {seconds:.1f}" for size, seconds in peer[work].items())
            cells = [workload, work, f"{statistics.median(ours):.1f} ({min(ours):.1f} to {max(ours):.1f})", theirs]
            cells += [f"{min(peer[work].values()) / statistics.median(ours):.2f}"]
            print(f"| {' | '.join(cells)} | {result} {scores[result]:.3f}, {peer['results'][result]:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="the data folder")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--rows", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=64, help="the longest answer")
    with TemporaryDirectory(prefix="zerolora-benchmark-") as folder:
        main(parser.parse_args(), Path(folder))
