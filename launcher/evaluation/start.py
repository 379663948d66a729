"""Scoring sequences once with the model that a job starts from, so that no copy of it has to be kept."""

import logging
import secrets
import time
from collections.abc import Iterable
from functools import partial
from itertools import islice
from pathlib import Path

from launcher.data.batch import Batch
from launcher.data.example import Example
from launcher.evaluation.runner import Runner
from launcher.files import read_json, write_json
from launcher.models.network import Forward

log = logging.getLogger(__name__)

EXAMPLES_PER_RANK = 256  # a job that is stopped keeps each such round


def cached_scores(folder: Path) -> list[tuple[int, float]]:
    return [pair for file in folder.glob("[!.]*.json") for pair in read_json(file)]


def _log_probabilities(forward: Forward, batch: Batch) -> list[float]:
    return forward(lambda network: network.log_probabilities(batch)).tolist()


def score_start(runner: Runner, examples: Iterable[Example], folder: Path) -> dict[int, float]:
    """Each sequence's log-probability by its key, from the cache in `folder` or added to it. Every rank must call."""
    ranks, started, count = runner.ranks, time.monotonic(), 0
    known = dict(ranks.on_first(lambda: cached_scores(folder)))
    missing = (example for example in examples if any(one.key not in known for one in example.sequences))
    while chunk := list(islice(missing, EXAMPLES_PER_RANK * ranks.count)):
        own: list[tuple[int, float]] = []
        with runner.passes(partial(_log_probabilities, runner.forward)) as forward:
            for batch in runner.cutter.micro_batches(runner.cutter.share(chunk)):
                own += zip((one.key for one in batch.sequences), _log_probabilities(forward, batch), strict=True)
        found = [pair for share in ranks.gather(own) for pair in share]
        ranks.on_first(partial(write_json, folder / f"{secrets.token_hex()}.json", found))
        known.update(found)
        count += len(chunk)
        log.info("The starting model has scored %d examples in %.2f s.", count, time.monotonic() - started)
    return known
