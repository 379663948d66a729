"""The job spec: its fields, and how it is read from a file."""

from launcher.spec.job import JobSpec
from launcher.spec.loading import load_spec

__all__ = ["JobSpec", "load_spec"]
