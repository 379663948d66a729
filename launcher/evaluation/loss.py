"""The loss on held-out examples."""

import math
from collections.abc import Callable
from itertools import islice

from launcher.data.batch import Batch
from launcher.data.cache import ExampleSet
from launcher.data.cutting import Cutter
from launcher.engine.ranks import Ranks
from launcher.models.network import Forward
from launcher.objectives.base import Objective

Scores = dict[str, dict[str, float]]
EXAMPLES_PER_RANK = 32  # cut at once: enough for common prefixes to meet


def score(
    examples: ExampleSet,
    objective: Objective,
    forward: Forward,
    cutter: Cutter,
    ranks: Ranks,
    filler: Batch | None = None,
    check_stop: Callable[[], None] = lambda: None,
) -> dict[str, float]:
    """Each example counts once. With `filler`, all ranks make equally many passes, as sharded weights need.

    All ranks call `check_stop` together now and then, so it may raise to end the work.
    """
    totals = dict.fromkeys(objective.workload([]).counts, 0.0)
    counts = dict(totals)
    remaining = iter(examples)
    while chunk := list(islice(remaining, EXAMPLES_PER_RANK * ranks.count)):
        check_stop()
        batches = cutter.micro_batches(cutter.share(chunk))
        work = objective.workload(batches)
        most_passes = int(ranks.table([work.passes]).max())
        for term, count in work.counts.items():
            counts[term] += count
        for loss in [loss for batch in batches for loss in objective.losses(forward, batch)]:
            totals[loss.term] += float(loss.total)
        for _ in range(most_passes - work.passes):
            if filler:
                next(objective.losses(forward, filler))
    sums = ranks.table([*totals.values(), *counts.values()]).sum(0).view(2, -1)
    mean = float((sums[0] / sums[1]).sum())
    return {"loss": mean, "perplexity": math.inf if mean > 700 else math.exp(mean)}
