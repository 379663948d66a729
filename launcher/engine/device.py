"""This process's device: what it can do, and how it is set up."""

import ctypes
import gc
import os
import platform
import resource
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

from launcher.errors import InputError
from launcher.plan.facts import Hardware
from launcher.spawn.environment import Place
from launcher.spec.job import Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def device_for(place: Place) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if place.local_rank >= gpus:
        raise InputError(f"{place.local_ranks} ranks run on this machine, but it shows {gpus} GPUs. Start fewer.")
    return torch.device("cuda", place.local_rank)


def _host_memory() -> int:
    """The machine's, or less where a container or SLURM confines the job through its control group."""
    limits = [int(psutil.virtual_memory().total)]
    with suppress(OSError):
        for _, kind, name in (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines()):
            root, file = ("memory", "memory.limit_in_bytes") if kind == "memory" else ("", "memory.max")
            for group in (Path(name), *Path(name).parents) if kind in ("", "memory") else ():
                with suppress(OSError, ValueError):  # there is no such file, or it says "max"
                    limits.append(int(Path(f"/sys/fs/cgroup/{root}{group}", file).read_text()))
    return min(limits)


def _address_limit() -> list[int]:
    return [limit for limit in resource.getrlimit(resource.RLIMIT_AS)[:1] if limit != resource.RLIM_INFINITY]


def survives_out_of_memory(device: torch.device) -> bool:
    """Whether running out is an error. On a CPU without `ulimit -v`, the system kills the process instead."""
    return device.type == "cuda" or bool(_address_limit())


def save_buffer_bytes(device: torch.device, local_ranks: int) -> int:
    """Host memory for a checkpoint's copies. Beside a GPU it is idle; on a CPU, training needs it."""
    return min(psutil.virtual_memory().available, _host_memory()) // (4 * local_ranks) if device.type == "cuda" else 0


def describe_hardware(device: torch.device, ranks: int, local_ranks: int) -> Hardware:
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        ampere, ada = ((properties.major, properties.minor) >= generation for generation in ((8, 0), (8, 9)))
        precision: Precision = "bf16" if ampere else "fp16"
        return Hardware("cuda", ranks, properties.total_memory, precision, has_flash=ampere, has_fp8=ada)
    memory = min([_host_memory() // local_ranks, *_address_limit()])
    # Without these instructions bf16 is emulated, and many times slower than fp32.
    has_bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    return Hardware(
        "cpu",
        ranks,
        memory,
        "bf16" if has_bf16 else "fp32",
        has_onednn=torch.backends.mkldnn.is_available(),
    )


def limit_kept_kernels() -> None:
    """oneDNN keeps one of about 0.5 MB for each shape that it has met, and no two passes have the same shapes."""
    os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "160")
    os.environ.setdefault("LRU_CACHE_CAPACITY", "32")


@contextmanager
def using_device(device: torch.device, place: Place, *, tf32: bool) -> Iterator[None]:
    """A notebook gets its own settings and random numbers back afterwards."""
    threads, matmul = torch.get_num_threads(), torch.backends.cuda.matmul
    fp32_precision, takes_cudnn = matmul.fp32_precision, torch.backends.cuda.cudnn_sdp_enabled()
    limit_kept_kernels()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.cuda.reset_peak_memory_stats(device)
        matmul.fp32_precision = "tf32" if tf32 else "ieee"
        torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length, and few passes have the same
    elif platform.libc_ver()[0] == "glibc" and "MALLOC_MMAP_THRESHOLD_" not in os.environ:
        # Otherwise each large tensor is mapped afresh, and every page of it faults on first use.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 28)
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, threads // place.local_ranks))
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        torch.set_num_threads(threads)
        matmul.fp32_precision = fp32_precision
        torch.backends.cuda.enable_cudnn_sdp(takes_cudnn)


def return_freed_memory() -> None:
    """To the system. `using_device` has the allocator keep it otherwise."""
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def release(model: torch.nn.Module) -> None:
    """Free a model's weights, whoever still holds the model."""
    for parameter in model.parameters():
        parameter.data = parameter.new_empty(0)
        parameter.grad = None
        if hasattr(parameter, "ds_tensor"):
            parameter.ds_tensor.data = parameter.new_empty(0)
    return_freed_memory()


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)  # what graphs have set aside does not count as allocated
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
