"""Time the main job beside TRL and Unsloth: `python -m benchmarks.compare --data FOLDER`."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from benchmarks import hardware
from benchmarks.models import model_folder, starting_adapter
from benchmarks.sides import DEFAULT_SETTINGS, SideFailed, Task, Timing, candidate_settings, run_peer, run_zerolora
from benchmarks.workloads import WORKLOADS, random_rows, real_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSS_TOLERANCE = 0.01  # of the loss; bf16 rounding moves it by about a tenth of that
FAR_BEHIND = 0.8  # a peer this far behind the other in the first round is not timed again
COLUMNS = "Workload | Side | Tokens/s (range) | Runs | Ratio | Of the limit | Peak GB | First step, s | Loss | Norm"


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[Task], Timing]
    is_peer: bool = False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the data folder; without it, random ids of the same lengths")
    parser.add_argument("--unseen", action="store_true", help="use other rows than those that speed was tuned on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name, a folder, 1.5B or 8B")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "natural-instructions"], default=WORKLOADS)
    parser.add_argument("--steps", type=int, default=2, help="timed steps, after one to warm up")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(DEFAULT_SETTINGS), default=["unsloth", "trl"])
    parser.add_argument("--environments", type=Path, default=Path(".peers"), help="holds a venv named for each peer")
    parser.add_argument("--search", action="store_true", help="try each peer's settings first, and take the fastest")
    parser.add_argument("--defaults", action="store_true", help="also time each peer with its default settings")
    parser.add_argument("--also", action="append", default=[], metavar="FIELD=VALUE", help="a further zerolora side")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="for every zerolora side")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no run after this long")
    return parser.parse_args()


def choose_sides(arguments: argparse.Namespace, task: Task) -> list[Side]:
    sides = [Side("zerolora", partial(run_zerolora, overrides=arguments.set))]
    sides += [
        Side(f"zerolora, {one}", partial(run_zerolora, overrides=[*arguments.set, one])) for one in arguments.also
    ]
    for peer in arguments.peers:
        python = (arguments.environments / peer / "bin" / "python").absolute()
        run, speeds = partial(run_peer, peer, python if python.exists() else Path(sys.executable)), {}
        candidates = candidate_settings(peer, DEVICE, task)
        for index, settings in enumerate(candidates if arguments.search else ()):
            with suppress(SideFailed):
                speeds[index] = run(replace(task, step_tokens=task.step_tokens[:2]), settings).tokens_per_second
                print(f"{peer} with {settings}: {speeds[index]:,.0f} tokens/s", file=sys.stderr)
        fastest = candidates[max(speeds, key=speeds.__getitem__, default=0)]
        sides.append(Side(peer, partial(run, settings=fastest), is_peer=True))
        if arguments.defaults:
            sides.append(Side(f"{peer}, defaults", partial(run, settings=DEFAULT_SETTINGS[peer]), is_peer=True))
    return sides


def time_sides(sides: list[Side], task: Task, repeats: int, deadline: float) -> dict[Side, list[Timing]]:
    """The sides take turns, so that a slow spell of the machine falls on all of them."""
    timings: dict[Side, list[Timing]] = {side: [] for side in sides}
    for _ in range(repeats):
        for side in sides:
            try:
                if time.monotonic() < deadline:
                    timings[side].append(side.run(task))
            except SideFailed as failure:
                print(f"{side.name} failed:\n{failure}", file=sys.stderr)
                if not side.is_peer:
                    raise
        speeds = {side: speed(runs) for side, runs in timings.items() if runs}
        best = max((value for side, value in speeds.items() if side.is_peer), default=0)
        sides = [side for side in speeds if not side.is_peer or speeds[side] > FAR_BEHIND * best]
    return {side: runs for side, runs in timings.items() if runs}


def speed(runs: list[Timing]) -> float:
    return statistics.median(run.tokens_per_second for run in runs)


def print_rows(workload: str, timings: dict[Side, list[Timing]], limit: float) -> None:
    peer = max((runs for side, runs in timings.items() if side.is_peer), key=speed, default=None)
    for side, runs in timings.items():
        speeds = [run.tokens_per_second for run in runs]
        void = peer and abs(runs[0].first_loss / peer[0].first_loss - 1) > LOSS_TOLERANCE
        cells = [
            workload,
            side.name,
            f"{speed(runs):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
            str(len(runs)),
            "void" if void else f"{speed(runs) / speed(peer):.2f}" if peer else "no peer",
            f"{speed(runs) / limit:.0%}",
            f"{max(run.peak_bytes for run in runs) / 1e9:.2f}",
            f"{statistics.median(run.first_step_seconds for run in runs):.0f}",
            f"{runs[0].first_loss:.4f}",
            f"{runs[0].first_grad_norm:.3f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    deadline = time.monotonic() + arguments.seconds
    model = model_folder(arguments.model, scratch)
    config, flops = transformers.AutoConfig.from_pretrained(model), hardware.measured_flops()
    adapter = starting_adapter(model, scratch / "adapter", Task.r, Task.alpha)
    print(f"{arguments.model} on {hardware.device_name()}, which multiplies at {flops / 1e12:.2f} TFLOP/s\n")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for workload in arguments.workloads:
        count, block = (arguments.steps + 1) * Task.batch_size, 4096 if DEVICE == "cuda" else 512
        if arguments.data:
            tokenizer = transformers.AutoTokenizer.from_pretrained(model)
            rows = real_rows(workload, arguments.data, tokenizer, count, block, unseen=arguments.unseen)
        else:
            rows = random_rows(workload, config.vocab_size, count, block)
        (file := scratch / f"{workload}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        steps = [rows[start : start + Task.batch_size] for start in range(0, count, Task.batch_size)]
        tokens = [sum(len(row["input_ids"]) for row in step) for step in steps]
        task = Task(model, adapter, str(file), tokens, max(len(row["input_ids"]) for row in rows), str(scratch))
        limit = sum(tokens[1:]) * flops / sum(hardware.needed_flops(config, step, Task.r) for step in steps[1:])
        timings = time_sides(choose_sides(arguments, task), task, arguments.repeats, deadline)
        print_rows(workload, timings, limit)
        if not timings:
            print(f"| {workload} | not run: out of time |")


if __name__ == "__main__":
    with TemporaryDirectory(prefix="zerolora-benchmark-") as folder:
        main(parse_arguments(), Path(folder))
