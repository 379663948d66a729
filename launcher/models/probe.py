"""Choosing the fastest path that gives the stock model's result."""

import logging
from collections.abc import Callable
from typing import get_args

import numpy as np

from launcher.data.batch import Batch, pack
from launcher.data.example import Example, TokenSequence
from launcher.models.network import Forward, Network
from launcher.models.paths import PackedPath, PaddedPath, Path, SinglePath
from launcher.models.precision import relative_error
from launcher.spec.job import Packing

log = logging.getLogger(__name__)

PATHS: list[type[Path]] = [PackedPath, PaddedPath]  # fastest first
TOLERANCE = 2e-3  # in fp32, paths differ by about 1e-5, and by up to 1e-3 in TF32
PROMPT_TOKENS, ANSWER_TOKENS = 10, 4


def excerpt(example: Example) -> TokenSequence:
    """A few tokens around the start of the answer. Some models fail without the tokens that end a prompt."""
    sequence = example.sequences[0]
    start = max(0, sequence.answer_start - PROMPT_TOKENS)
    return sequence[start : start + PROMPT_TOKENS + ANSWER_TOKENS]


def probe_batch(example: Example, vocabulary: int) -> Batch:
    """Sequences of unequal length that part early, part late, and share nothing, with every token supervised."""
    ids = np.resize(excerpt(example).ids, PROMPT_TOKENS + ANSWER_TOKENS)

    def changed(place: int) -> np.ndarray:
        return np.insert(ids, place, (ids[place] + 1) % vocabulary)

    variants = [ids, changed(PROMPT_TOKENS // 2), changed(len(ids) - 2), np.r_[changed(0)[:3], ids]]
    return pack(TokenSequence.of([], variant.tolist()) for variant in variants)


def choose_path(
    network: Network, forward: Forward, batch: Batch, best: Packing, on_all_ranks: Callable[[bool], bool]
) -> str | None:
    """Set the network's path. Returns why, if it packs worse than `best`. Every rank must make the call."""
    allowed = get_args(Packing)[get_args(Packing).index(best) :]
    candidates = [kind(network.family) for kind in PATHS if kind.packing in allowed]
    network.take(SinglePath(network.family))
    if not candidates:
        return None
    reason = None
    with network.evaluating():
        expected = forward(lambda network: network.exact_logits(batch))
        for path in candidates:
            try:
                network.take(path)
                error = relative_error(forward(lambda network: network.exact_logits(batch)), expected)
                problem = f"it differs from the stock model by {error:.2g}" if error > TOLERANCE else None
            except Exception as failure:  # a model's own code can fail in any way on inputs that it never expected
                log.debug("The %s path failed.", path.name, exc_info=True)
                problem = str(failure).strip().partition("\n")[0] or type(failure).__name__
            if on_all_ranks(problem is None):
                return reason if path.packing != best else None
            reason = f"the {path.name} path cannot serve this model: {problem or 'it fails on another rank'}"
            log.info("%s%s.", reason[0].upper(), reason[1:])
    network.take(SinglePath(network.family))
    return reason
