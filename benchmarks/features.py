"""Time each method and objective beside the peer that has it: `python -m benchmarks.features --data FOLDER`.

The peer is PEFT with the trainer of transformers, or TRL for DPO and QLoRA. It is tried with each of a few numbers of
rows in a pass, and its fastest counts.
"""

import argparse
import csv
import json
import logging
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

import launcher
from benchmarks.commands import peer_command, timed

DECODER, T5, ROBERTA = "HuggingFaceTB/SmolLM2-135M", "google/flan-t5-small", "FacebookAI/roberta-base"
STEPS = 3  # the first warms up


@dataclass(frozen=True)
class Feature:
    model: str = DECODER
    method: dict[str, Any] = field(default_factory=dict)
    task: str = "sft"
    quantize: int | None = None
    optimizer: str = "adamw"


FEATURES = {
    "dora": Feature(method={"dora": True}),
    "rslora": Feature(method={"rslora": True}),
    "prompt": Feature(method={"type": "prompt"}),
    "prefix": Feature(method={"type": "prefix"}),
    "ia3": Feature(method={"type": "ia3"}),
    "adafactor": Feature(optimizer="adafactor"),
    "qlora": Feature(quantize=4),
    "dpo": Feature(task="dpo"),
    "t5": Feature(T5),
    "roberta": Feature(ROBERTA, task="classification"),
}
# Examples in a step, and the peer's choices of rows in a pass.
SIZES = {
    ("short", DECODER): (8, [2, 4]),
    ("long", DECODER): (4, [1]),
    ("short", T5): (32, [4, 8]),
    ("long", T5): (8, [1, 2]),
    ("short", ROBERTA): (64, [8, 16]),
    ("long", ROBERTA): (16, [1, 4]),
}


def rows_for(task: str, length: str, data: Path) -> Iterator[dict[str, Any]]:
    if task == "classification" and length == "short":
        with (data / "classification" / "sst2" / "dev.tsv").open(encoding="utf-8") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            yield from ({"text": row["sentence"], "label": int(row["label"])} for row in rows)
    elif task == "classification":
        for row in map(json.loads, (data / "classification" / "boolq" / "dev.jsonl").read_bytes().splitlines()):
            yield {"text": f"{row['question']}? {row['passage'][:1800]}", "label": int(row["answer"])}
    elif task == "dpo":
        for row in json.loads((data / "preference" / "dpo_en_demo.json").read_bytes()):
            prompt = "\n\n".join(message["value"] for message in row["conversations"]) + "\n\n"
            most = 200 if length == "short" else 1000
            yield {
                "prompt": prompt[-most:],
                **{name: row[name]["value"][:most].strip() for name in ("chosen", "rejected")},
            }
    else:
        name, least = ("code_alpaca_2k.json", 1) if length == "short" else ("alpaca_en_demo.json", 1700)
        for row in json.loads((data / "alpaca" / name).read_bytes()):
            if len(row["output"]) >= least:
                yield {
                    "prompt": f"{row['instruction']}\n{row['input']}".strip() + "\n\n",
                    "completion": row["output"].strip(),
                }


class _Preparation(logging.Handler):
    """Hears how long the starting model took to score DPO's pairs, which counts as part of the steps."""

    seconds = 0.0

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.endswith(".start") and isinstance(record.args, tuple):
            self.seconds = float(str(record.args[-1]))


def ours(feature: Feature, rows: Path, batch_size: int, scratch: Path) -> tuple[float, float]:
    """Seconds for a step, and the first loss."""
    os.environ["HF_HOME"] = mkdtemp(dir=scratch)  # for our own caches: the hub's has been settled by now
    logging.getLogger("launcher").addHandler(preparation := _Preparation())
    run = launcher.train(
        {
            "model": {"name": feature.model, "quantize": feature.quantize},
            "data": {"train": str(rows)},
            "method": feature.method,
            "optimizer": {"type": feature.optimizer, "lr": 1e-4},
            "train": {"batch_size": batch_size, "max_steps": STEPS, "shuffle": False, "precision": "bf16"},
            "log_level": "error",
            "output_dir": mkdtemp(dir=scratch),
        },
        nproc=1,
    )
    logging.getLogger("launcher").removeHandler(preparation)
    steps = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    seconds = (steps[-1]["perf/unix_time"] - steps[0]["perf/unix_time"]) / (STEPS - 1)
    return seconds + preparation.seconds / STEPS, steps[0]["train/loss"]


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    from huggingface_hub import constants

    os.environ["HF_HUB_CACHE"] = constants.HF_HUB_CACHE
    print(
        "| Feature | Inputs | zerolora, s a step | Peer, s a step, by rows in a pass | Ratio | First loss: ours, peer |"
    )
    print("|---" * 6 + "|")
    for name in arguments.features:
        feature, tasks, mine = FEATURES[name], [], []
        for length in arguments.lengths:
            batch_size, passes = SIZES[length, feature.model]
            rows = islice(rows_for(feature.task, length, arguments.data), STEPS * batch_size)
            (file := scratch / f"{length}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            mine.append(ours(feature, file, batch_size, scratch))
            tasks.append(
                vars(feature) | {"rows": str(file), "batch_size": batch_size, "passes": passes, "steps": STEPS}
            )
        peers = [{"seconds": {}, "loss": 0}] * len(tasks)
        if not arguments.alone:
            peers = json.loads(
                timed(*peer_command("peer_features.py"), json.dumps(tasks), scratch).output.splitlines()[-1]
            )
        for length, (seconds, loss), peer in zip(arguments.lengths, mine, peers, strict=True):
            times: Any = peer["seconds"]
            theirs = ", ".join(f"{rows}: {value:.2f}" for rows, value in times.items())
            cells = [name, length, f"{seconds:.2f}", theirs, f"{min(times.values(), default=0) / seconds:.2f}"]
            print(f"| {' | '.join(cells)} | {loss:.3f}, {peer['loss']:.3f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data folder")
    parser.add_argument("--features", nargs="+", choices=FEATURES, default=list(FEATURES))
    parser.add_argument("--lengths", nargs="+", choices=["short", "long"], default=["short", "long"])
    parser.add_argument("--alone", action="store_true", help="without the peer")
    with TemporaryDirectory(prefix="zerolora-benchmark-") as folder:
        main(parser.parse_args(), Path(folder))
