"""Every command and objective, on a small and a large input: `python -m benchmarks.every --data FOLDER`."""

import argparse
import json
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count, cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import launcher
from benchmarks.commands import ZEROLORA, peer_command, timed
from benchmarks.features import DECODER, ROBERTA, Feature, rows_for
from benchmarks.peer_commands import NEW_TOKENS

STEPS, BATCH = 4, 8


@dataclass(frozen=True)
class Size:
    rows: int
    steps_logged: int
    scored: int
    prompts: int
    characters: int


SIZES = {"small": Size(32, STEPS, 8, 1, 2_000), "large": Size(20_000, 50_000, 160, 40, 20_000)}
Timings = Iterator[tuple[str, dict[str, float]]]
"""A row's name, and its seconds by column."""


def command(*words: object) -> float:
    return timed(*ZEROLORA, *words).seconds


def call(work: Callable[..., object], *arguments: Any, **options: Any) -> float:
    started = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - started


class Bench:
    def __init__(self, data: Path, scratch: Path, size: Size) -> None:
        self.data, self.scratch, self.size, self._numbers = data, scratch, size, count()

    def new(self, suffix: str = "") -> Path:
        return self.scratch / f"{next(self._numbers)}{suffix}"

    def rows(self, task: str, number: int) -> Path:
        """Each file differs in its rows' numbers, so that no cache holds its tokens."""
        file, field = self.new(".jsonl"), "text" if task == "classification" else "prompt"
        rows = enumerate(islice(cycle(rows_for(task, "short", self.data)), number))
        mark = f"{time.time_ns() % 1000}"
        file.write_text("".join(json.dumps(row | {field: f"{mark} {n} {row[field]}"}) + "\n" for n, row in rows))
        return file

    def spec(self, task: str = "sft", rows: int | None = None, **sections: Any) -> Path:
        spec = {"model": {"name": ROBERTA if task == "classification" else DECODER}, "output_dir": str(self.new())}
        spec["data"] = {"train": str(self.rows(task, rows or self.size.rows))}
        spec["train"] = {"batch_size": BATCH, "max_steps": STEPS, "shuffle": False}
        (file := self.new(".json")).write_text(json.dumps(spec | sections))
        return file

    def trained(self, **sections: Any) -> Path:
        return launcher.train(self.spec(rows=32, **sections), nproc=1).path

    def light(self) -> Timings:
        run, spec = self.trained(), self.spec()
        line = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
        lines = (json.dumps(line | {"step": step + 1}) + "\n" for step in range(self.size.steps_logged))
        (run / "metrics.jsonl").write_text("".join(lines))
        for words in (["--help"], ["schema"], ["validate", spec], ["slurm", spec], ["status", run], ["report", run]):
            yield f"`{words[0]}`", {"command": min(command(*words) for _ in range(3))}

    def before(self) -> Timings:
        rows = self.rows("sft", self.size.rows)
        yield "`init`", {"command": command("init", self.new(".json"), "--data", rows, "--model", DECODER)}
        for name in ("preview", "plan"):
            yield f"`{name}`", {"command": command(name, self.spec())}
        peer = timed(*peer_command("peer_preparation.py"), DECODER, self.rows("sft", self.size.rows), self.new())
        yield "`prepare`", {"command": command("prepare", self.spec()), "peer": peer.seconds}

    def training(self) -> Timings:
        jobs: dict[str, tuple[str, dict[str, Any]]] = {task: (task, {}) for task in ("sft", "dpo", "classification")}
        jobs["autocompressor"] = "sft", {"objective": _COMPRESSOR | {"segment_lengths": 24}}
        jobs["sft with `prune`"] = "sft", {"prune": {"sparsity": 0.3}}
        for name, (task, sections) in jobs.items():
            seconds = {"command": command("train", self.spec(task, **sections))}
            seconds["python"] = call(launcher.train, self.spec(task, **sections), nproc=1)
            if not sections:
                feature = Feature(ROBERTA if task == "classification" else DECODER, task=task)
                work = {"rows": str(self.rows(task, self.size.rows)), "batch_size": BATCH, "steps": STEPS}
                work["passes"] = [BATCH if task == "classification" else 2]
                peer = timed(*peer_command("peer_features.py"), json.dumps([vars(feature) | work]), self.new())
                seconds["peer"] = peer.seconds
            yield f"`train`: {name}", seconds

    def results(self) -> Timings:
        run, size = self.trained(), self.size

        def peer(name: str, argument: Path) -> dict[str, float]:
            outcome = timed(*peer_command("peer_commands.py"), name, run / "adapter", argument)
            return {"peer": outcome.seconds, "peer in Python": float(outcome.output)}

        scored, asked, tuned = self.rows("sft", size.scored), self.rows("sft", size.prompts), launcher.load(run)
        yield (
            "`eval`",
            {"command": command("eval", run, f"--set=data.eval={scored}"), "peer": peer("eval", scored)["peer"]},
        )
        rows = [*map(json.loads, asked.read_text().splitlines())]
        seconds = {"command": command("generate", run, "--input", asked, "--max-new-tokens", NEW_TOKENS)}
        seconds["python"] = call(tuned.generate_many, [row["prompt"] for row in rows], NEW_TOKENS)
        yield "`generate`", seconds | peer("generate", asked)
        tuned = launcher.load(run)
        seconds = {"python": sum(call(tuned.log_prob, row["prompt"], row["completion"]) for row in rows)}
        yield "`log_prob`", seconds | {"peer in Python": peer("log_prob", asked)["peer in Python"]}
        if size is SIZES["small"]:  # which depend on the model alone
            yield "`load`", {"python": call(launcher.load, run)}
            merging = command("export", run, "--format=merged", "--to", self.new())
            yield "`export`", {"command": merging, "peer": peer("export", self.new())["peer"]}
            yield "`bench --seconds 0`", {"command": command("bench", run, "--seconds=0")}
            yield "`doctor`", {"command": command("doctor")}
            yield "`demo`", {"command": command("demo", f"--set=output_dir={self.new()}")}

    def compressing(self) -> Timings:
        run = self.trained(objective=_COMPRESSOR | {"segment_lengths": [24, 232]})
        text = (self.data / "text" / "wikitext-2" / "test.txt").read_text(encoding="utf-8")[: self.size.characters]
        seconds = {"command": command("compress", run, "--text", text, "--to", self.new())}
        yield "`compress`", seconds | {"python": call(launcher.load(run).compress, text)}

    def sweeping(self) -> Timings:
        held_out = f"--set=data.eval={self.rows('sft', 8)}"
        yield "`sweep` of two", {"command": command("sweep", self.spec(), "--grid=method.r=8,16", held_out)}


_COMPRESSOR = {"type": "autocompressor", "summary_length": 8}
PARTS = ("light", "before", "training", "results", "compressing", "sweeping")
COLUMNS = ("command", "peer", "python", "peer in Python")


def main(data: Path, parts: list[str], scratch: Path) -> None:
    print("| Seconds: small, large | Command | Peer's script | Python call | Peer's call |\n" + "|---" * 5 + "|")
    for part in parts:
        rows: dict[str, list[dict[str, float]]] = {}
        for size in SIZES.values():
            (folder := scratch / "work").mkdir()
            for name, seconds in getattr(Bench(data, folder, size), part)():
                rows.setdefault(name, []).append(seconds)
            shutil.rmtree(folder)
        for name, own in rows.items():
            cells = map(partial(_cell, own), COLUMNS)
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


def _cell(by_size: list[dict[str, float]], column: str) -> str:
    return ", ".join(f"{own[column]:.{1 + (own[column] < 2)}f}" for own in by_size if column in own)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the data folder")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    with TemporaryDirectory(prefix="zerolora-benchmark-") as place:
        main(**vars(parser.parse_args()), scratch=Path(place))
