"""Supervised fine-tuning: cross-entropy on the supervised tokens."""

from collections.abc import Iterator, Sequence

from launcher.data.batch import Batch
from launcher.models.network import Forward
from launcher.objectives.base import Loss, Objective, Workload


class Sft(Objective):
    def workload(self, batches: Sequence[Batch]) -> Workload:
        return Workload({"loss": sum(len(batch.target_labels) for batch in batches)}, passes=len(batches))

    def losses(self, forward: Forward, batch: Batch) -> Iterator[Loss]:
        yield Loss("loss", forward(lambda network: network.loss(batch)))
