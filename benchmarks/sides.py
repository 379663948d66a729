"""Running one side on one task, through its real command."""

import json
import os
import statistics
import subprocess
import sys
import time
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from itertools import pairwise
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
    """Real tokens, before sharing and without padding. The first step is the warm-up."""
    longest: int
    scratch: str
    batch_size: int = 16
    r: int = 16
    alpha: int = 32
    lr: float = 2e-4


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    first_step_seconds: float
    """From the start of the command."""
    peak_bytes: int
    """Of the process on a CPU, and of its tensors on a GPU. Summed over ranks."""
    first_loss: float
    first_grad_norm: float


def candidate_settings(peer: str, device: str, task: Task) -> list[dict[str, Any]]:
    """What `--search` tries. The first is the fastest on the CPU in docs/performance.md; on a GPU it is a guess."""
    short = statistics.mean(task.step_tokens) / task.batch_size < 256
    variants: list[dict[str, Any]] = [{}]
    if device == "cuda":
        rows = [16, 8, 4] if task.longest < 2048 else [2, 4, 1]
        variants = [{"use_liger_kernel": True}, {}] if peer == "trl" and find_spec("liger_kernel") else variants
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
    timing = _timed(command, folder, folder / "run" / "metrics.jsonl", task)
    report = json.loads((folder / "run" / "run_report.json").read_text())
    return replace(timing, peak_bytes=report["peak_memory_bytes"] * report["ranks"])


def run_peer(peer: str, python: Path, task: Task, settings: dict[str, Any]) -> Timing:
    folder = Path(mkdtemp(dir=task.scratch))
    own = {"peer": peer, "settings": settings, "metrics": str(folder / "metrics.jsonl"), "targets": TARGETS}
    (folder / "task.json").write_text(json.dumps(asdict(task) | own | {"steps": len(task.step_tokens)}))
    command = [str(python), str(Path(__file__).with_name("peer.py")), str(folder / "task.json")]
    return _timed(command, folder, folder / "metrics.jsonl", task)


def _timed(command: list[str], folder: Path, metrics: Path, task: Task) -> Timing:
    """By the clock between the ends of steps, so that logging and data loading count too."""
    started = time.time()
    with (folder / "output.log").open("w") as log:
        process = subprocess.Popen(command, cwd=task.scratch, stdout=log, stderr=log, stdin=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SideFailed((folder / "output.log").read_text()[-3000:])
    steps = [json.loads(line) for line in metrics.read_text().splitlines()]
    seconds = [after["perf/unix_time"] - before["perf/unix_time"] for before, after in pairwise(steps)]
    return Timing(
        tokens_per_second=statistics.mean(task.step_tokens[1:]) / statistics.mean(seconds),
        first_step_seconds=steps[0]["perf/unix_time"] - started,
        peak_bytes=steps[-1].get("gpu_bytes") or usage.ru_maxrss * 1024,
        first_loss=steps[0]["train/loss"],
        first_grad_norm=steps[0]["train/grad_norm"],
    )
