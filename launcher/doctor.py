"""`zerolora doctor`: checks of a machine, or of a hostfile's machines, before a job depends on them."""

import platform
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

from launcher.errors import JobError
from launcher.files import cache_folder
from launcher.spawn import spawn
from launcher.spawn.environment import visible_gpus
from launcher.spawn.hostfile import read_hostfile
from launcher.spawn.ssh import Node, greet
from launcher.spawn.work import Work
from launcher.spec.launch import LaunchSpec
from launcher.version import VERSION

LEAST_FREE_BYTES = 1 << 30
Check = tuple[str, Callable[[], str]]
"""A subject, and what returns the finding or raises a JobError."""


def checks(launch: LaunchSpec, output_dir: Path) -> Iterator[Check]:
    yield "versions", _versions
    yield "devices", _devices
    yield "disk for caches", partial(_disk, cache_folder("").parent)
    yield "disk for runs", partial(_disk, output_dir)
    for host, slots in (read_hostfile(launch.hostfile) if launch.hostfile else {}).items():
        yield host, partial(_host, host, slots, launch)
    yield "all-reduce", partial(_all_reduce, launch)


def _versions() -> str:
    found = []
    for needed in map(Requirement, requires("zerolora") or ()):
        try:
            installed = None if needed.marker else version(needed.name)
        except PackageNotFoundError:
            raise JobError(f"{needed.name} is missing. Install {needed}.") from None
        if installed and not needed.specifier.contains(installed, prereleases=True):
            raise JobError(f"{needed.name} is {installed}. Install {needed}.")
        found += [f"{needed.name} {installed}"] if installed and needed.specifier else []
    return ", ".join([f"zerolora {VERSION}", f"Python {platform.python_version()}", *found])


def _devices() -> str:
    import torch

    from launcher.engine.device import describe_hardware, device_for
    from launcher.spawn.environment import Place

    if (gpus := visible_gpus()) != torch.cuda.device_count():
        raise JobError(
            f"nvidia-smi shows {gpus} GPUs, and torch {torch.__version__} sees {torch.cuda.device_count()}. Install a "
            "CUDA build of torch that suits the driver."
        )
    hardware = describe_hardware(device_for(Place()), 1, 1)
    kind = f"{gpus} x {torch.cuda.get_device_name()}" if gpus else f"no GPU, {torch.get_num_threads()} CPU threads"
    return f"{kind}, {hardware.memory_bytes / 2**30:.0f} GiB, fastest in {hardware.fastest_precision}"


def _disk(path: Path) -> str:
    free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
    if free < LEAST_FREE_BYTES:
        raise JobError(f"{path} has only {free:,} bytes free.")
    return f"{free / 2**30:,.0f} GiB free at {path}"


def _host(host: str, slots: int, launch: LaunchSpec) -> str:
    node = Node(host)
    try:
        greet(node, slots, launch, Work([]), first=False)
        facts = node.ready()
    finally:
        node.close()
    if facts["version"] != VERSION:
        raise JobError(f"it has zerolora {facts['version']}, and this machine has {VERSION}.")
    return f"reached, {facts['gpus']} GPUs"


def _all_reduce(launch: LaunchSpec) -> str:
    spawn(launch, Work(["--all-reduce"]))
    return "the sum is right on every rank"
