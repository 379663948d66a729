"""Starting this machine's ranks, and watching over them."""

import os
import signal
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from launcher.files import read_json
from launcher.reports.failure import Failure, first_cause
from launcher.spawn.environment import LAUNCHER_VARIABLE, Place, free_port, local_rank_count
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.work import WORKER, Work, as_error
from launcher.spec.launch import LaunchSpec

GRACE_SECONDS = 5  # for the other ranks to end by themselves once one has
POLL_SECONDS = 0.05


def spawn_local(launch: LaunchSpec, work: Work) -> None:
    ranks, port, stop = local_rank_count(launch.nproc), free_port(launch.port), StopRequest()
    with handling_stop_signals(stop.note):
        failure = run_ranks([Place(rank, ranks, rank, ranks, port=port) for rank in range(ranks)], work, stop)
    if failure:
        raise as_error(failure)


def run_ranks(places: Sequence[Place], work: Work, stop: StopRequest) -> Failure | None:
    """Returns when all have ended. A request to stop is passed on, and they then get all the time that they need."""
    workers: dict[int, subprocess.Popen[bytes]] = {}
    with TemporaryDirectory(prefix="zerolora-") as scratch:
        try:
            for place in places:
                workers[place.rank] = subprocess.Popen(
                    [*WORKER, *work.arguments, "--error-file", f"{scratch}/{place.rank}.json"],
                    env=os.environ | work.variables | place.variables() | {LAUNCHER_VARIABLE: str(os.getpid())},
                    stdin=subprocess.DEVNULL,
                    stdout=2,
                    process_group=0,  # so that Ctrl-C reaches a rank once, through us
                    # Held back until the rank has its handlers. Otherwise an early one would simply kill it.
                    preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM]),
                )
            _wait(list(workers.values()), stop)
            failures = [_failure(rank, worker.poll(), Path(scratch)) for rank, worker in workers.items()]
        finally:
            for worker in workers.values():
                worker.kill()
                worker.wait()
    return first_cause(found) if (found := [failure for failure in failures if failure]) else None


def _wait(workers: list[subprocess.Popen[bytes]], stop: StopRequest) -> None:
    deadline = float("inf")
    while None in (codes := [worker.poll() for worker in workers]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
        if stop.take():
            for worker in workers:
                worker.send_signal(signal.SIGTERM)
        time.sleep(POLL_SECONDS)


def _failure(rank: int, exit_code: int | None, scratch: Path) -> Failure | None:
    if exit_code and (file := scratch / f"{rank}.json").exists():
        return Failure(**read_json(file))
    if not exit_code:
        return None
    if exit_code > 0:
        return Failure(1, f"Rank {rank} ended with exit code {exit_code}.", time.time())
    hint = " The system sends that when memory runs out." if -exit_code == signal.SIGKILL else ""
    return Failure(1, f"Rank {rank} was ended by {signal.Signals(-exit_code).name}.{hint}", 0)
