"""What a rendered batch script runs: `batch.py SCRIPT srun ...`, with the spec on standard input."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

if not __package__:  # started as a script, so that it is the submitter's own copy of the code
    sys.path[0] = str(Path(__file__).resolve().parents[2])

from launcher.errors import JobError, Stopped
from launcher.reports.run_folder import RunFolder, checkpoint_step
from launcher.spawn.environment import free_port, own_address
from launcher.spawn.signals import handling_stop_signals
from launcher.spawn.slurm import submit, warning_seconds
from launcher.spawn.work import Work
from launcher.spec import JobSpec, load_spec


def _shown(field: str, *what: str) -> str | None:
    shown = subprocess.run(["scontrol", "show", *what], capture_output=True, text=True, check=False).stdout
    found = re.search(rf"^ *{field}=(\S+)", shown, re.MULTILINE)
    return found[1] if found else None


def _saved_step(folder: RunFolder) -> int:
    return max(map(checkpoint_step, folder.checkpoint_folders()), default=0)


def _run_ranks(spec: JobSpec, command: list[str]) -> tuple[int, bool]:
    """The ranks' exit code, and whether the time limit was near. Ranks still busy at the limit count as stopped."""
    address = spec.launch.address or os.environ.get("MASTER_ADDR")
    address = address or _shown("NodeAddr", "node", os.environ["SLURMD_NODENAME"]) or own_address()
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": str(free_port(spec.launch.port))}
    srun = subprocess.Popen(command, env=os.environ | meeting | Work.training(spec).variables, stdin=subprocess.DEVNULL)
    deadlines = [float("inf")]
    received = []

    def pass_on(number: signal.Signals) -> None:
        received.append(number)
        deadlines.append(time.monotonic() + 0.9 * warning_seconds(spec))
        srun.send_signal(signal.SIGUSR1)  # after SIGTERM, it would kill the ranks

    with handling_stop_signals(pass_on):
        while srun.poll() is None and time.monotonic() < min(deadlines):
            time.sleep(0.1)
    return Stopped.exit_code if srun.returncode is None else srun.returncode, signal.SIGUSR1 in received


def main(script: str, *command: str) -> int:
    spec, job = load_spec(json.load(sys.stdin)), os.environ["SLURM_JOB_ID"]
    folder = RunFolder(spec.output_dir)
    saved_before = _saved_step(folder)
    if folder.stop_file.exists():  # put there while the job was waiting for its turn
        raise Stopped(f"Stopped by {folder.stop_file}. Remove it, and submit the job again.")
    exit_code, out_of_time = _run_ranks(spec, list(command))
    # A job that is no longer running was cancelled, or has been requeued by SLURM itself.
    if exit_code != Stopped.exit_code or folder.stop_file.exists() or _shown("JobState", "job", job) != "RUNNING":
        return exit_code
    if out_of_time and _saved_step(folder) <= saved_before:
        raise JobError("The job saved no new step, so it is not started again. Raise launch.slurm.time.")
    print(f"Saved step {_saved_step(folder)}. The job continues in its next start.", flush=True)
    if not spec.launch.slurm.requeue or subprocess.run(["scontrol", "requeue", job], check=False).returncode:
        print(f"That is job {submit(Path(script).read_text(), f'--dependency=afterany:{job}')}.")
    return exit_code


if __name__ == "__main__":
    try:
        sys.exit(main(*sys.argv[1:]))
    except JobError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
