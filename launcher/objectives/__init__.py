"""Objectives: what is minimised."""

from launcher.data.prompter import Prompter
from launcher.objectives.autocompressor import AutoCompressor
from launcher.objectives.base import Task
from launcher.objectives.classification import Classify
from launcher.objectives.dpo import Dpo
from launcher.objectives.sft import Sft
from launcher.spec.objectives import AnyObjective

OBJECTIVES: dict[str, type[Task]] = {
    "sft": Sft,
    "dpo": Dpo,
    "classification": Classify,
    "autocompressor": AutoCompressor,
}


def make_objective(spec: AnyObjective, prompter: Prompter) -> Task:
    return OBJECTIVES[spec.type](spec, prompter)
