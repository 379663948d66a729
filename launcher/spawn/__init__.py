"""Starting ranks, and finding out which rank this process is."""

from collections.abc import Callable

from launcher.spawn.local import spawn_local
from launcher.spawn.mpi import spawn_mpi
from launcher.spawn.ssh import spawn_ssh
from launcher.spawn.work import Work
from launcher.spec.launch import LaunchSpec

Spawner = Callable[[LaunchSpec, Work], None]
"""Runs the work to its end on all ranks, and raises the JobError that ended it early."""

SPAWNERS: dict[str, Spawner] = {"local": spawn_local, "ssh": spawn_ssh, "mpi": spawn_mpi}


def spawn(launch: LaunchSpec, work: Work) -> None:
    SPAWNERS[launch.spawner](launch, work)
