"""Direct preference optimisation (arXiv 2305.18290). A pair's prompt is a common prefix like any other."""

from collections.abc import Iterator, Mapping, Sequence

import torch.nn.functional as F
from torch import Tensor

from launcher.data.batch import Batch
from launcher.models.network import Forward
from launcher.objectives.base import Loss, Task, Workload
from launcher.spec.objectives import DpoSpec


class Dpo(Task):
    spec: DpoSpec
    needs_start = True

    def workload(self, batches: Sequence[Batch]) -> Workload:
        return Workload({"loss": sum(len(batch.sequences) // 2 for batch in batches)}, passes=len(batches))

    def losses(self, forward: Forward, batch: Batch) -> Iterator[Loss]:
        yield Loss("loss", -F.logsigmoid(self._margins(forward, batch)).sum())

    def one_pass(self, forward: Forward, batch: Batch) -> Tensor:
        return forward(lambda network: network.log_probabilities(batch))

    def measure(self, forward: Forward, batch: Batch) -> dict[str, float]:
        margins = self._margins(forward, batch).double()
        sums = {"loss": -F.logsigmoid(margins), "accuracy": margins > 0, "margin": margins}
        return {name: float(values.sum()) for name, values in sums.items()} | {"pairs": len(margins)}

    def scores(self, sums: Mapping[str, float]) -> dict[str, float]:
        return {name: sums[name] / sums["pairs"] for name in self.spec.metrics}

    def _margins(self, forward: Forward, batch: Batch) -> Tensor:
        """`[pairs]`: the chosen answer's reward less the rejected one's."""
        now = self.one_pass(forward, batch)
        start = now.detach() if batch.is_made_up else now.new_tensor([self.start[one.key] for one in batch.sequences])
        rewards = self.spec.beta * (now - start)
        return rewards[::2] - rewards[1::2]
