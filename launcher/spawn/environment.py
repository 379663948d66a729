"""The variables through which a launcher tells a process its place in the job."""

import os
import shutil
import socket
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

import psutil

from launcher.errors import InputError

LAUNCHER_VARIABLE = "ZEROLORA_LAUNCHER_PID"


@dataclass(frozen=True)
class Place:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    address: str = "127.0.0.1"
    port: int = 0

    def variables(self) -> dict[str, str]:
        """As torch.distributed and DeepSpeed read them."""
        return {
            "RANK": str(self.rank),
            "WORLD_SIZE": str(self.ranks),
            "LOCAL_RANK": str(self.local_rank),
            "LOCAL_WORLD_SIZE": str(self.local_ranks),
            "MASTER_ADDR": self.address,
            "MASTER_PORT": str(self.port),
        }


def launched_place() -> Place | None:
    """This process's place, if a launcher started it. The innermost launcher decides."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        local_ranks = env.get("LOCAL_WORLD_SIZE") or env.get("LOCAL_SIZE") or env["WORLD_SIZE"]
        return _place(env["RANK"], env["WORLD_SIZE"], env.get("LOCAL_RANK", "0"), local_ranks)
    if "OMPI_COMM_WORLD_RANK" in env:
        return _mpi_place()
    # A batch script has SLURM_PROCID too, so the step is what shows that srun started this process.
    if "SLURM_STEP_NUM_TASKS" in env and "SLURM_PTY_PORT" not in env and int(env["SLURM_STEP_NUM_TASKS"]) > 1:
        per_node = -(-int(env["SLURM_STEP_NUM_TASKS"]) // int(env["SLURM_STEP_NUM_NODES"]))
        return _place(env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"], env["SLURM_LOCALID"], str(per_node))
    return None


def _place(rank: str, ranks: str, local_rank: str, local_ranks: str) -> Place:
    address, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if int(ranks) > 1 and not (address and port):
        raise InputError(f"This is rank {rank} of {ranks}. Export MASTER_ADDR and MASTER_PORT, so that they can meet.")
    return Place(int(rank), int(ranks), int(local_rank), int(local_ranks), address or Place.address, int(port or 0))


@cache
def _mpi_place() -> Place:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    meeting = bytearray(512)
    if world.rank == 0:
        address = os.environ.get("MASTER_ADDR", Place.address if node.size == world.size else own_address())
        meeting[:] = f"{address} {os.environ.get('MASTER_PORT') or free_port()}".encode().ljust(len(meeting))
    world.Bcast(meeting)
    address, port = meeting.decode().split()
    place = Place(world.rank, world.size, node.rank, node.size, address, int(port))
    MPI.Finalize()  # it has no more to do, and mpirun counts an exit without this as a failure
    return place


def launcher_ids() -> list[int]:
    """The launcher that started this rank, and what started that if it is DeepSpeed's, which has two processes."""
    if pid := os.environ.get(LAUNCHER_VARIABLE):
        return [int(pid)]
    if "CROSS_RANK" in os.environ:
        return [process.pid for process in psutil.Process().parents()[:2]]
    return [os.getppid()] * ("TORCHELASTIC_RUN_ID" in os.environ)


def own_address() -> str:
    """Where other machines can reach this one: its name, unless that resolves to a loopback address here."""
    with suppress(OSError):
        if not socket.gethostbyname(socket.gethostname()).startswith("127."):
            return socket.gethostname()
    entries = (entry for entries in psutil.net_if_addrs().values() for entry in entries)
    others = (e.address for e in entries if e.family == socket.AF_INET and not e.address.startswith("127."))
    return next(others, socket.gethostname())


def interface_towards(address: str) -> str | None:
    """The network interface through which this machine reaches another. No packet is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((address, 1))
        own = route.getsockname()[0]
        # Debian resolves a machine's own name to a loopback address, at which no other machine could reach it.
        if not own.startswith("127.") or address.startswith(("127.", "localhost")):
            interfaces = psutil.net_if_addrs().items()
            return next((name for name, entries in interfaces if any(entry.address == own for entry in entries)), None)
    return None


def free_port(wanted: int | None = None) -> int:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("", wanted or 0))
        except OSError as error:
            raise InputError(f"launch.port: port {wanted}: {error.strerror}. Name another, or remove it.") from None
        return int(probe.getsockname()[1])


def visible_gpus() -> int:
    """Counted without torch, which would take seconds to import."""
    if not shutil.which("nvidia-smi"):
        return 0
    listed = subprocess.run(["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=False).stdout
    present = sum(line.startswith("GPU ") for line in listed.splitlines())
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None or not present:
        return present
    return len([device for device in chosen.split(",") if device.strip() not in ("", "-1")])


def local_rank_count(nproc: int | str) -> int:
    gpus = visible_gpus()
    if isinstance(nproc, str):
        return max(1, gpus)
    if 0 < gpus < nproc:
        raise InputError(
            f"{nproc} ranks are asked for, but {gpus} GPUs are visible. Lower launch.nproc or the slots, or "
            "check CUDA_VISIBLE_DEVICES."
        )
    return nproc
