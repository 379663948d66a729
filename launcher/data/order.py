"""The order of examples in an epoch. It depends on the seed and the epoch alone."""

from collections.abc import Iterable

import numpy as np
import xxhash
from numpy.typing import NDArray

from launcher.data.batch import shared_length
from launcher.data.sets import ExampleSet, Part

GROUP_TOKENS = 32  # beyond those that all examples have in common


def generator(seed: int, epoch: int) -> np.random.RandomState:
    # NumPy promises to keep this stream, and not that of its newer Generator.
    return np.random.RandomState([seed, epoch])


def epoch_size(examples: ExampleSet) -> int:
    return sum(_count(part) for part in examples.parts)


def _count(part: Part) -> int:
    return max(1, round(len(part) * part.cached.source.weight))


def epoch_members(examples: ExampleSet, seed: int, epoch: int) -> NDArray[np.intp]:
    """Each example as often as its source's weight says, in file order. Fractions take turns over the epochs."""
    members, start = [], 0
    for part in examples.parts:
        copies, rest = divmod(_count(part), len(part))
        members += [start + np.arange(len(part))] * copies
        if rest:
            turns = np.random.RandomState([seed, start, 0]).permutation(len(part))
            members.append(start + np.sort(turns[(epoch * rest + np.arange(rest)) % len(part)]))
        start += len(part)
    return np.concatenate(members)


def shuffled(members: NDArray[np.intp], follows: NDArray[np.bool_], rng: np.random.RandomState) -> NDArray[np.intp]:
    """The turns of one conversation stay together, so that their common prefix is computed once."""
    starts = np.r_[True, ~follows[members[1:]] | (np.diff(members) != 1)]
    order = rng.permutation(int(starts.sum()))
    if starts.all():
        return members[order]
    return members[np.argsort(np.argsort(order)[np.cumsum(starts) - 1], kind="stable")]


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
