"""Supervised fine-tuning: cross-entropy on the supervised tokens."""

import math
from collections.abc import Iterator, Mapping, Sequence

from launcher.data.batch import Batch
from launcher.models.network import Forward
from launcher.objectives.base import Loss, Task, Workload


class Sft(Task):
    def workload(self, batches: Sequence[Batch]) -> Workload:
        return Workload({"loss": sum(len(batch.target_labels) for batch in batches)}, passes=len(batches))

    def losses(self, forward: Forward, batch: Batch) -> Iterator[Loss]:
        yield Loss("loss", forward(lambda network: network.loss(batch)))

    def measure(self, forward: Forward, batch: Batch) -> dict[str, float]:
        log_probability, correct = self.one_pass(forward, batch).double().sum(1).tolist()
        return {"loss": -log_probability, "correct": correct, "targets": len(batch.target_labels)}

    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        loss = sums["loss"] / sums["targets"]
        perplexity = math.inf if loss > 700 else math.exp(loss)
        return {"loss": loss, "perplexity": perplexity, "token_accuracy": sums["correct"] / sums["targets"]}
