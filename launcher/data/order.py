"""The order of examples in an epoch. It depends on the seed and the epoch alone."""

from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.data.batch import shared_length
from launcher.data.cache import ExampleSet

GROUP_TOKENS = 32  # beyond those that all examples have in common


def generator(seed: int, epoch: int) -> np.random.RandomState:
    # NumPy promises to keep this stream, and not that of its newer Generator.
    return np.random.RandomState([seed, epoch])


def prefix_groups(examples: ExampleSet) -> NDArray[np.intp]:
    """A number for each example, the same where their long prefixes are. Groups are numbered as they first appear."""

    def prompts() -> Iterable[NDArray[np.int32]]:
        return (example.sequences[0].ids for example in examples)

    first = examples[0].sequences[0].ids
    length = min(shared_length(first, ids) for ids in prompts()) + GROUP_TOKENS
    numbers: dict[int, int] = {}
    keys = (xxhash.xxh3_64_intdigest(ids[:length].tobytes()) for ids in prompts())
    return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.intp, len(examples))


def grouped_order(groups: NDArray[np.intp], batch_size: int, rng: np.random.RandomState | None) -> NDArray[np.intp]:
    """Lay the groups end to end and cut them into steps. Shuffled, a large group's steps are spread over the epoch."""
    if rng is None:
        return np.argsort(groups, kind="stable")
    order = np.lexsort((rng.permutation(len(groups)), rng.permutation(groups.max() + 1)[groups]))
    whole = len(order) // batch_size * batch_size
    return np.concatenate([rng.permutation(order[:whole].reshape(-1, batch_size)).ravel(), order[whole:]])
