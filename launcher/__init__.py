"""zerolora: fine-tune Hugging Face models on DeepSpeed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from launcher.api import train
    from launcher.errors import InputError, JobError, Stopped
    from launcher.evaluation.tuned import load
    from launcher.spec import JobSpec

__all__ = ["InputError", "JobError", "JobSpec", "Stopped", "load", "train"]
_HOMES = {"train": "api", "load": "evaluation.tuned", "JobSpec": "spec"}


def __getattr__(name: str) -> Any:
    """Import on first use, as torch takes seconds."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"launcher.{_HOMES.get(name, 'errors')}"), name)
