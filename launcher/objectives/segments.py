"""Cutting documents into segments, and reading one segment of each in a flat row."""

import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, count, pairwise

import numpy as np
import torch
from torch import Tensor

from launcher.data.batch import Batch, joined
from launcher.data.example import TokenSequence
from launcher.models.network import Network
from launcher.models.summaries import summary_tokens
from launcher.ops.key_values import Continuing
from launcher.ops.tree import Branch, Tree, moved
from launcher.spec.objectives import AutoCompressorSpec

SHORTEST_RANDOM_SEGMENT = 2


@dataclass(frozen=True)
class Segment:
    ids: np.ndarray
    places: np.ndarray
    """Of the tokens whose next one is predicted."""
    labels: np.ndarray
    is_summarised: bool


def random_lengths(total: int, parts: int, longest: int, rng: np.random.RandomState) -> list[int]:
    least = max(SHORTEST_RANDOM_SEGMENT, math.ceil((total - longest) / max(1, parts - 1)))
    if (spare := total - parts * least) < parts - 1 or parts == 1:
        return [(total + index) // parts for index in range(parts)]
    cuts = np.sort(rng.choice(spare, parts - 1, replace=False)).tolist()
    return [least + stop - start for start, stop in pairwise([0, *cuts, spare])]


def substeps(
    spec: AutoCompressorSpec, document: TokenSequence, draw: tuple[int, ...] | None = None
) -> Iterator[list[Segment]]:
    """Up to the last token that is predicted. With `draw`, the spec may ask for random lengths."""
    end, start = len(document.inputs), 0
    rng = np.random.RandomState([*draw, *divmod(document.key, 2**32)]) if draw and spec.randomize_segments else None
    for index in count():
        lengths = spec.substep_lengths(index)
        if rng:
            lengths = random_lengths(
                sum(lengths), len(lengths), max(*lengths, spec.longest_segment or sum(lengths)), rng
            )
        cuts = [*accumulate(lengths, initial=start)]
        segments = []
        for first, stop in ((first, min(stop, end)) for first, stop in pairwise(cuts) if first < end):
            # A substep's first token is not predicted, as that would take a gradient across its border.
            places = np.flatnonzero(document.supervised[first + 1 : min(stop + 1, cuts[-1])])
            segments.append(Segment(document.ids[first:stop], places, document.ids[first + 1 + places], stop < end))
        yield segments
        if (start := cuts[-1]) >= end:
            return


def read_segments(
    network: Network, segments: Sequence[Segment], prompts: Sequence[Tensor | None]
) -> tuple[Tensor, Tensor]:
    """Each segment as [its soft prompt, its tokens, the summary tokens].

    Returns the path's features for all targets, and the summaries, `[summarised segments * summary tokens, width]`.
    """
    return network.path.features_and_states(*_laid_out(network, segments, prompts))


class GrowingPrompt:
    """Summarises one segment after another, behind a soft prompt that only grows. Each vector is read once."""

    def __init__(self) -> None:
        self._layers: list[list[Tensor]] = []
        self._read = 0

    @staticmethod
    def suits(spec: AutoCompressorSpec, network: Network) -> bool:
        return spec.accumulate_summary and network.path.shares and not network.family.packing_limit(sys.maxsize)

    def summary(self, network: Network, segment: Segment, prompt: Tensor | None) -> Tensor:
        past, new = self._read, None if prompt is None else prompt[self._read :]
        self._read = 0 if prompt is None else len(prompt)
        batch, kept = _laid_out(network, [segment], [new], past)
        attention = Continuing(self._layers, self._read - past)
        return network.path.features_and_states(replace(batch, attention=attention), kept)[1]


def _laid_out(
    network: Network, segments: Sequence[Segment], prompts: Sequence[Tensor | None], past: int = 0
) -> tuple[Batch, Tensor]:
    """The row, and the summary tokens' slots. A lone segment may follow `past` vectors that the row leaves out."""
    table = summary_tokens(network.model)
    given = [table(), *(prompt for prompt in prompts if prompt is not None)] if table else []
    size = supplied = len(given[0]) if given else 0
    tokens, positions, branches, targets, kept, slots = [], [], [], [], [], 0
    for segment, prompt in zip(segments, prompts, strict=True):
        before, own, after = 0 if prompt is None else len(prompt), len(segment.ids), size * segment.is_summarised
        tokens += [-1 - supplied - np.arange(before), segment.ids, -1 - np.arange(after)]
        if table and table.learned_positions:
            positions += [np.full(before, -1), np.arange(own), np.full(after, -1)]
        else:
            positions.append(past + np.arange(before + own + after))
        targets.append(slots + before + segment.places)
        kept.append(slots + before + own + np.arange(after))
        row = slice(slots, slots + before + own + after)
        branches.append(Branch(row, (slice(row.start, past + row.stop),)))
        slots, supplied = row.stop, supplied + before

    labels, rows = joined([one.labels for one in segments]), np.arange(len(segments))
    owners = joined([rows.repeat([len(one.places) for one in segments])])
    batch = Batch((), joined(tokens), joined(positions), Tree(branches, past), joined(targets), labels, owners)
    vectors = torch.cat([part.float() for part in given]) if given else None
    return replace(batch.to(network.device), supplied=vectors), moved(joined(kept), network.device)


def extended_prompt(spec: AutoCompressorSpec, prompt: Tensor | None, summary: Tensor) -> Tensor:
    return torch.cat([prompt, summary.to(prompt.dtype)]) if spec.accumulate_summary and prompt is not None else summary
