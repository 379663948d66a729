"""Seconds from each launcher's command to the end of step 1, for a tiny model on two ranks.

`python -m benchmarks.launch` needs what `make test-cluster` does, and uses the same hosts.
"""

import json
import os
import statistics
import time
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from benchmarks.models import model_folder
from tests.support.processes import wait_for
from tests.support.sites import slurm_cluster, two_hosts

REPEATS = 2


def first_step_seconds(site: Any, command: list[Any], spec: dict[str, Any], scratch: Path) -> float:
    run = Path(mkdtemp(dir=scratch))
    (file := run.with_suffix(".json")).write_text(json.dumps(spec | {"output_dir": str(run)}))
    started = time.time()
    site.run(*command, file, cwd=scratch)
    wait_for((run / "run_report.json").exists)
    return float(json.loads((run / "metrics.jsonl").read_text())["perf/unix_time"] - started)


def main(scratch: Path) -> None:
    os.environ.update(HF_HOME=str(scratch), OMP_NUM_THREADS="1")
    (scratch / "rows.jsonl").write_text('{"input_ids": [5, 6, 7]}\n' * 2)
    spec = {"model": {"name": model_folder("tiny", scratch)}, "data": {"train": str(scratch / "rows.jsonl")}}
    worker = [Path("launcher/run.py").absolute(), "--spec"]
    with two_hosts() as hosts, slurm_cluster() as cluster:
        hostfile, slurm = hosts.folder / "hostfile", json.dumps({"nodes": 2, "gpus_per_node": 0})
        launchers: dict[str, tuple[Any, list[Any]]] = {
            "--dev, one rank": (hosts, ["zerolora", "train", "--dev"]),
            "--nproc 2": (hosts, ["zerolora", "train", "--nproc", 2]),
            "--hostfile over ssh": (hosts, ["zerolora", "train", "--hostfile", hostfile]),
            "--hostfile over MPI": (hosts, ["zerolora", "train", "--hostfile", hostfile, "--set=launch.launcher=mpi"]),
            "torchrun": (hosts, ["torchrun", "--nproc-per-node", 2, *worker]),
            "deepspeed over pdsh": (hosts, ["deepspeed", "-H", hostfile, *worker]),
            "slurm --submit": (cluster, ["zerolora", "slurm", "--submit", f"--set=launch.slurm={slurm}"]),
        }
        for name, (site, command) in launchers.items():
            seconds = statistics.mean(first_step_seconds(site, command, spec, scratch) for _ in range(REPEATS))
            print(f"{name}: {seconds:.1f} s", flush=True)


if __name__ == "__main__":
    with TemporaryDirectory(prefix="zerolora-launch-") as folder:
        main(Path(folder))
