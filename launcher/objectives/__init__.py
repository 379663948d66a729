"""Objectives: what is minimised."""

from launcher.objectives.base import Objective
from launcher.objectives.sft import Sft

OBJECTIVES: dict[str, type[Objective]] = {"sft": Sft}
