"""Importing DeepSpeed, and loading and reading models that it shards."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from typing import Any

import torch
from torch import Tensor

from launcher.importing import importing


@cache
def deepspeed() -> Any:
    """DeepSpeed, on the process group that is open already. It reads its settings while it is imported."""
    os.environ.setdefault("DS_ACCELERATOR", "cuda" if torch.cuda.is_available() else "cpu")
    with importing(hidden="mlflow"):  # which takes a second, and serves only DeepSpeed's autotuner
        import deepspeed

    # It would print to standard output. The ranks' log files take its messages instead.
    logging.getLogger("DeepSpeed").handlers = [
        handler for handler in logging.getLogger("DeepSpeed").handlers if isinstance(handler, logging.FileHandler)
    ] + [logging.NullHandler()]
    # On a CPU it would spend half a minute compiling an all-reduce for shared memory, and need a compiler for it.
    if not torch.cuda.is_available():
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)
    return deepspeed


@contextmanager
def sharded_loading(config: dict[str, Any], dtype: torch.dtype | None) -> Iterator[None]:
    """Make `from_pretrained` give each rank only its part of each weight."""
    from transformers.integrations.deepspeed import HfDeepSpeedConfig, unset_hf_deepspeed_config

    deepspeed()
    # The precision in this config overrides the one given to from_pretrained.
    halves = {"bf16": {"enabled": dtype == torch.bfloat16}, "fp16": {"enabled": dtype == torch.float16}}
    held = HfDeepSpeedConfig(deepcopy(config) | halves)  # transformers keeps only a weak reference
    try:
        yield
    finally:
        unset_hf_deepspeed_config()
        del held


def read_whole(parameter: Tensor) -> Tensor:
    """A parameter's full value. If it is sharded, every rank must make the call."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach()
    with deepspeed().zero.GatheredParameters([parameter]):
        return parameter.detach().clone()
