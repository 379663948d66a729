"""Time the main job beside TRL and Unsloth: `python -m benchmarks.compare --data FOLDER`."""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers

from benchmarks import hardware
from benchmarks.models import model_folder, starting_adapter
from benchmarks.sides import DEFAULT_SETTINGS, SideFailed, Task, Timing, candidate_settings, run_peer, run_zerolora
from benchmarks.workloads import WORKLOADS, Row, random_rows, real_rows

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
LOSS_TOLERANCE = 0.01  # of the loss; bf16 rounding moves it by about a tenth of that
FAR_BEHIND = 0.8  # a peer this far behind the other in the first round is not timed again
COLUMNS = "Workload | Side | Tokens/s (range) | Runs | Ratio | Of the limit | Peak GB | First step, s"
COLUMNS += " | Loss: first, last | First norm | Settings"


@dataclass(frozen=True)
class Side:
    name: str
    run: Callable[[list[Task]], list[Timing]]
    is_peer: bool = False


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="the data folder; without it, random ids of the same lengths")
    parser.add_argument("--unseen", action="store_true", help="use other rows than those that speed was tuned on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="a hub name, a folder, 1.5B or 8B")
    parser.add_argument("--workloads", nargs="+", choices=[*WORKLOADS, "natural-instructions"], default=WORKLOADS)
    parser.add_argument("--steps", type=int, default=2, help="timed steps; on a GPU, documents get a quarter")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", choices=list(DEFAULT_SETTINGS), default=["unsloth", "trl"])
    parser.add_argument("--environments", type=Path, default=Path(".peers"), help="holds a venv named for each peer")
    parser.add_argument("--search", action="store_true", help="try each peer's settings, and take the fastest")
    parser.add_argument("--defaults", action="store_true", help="also time each peer with its default settings")
    parser.add_argument("--also", action="append", default=[], metavar="FIELD=VALUE", help="a further zerolora side")
    parser.add_argument("--set", action="append", default=[], metavar="FIELD=VALUE", help="for every zerolora side")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no run after this long")
    return parser.parse_args()


def choose_sides(arguments: argparse.Namespace) -> list[Side]:
    def ours(overrides: list[str], tasks: list[Task]) -> list[Timing]:
        return [run_zerolora(task, [*arguments.set, *overrides]) for task in tasks]

    sides = [Side("zerolora", partial(ours, []))]
    sides += [Side(f"zerolora, {one}", partial(ours, [one])) for one in arguments.also]
    for peer in arguments.peers:
        python = (arguments.environments / peer / "bin" / "python").absolute()
        run = partial(run_peer, peer, python if python.exists() else Path(sys.executable))
        candidates = partial(candidate_settings, peer, DEVICE)
        sides.append(Side(peer, at_its_fastest(run, candidates, search=arguments.search), is_peer=True))
        if arguments.defaults:
            defaults = at_its_fastest(run, partial(lambda own, _: [own], DEFAULT_SETTINGS[peer]), search=False)
            sides.append(Side(f"{peer}, defaults", defaults, is_peer=True))
    return sides


def at_its_fastest(
    run: Callable[..., list[Timing]], candidates: Callable[[Task], list[dict[str, Any]]], *, search: bool
) -> Callable[[list[Task]], list[Timing]]:
    """Only the first round searches."""
    left: dict[str, list[dict[str, Any]]] = {}

    def timed(tasks: list[Task]) -> list[Timing]:
        trials = [
            (task, one) for task in tasks for one in left.get(task.rows, candidates(task)[: None if search else 1])
        ]
        found: dict[str, list[Timing]] = {}
        for (task, _), timing in zip(trials, run(trials), strict=True):
            found.setdefault(task.rows, []).append(timing)
            print(f"{Path(task.rows).stem}, {timing.settings}: {timing.tokens_per_second:,.0f}", file=sys.stderr)
        fastest = [max(found[task.rows], key=lambda timing: timing.tokens_per_second) for task in tasks]
        left.update({task.rows: [timing.settings] for task, timing in zip(tasks, fastest, strict=True)})
        return fastest

    return timed


def time_sides(sides: list[Side], tasks: list[Task], repeats: int, deadline: float) -> list[dict[Side, list[Timing]]]:
    """For each task. The sides take turns, so that a slow spell of the machine falls on all of them."""
    timings: list[dict[Side, list[Timing]]] = [{} for _ in tasks]
    for _ in range(repeats):
        for side in sides:
            try:
                for own, timing in zip(timings, side.run(tasks) if time.monotonic() < deadline else (), strict=False):
                    own.setdefault(side, []).append(timing)
            except SideFailed as failure:
                print(f"{side.name} failed:\n{failure}", file=sys.stderr)
                if not side.is_peer:
                    raise
        sides = [side for side in timings[0] if not side.is_peer or any(is_close(side, own) for own in timings)]
    return timings


def is_close(peer: Side, timings: dict[Side, list[Timing]]) -> bool:
    return speed(timings[peer]) > FAR_BEHIND * max(speed(runs) for side, runs in timings.items() if side.is_peer)


def speed(runs: list[Timing]) -> float:
    return statistics.median(run.tokens_per_second for run in runs)


def print_rows(workload: str, timings: dict[Side, list[Timing]], limit: float) -> None:
    peer = max((runs for side, runs in timings.items() if side.is_peer), key=speed, default=None)
    for side, runs in timings.items():
        speeds = [run.tokens_per_second for run in runs]
        starts = [run.first_step_seconds for run in runs if run.first_step_seconds]
        void = peer and abs(runs[0].first_loss / peer[0].first_loss - 1) > LOSS_TOLERANCE
        cells = [
            workload,
            side.name,
            f"{speed(runs):,.0f} ({min(speeds):,.0f} to {max(speeds):,.0f})",
            str(len(runs)),
            "void" if void else f"{speed(runs) / speed(peer):.2f}" if peer else "no peer",
            f"{speed(runs) / limit:.0%}",
            f"{runs[-1].peak_bytes / 1e9:.2f}",
            f"{statistics.median(starts):.0f}" if starts else "",
            f"{runs[0].first_loss:.4f}, {runs[0].last_loss:.4f}",
            f"{runs[0].first_grad_norm:.3f}",
            ", ".join(f"{name} {value}" for name, value in runs[-1].settings.items()),
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


def steps_of(workload: str, arguments: argparse.Namespace, model: str, vocabulary: int) -> tuple[list[list[Row]], int]:
    """Each step's rows, and how many steps warm up. A GPU first meets every size of step that will be timed."""
    on_gpu, is_uniform = DEVICE == "cuda", workload == "documents"
    timed = max(2, arguments.steps // 4) if on_gpu and is_uniform else arguments.steps
    rehearsed = on_gpu and not is_uniform
    count, block = (timed + (not rehearsed)) * Task.batch_size, 4096 if on_gpu else 512
    if arguments.data:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        rows = real_rows(workload, arguments.data, tokenizer, count, block, unseen=arguments.unseen)
    else:
        rows = random_rows(workload, vocabulary, count, block)
    steps = [rows[start : start + Task.batch_size] for start in range(0, count, Task.batch_size)]
    return (steps * 2, timed) if rehearsed else (steps, 1)


def main(arguments: argparse.Namespace, scratch: Path) -> None:
    deadline = time.monotonic() + arguments.seconds
    model = model_folder(arguments.model, scratch)
    config, flops = transformers.AutoConfig.from_pretrained(model), hardware.measured_flops()
    adapter = starting_adapter(model, scratch / "adapter", Task.r, Task.alpha)
    print(f"{arguments.model} on {hardware.device_name()}, which multiplies at {flops / 1e12:.2f} TFLOP/s\n")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    # A GPU is steady, and a peer takes longer to start than to run. A CPU's peak memory needs a process for each.
    for group in [arguments.workloads] if DEVICE == "cuda" else [[one] for one in arguments.workloads]:
        tasks, limits = [], []
        for workload in group:
            steps, warm_up = steps_of(workload, arguments, model, config.vocab_size)
            rows, tokens = [*chain(*steps)], [sum(len(row["input_ids"]) for row in step) for step in steps]
            (file := scratch / f"{workload}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
            longest = max(len(row["input_ids"]) for row in rows)
            tasks.append(Task(model, adapter, str(file), tokens, warm_up, longest, str(scratch)))
            needed = sum(hardware.needed_flops(config, step, Task.r) for step in steps[warm_up:])
            limits.append(sum(tokens[warm_up:]) * flops / needed)
        timings = time_sides(choose_sides(arguments), tasks, arguments.repeats, deadline)
        for workload, own, limit in zip(group, timings, limits, strict=True):
            print_rows(workload, own, limit)
            if not own:
                print(f"| {workload} | not run: out of time |")


if __name__ == "__main__":
    with TemporaryDirectory(prefix="zerolora-benchmark-") as folder:
        main(parse_arguments(), Path(folder))
