"""All that a job with a `prune` section can check before a weight is loaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from launcher.errors import InputError
from launcher.models.families import family_of
from launcher.models.mask_files import read_masks
from launcher.models.prunable import HIDDEN, Choice, Prunable
from launcher.models.reshaping import cut_model, stock_form
from launcher.models.source import ModelSource
from launcher.plan.planner import Plan
from launcher.plan.timetable import Timetable
from launcher.pruning.search import Search
from launcher.pruning.teachers import OtherModel
from launcher.spec import JobSpec
from launcher.spec.prune import PruneSpec


@dataclass(frozen=True)
class Pruning:
    spec: PruneSpec
    parts: Prunable
    timetable: Timetable
    first_kept: Choice
    """What `prune.masks` leaves."""
    teacher: OtherModel | None

    @classmethod
    def of(cls, job: JobSpec, source: ModelSource, parts: Prunable, plan: Plan) -> Self:
        spec = job.prune
        assert spec
        if job.objective.type == "dpo":
            raise InputError("prune does not work with preference data. Prune first, and tune the result on that.")
        timetable = Timetable.of(spec, plan.schedule.steps)
        if plan.packing != "packed":
            cause = plan.reasons["packing"]
            raise InputError(f'prune needs train.packing "packed", as padding would be scored too ({cause}).')
        kept: Choice = {group: torch.arange(count) for group, count in parts.counts.items()}
        if spec.masks:
            try:
                kept = read_masks(Path(spec.masks), parts)
            except InputError as error:
                raise InputError(f"prune.masks: {error}") from None
        # T5's heads must be alike from the start, and another model can still be made so.
        if spec.shape == "uniform" and (
            not spec.sparsity or (parts.kind == "encoder_decoder" and (spec.masks or parts.is_pruned))
        ):
            cut_model(family := family_of(source.skeleton()), kept)
            if not stock_form(family):
                raise InputError('prune.shape: no stock config can state what the masks leave. Set it to "free".')
        if spec.sparsity:
            Search(parts, spec).check_reachable(kept)
        if spec.distils and timetable.distill_until <= timetable.start:
            raise InputError("prune.distill_until is not after prune.start, so nothing would be distilled. Raise it.")
        if spec.distils and not (spec.teacher or timetable.start or job.method.init_from):
            raise InputError(
                "prune.distill: the model is its own teacher as it is at prune.start, when it would not have been "
                "tuned yet. Raise prune.start, or name a tuned model in prune.teacher."
            )
        teacher = OtherModel(spec.teacher, source) if spec.teacher else None
        if teacher and spec.distils == "layers":
            teacher.check_width(parts.counts[HIDDEN])
        return cls(spec, parts, timetable, kept, teacher)
