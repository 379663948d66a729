"""Watching jobs that run as programs."""

import time
from pathlib import Path

import psutil


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


def steps_logged(spec):
    path = Path(spec["output_dir"], "metrics.jsonl")
    return path.read_text().count("\n") if path.exists() else 0


def ranks_of(job, spec):
    """The job's ranks in order, once it is training."""
    wait_for(lambda: steps_logged(spec) >= 2 or job.poll() is not None)
    assert job.poll() is None, job.stdout.read()
    children = [child for child in psutil.Process(job.pid).children(recursive=True) if "RANK" in child.environ()]
    return sorted(children, key=lambda child: int(child.environ()["RANK"]))


def are_gone(processes):
    def alive(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return not any(map(alive, processes))


def assert_saved_its_last_step(spec):
    assert Path(spec["output_dir"], "checkpoints", f"step-{steps_logged(spec)}", "manifest.json").exists()
