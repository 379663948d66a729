"""The variables through which a launcher tells a process its place in the job."""

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass

from launcher.errors import InputError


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


def _mpi_place() -> Place:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    node = world.Split_type(MPI.COMM_TYPE_SHARED)
    meeting = bytearray(512)
    if world.rank == 0:
        address = os.environ.get("MASTER_ADDR", Place.address if node.size == world.size else socket.gethostname())
        meeting[:] = f"{address} {os.environ.get('MASTER_PORT') or free_port()}".encode().ljust(len(meeting))
    world.Bcast(meeting)
    address, port = meeting.decode().split()
    return Place(world.rank, world.size, node.rank, node.size, address, int(port))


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
        raise InputError(f"launch.nproc is {nproc}, but only {gpus} GPUs are visible. Check CUDA_VISIBLE_DEVICES.")
    return nproc
