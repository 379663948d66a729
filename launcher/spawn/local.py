"""Starting several ranks on this machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.errors import JobError, error_for
from launcher.files import read_json, write_json
from launcher.spawn.environment import Place, free_port
from launcher.spawn.signals import handling_stop_signals
from launcher.spec import JobSpec
from launcher.spec.loading import as_written

WORKER = Path(__file__).parents[1] / "run.py"
GRACE_SECONDS = 5  # for the other ranks to end by themselves once one has


def spawn_local(spec: JobSpec, ranks: int, *, restart: bool) -> None:
    """Run the job to its end, and raise what its ranks raised."""
    port = free_port(spec.launch.port)
    workers: list[subprocess.Popen[bytes]] = []
    received: list[signal.Signals] = []

    def pass_on(number: signal.Signals) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        for worker in workers:
            worker.send_signal(signal.SIGTERM)

    with TemporaryDirectory(prefix="zerolora-") as scratch, handling_stop_signals(pass_on):
        write_json(Path(scratch, "spec.json"), as_written(spec))
        command = [sys.executable, str(WORKER), "--spec", f"{scratch}/spec.json", *["--restart"] * restart]
        try:
            for rank in range(ranks):
                place = Place(rank, ranks, rank, ranks, port=port)
                workers.append(
                    subprocess.Popen(
                        [*command, "--error-file", f"{scratch}/error-{rank}.json"],
                        env=os.environ | place.variables(),
                        stdin=subprocess.DEVNULL,
                        process_group=0,  # so that Ctrl-C reaches a rank once, through us
                    )
                )
            failed = _wait(workers)
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()
        if failed is not None:
            raise _cause(failed, workers[failed].returncode, Path(scratch))


def _wait(workers: list[subprocess.Popen[bytes]]) -> int | None:
    """Wait until all have ended or one has failed, and return the rank that failed first."""
    while True:
        codes = [worker.poll() for worker in workers]
        if any(codes):
            deadline = time.monotonic() + GRACE_SECONDS
            while any(worker.poll() is None for worker in workers) and time.monotonic() < deadline:
                time.sleep(0.05)
            return min((rank for rank, code in enumerate(codes) if code), key=lambda rank: codes[rank] or 0)
        if None not in codes:
            return None
        time.sleep(0.05)


def _cause(rank: int, exit_code: int, scratch: Path) -> JobError:
    if exit_code < 0:
        hint = " The system sends that when memory runs out." if -exit_code == signal.SIGKILL else ""
        return JobError(f"Rank {rank} was ended by {signal.Signals(-exit_code).name}.{hint}")
    # The others fail after the first, as their connection to it breaks.
    errors = sorted((read_json(path) for path in scratch.glob("error-*.json")), key=lambda error: error["time"])
    if errors:
        return error_for(errors[0]["exit_code"], errors[0]["message"])
    return JobError(f"Rank {rank} ended with exit code {exit_code}.")
