"""Running one side on a task, through its real command."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DEFAULT_SETTINGS = {"trl": {"rows_per_pass": 8}, "unsloth": {"rows_per_pass": 2}}


class SideFailed(Exception):
    pass


@dataclass(frozen=True)
class Task:
    model: str
    adapter: str
    rows: str
    step_tokens: list[int]
    """Real tokens, before sharing and without padding."""
    warm_up: int
    """How many of the steps are not timed."""
    longest: int
    scratch: str
    batch_size: int = 16
    r: int = 16
    alpha: int = 32
    lr: float = 2e-4


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    first_step_seconds: float | None
    """From the start of the command, if this was its first task."""
    peak_bytes: int
    """Of the process on a CPU, and what the allocator has reserved on a GPU. Summed over ranks."""
    first_loss: float
    last_loss: float
    first_grad_norm: float
    settings: dict[str, Any]


def candidate_settings(peer: str, device: str, task: Task) -> list[dict[str, Any]]:
    """What `--search` tries. The first is the fastest in docs/performance.md. A peer halves rows that do not fit."""
    short = statistics.mean(task.step_tokens) / task.batch_size < 256
    variants: list[dict[str, Any]] = [{}]
    if device == "cuda":
        rows = [16] if task.longest < 2048 else [4]
        if peer == "trl":
            variants = [{"padding_free": free, "use_liger_kernel": True} for free in (short, not short)]
    else:
        rows = [2, 1, 4] if short and peer == "unsloth" else [1, 2]
        variants = [{}, {"loss_type": "nll"}] if peer == "trl" else variants
    return [{"rows_per_pass": n, "gradient_checkpointing": False, **variant} for variant in variants for n in rows]


def run_zerolora(task: Task, overrides: list[str]) -> Timing:
    folder = Path(mkdtemp(dir=task.scratch))
    spec = {
        "model": {"name": task.model},
        "data": {"train": task.rows},
        "method": {"init_from": task.adapter},
        "optimizer": {"lr": task.lr},
        "schedule": {"type": "constant", "warmup": 0},
        "train": {
            "batch_size": task.batch_size,
            "max_steps": len(task.step_tokens),
            "shuffle": False,
            "precision": "bf16",
        },
        "launch": {"nproc": 1},
        "output_dir": str(folder / "run"),
    }
    (folder / "spec.json").write_text(json.dumps(spec))
    command = [sys.executable, "-m", "launcher", "train", str(folder / "spec.json"), *(f"--set={o}" for o in overrides)]
    started, _ = _run(command, folder)
    report, plan = (json.loads((folder / "run" / name).read_text()) for name in ("run_report.json", "plan.json"))
    settings = {name: plan[name] for name in ("fused", "flash", "triton", "graph_tokens", "micro_batch_tokens")}
    timing = _timing(folder / "run" / "metrics.jsonl", task, started, report["peak_memory_bytes"] * report["ranks"])
    return replace(timing, settings=settings)


def run_peer(peer: str, python: Path, trials: list[tuple[Task, dict[str, Any]]]) -> list[Timing]:
    """Each task with its settings, in one process."""
    folder = Path(mkdtemp(dir=trials[0][0].scratch))
    files = [folder / f"metrics-{index}.jsonl" for index in range(len(trials))]
    tasks = [
        asdict(task) | {"peer": peer, "settings": settings, "metrics": str(file), "targets": TARGETS}
        for (task, settings), file in zip(trials, files, strict=True)
    ]
    (folder / "tasks.json").write_text(json.dumps(tasks))
    started, peak = _run([str(python), str(Path(__file__).with_name("peer.py")), str(folder / "tasks.json")], folder)
    return [
        _timing(file, task, started if file is files[0] else None, peak)
        for (task, _), file in zip(trials, files, strict=True)
    ]


def _run(command: list[str], folder: Path) -> tuple[float, int]:
    """When it started, and its peak of resident bytes."""
    started = time.time()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder.parent, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SideFailed((folder / "output.log").read_text()[-3000:])
    return started, usage.ru_maxrss * 1024


def _timing(metrics: Path, task: Task, started: float | None, peak_bytes: int) -> Timing:
    """By the clock between the ends of steps, so that logging and data loading count too."""
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    if len(steps) < len(task.step_tokens):
        raise SideFailed("It ran out of memory with one row a pass.")
    ends = [step["perf/unix_time"] for step in steps]
    return Timing(
        tokens_per_second=sum(task.step_tokens[task.warm_up :]) / (ends[-1] - ends[task.warm_up - 1]),
        first_step_seconds=started and ends[0] - started,
        peak_bytes=steps[-1].get("gpu_bytes") or peak_bytes,
        first_loss=steps[0]["train/loss"],
        last_loss=steps[-1]["train/loss"],
        first_grad_norm=steps[0]["train/grad_norm"],
        settings=steps[0].get("settings", {}),
    )
