"""Starting ranks with OpenMPI. They find their places through mpi4py."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import time

from launcher.errors import InputError, error_for
from launcher.spawn.environment import local_rank_count
from launcher.spawn.hostfile import read_hostfile
from launcher.spawn.local import POLL_SECONDS
from launcher.spawn.signals import StopRequest, handling_stop_signals
from launcher.spawn.work import WORKER, Work
from launcher.spec.launch import LaunchSpec

_PR_SET_PDEATHSIG = 1


def _stop_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGUSR1)


def spawn_mpi(launch: LaunchSpec, work: Work) -> None:
    if not shutil.which("mpirun"):
        raise InputError('launch.launcher is "mpi", but there is no mpirun. Install OpenMPI, or use "ssh".')
    hosts = read_hostfile(launch.hostfile) if launch.hostfile else {"localhost": local_rank_count(launch.nproc)}
    first = next(iter(hosts)).rpartition("@")[2]
    address = launch.address or os.environ.get("MASTER_ADDR") or (None if first == "localhost" else first)
    meeting = {"MASTER_ADDR": address, "MASTER_PORT": launch.port}
    variables = work.for_other_machines(launch) | {name: str(value) for name, value in meeting.items() if value}
    command = ["mpirun", "-n", str(sum(hosts.values())), "--bind-to", "none", "--quiet"]
    command += ["--host", ",".join(f"{host}:{slots}" for host, slots in hosts.items())]
    command += [word for name in variables for word in ("-x", name)]  # by name, so that no value shows in `ps`
    command += ["--allow-run-as-root"] * (os.geteuid() == 0)

    stop = StopRequest()
    with handling_stop_signals(stop.note):
        mpirun = subprocess.Popen(
            [*command, *WORKER, *work.arguments],
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            process_group=0,
            preexec_fn=_stop_with_parent,
        )
        try:
            while mpirun.poll() is None:
                if stop.take():
                    mpirun.send_signal(signal.SIGUSR1)  # after SIGTERM, it would kill the ranks within two seconds
                time.sleep(POLL_SECONDS)
        finally:
            mpirun.terminate()
            mpirun.wait()
    if mpirun.returncode:
        raise error_for(mpirun.returncode, f"mpirun ended with exit code {mpirun.returncode}. The cause is above.")
